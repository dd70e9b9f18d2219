//! When a survey begins and ends.

use super::HealthMonitor;
use crate::Rank;
use crate::watch::inquiry::{LONGEST, REPORT_SILENCE, USUAL};
use crate::watch::message::SurveyId;
use crate::watch::status::Answers;
use crate::watch::survey::{Role, Survey};
use crate::watch::{Action, Environment, JobStatus, Loss, Message, Silence};

impl HealthMonitor {
    /// Asks every rank what it is doing, unless that is under way. An [`Action::Status`] follows
    /// within about a second.
    pub fn survey(&mut self, local: &dyn Environment) {
        let origin = self.naming.rank;
        let number = match self.surveys.get(&origin) {
            Some(Survey { role: Role::Origin(Some(_)), .. }) => return,
            latest => latest.map_or(0, |survey| survey.id.number + 1),
        };
        self.join_survey(
            SurveyId { origin, number },
            Role::Origin(Some(Answers::default())),
            local,
        );
        self.conclude_survey(local);
    }

    pub(super) fn on_survey(&mut self, from: Rank, id: SurveyId, local: &dyn Environment) {
        if self.surveys.get(&id.origin).is_none_or(|known| known.id.number < id.number) {
            self.join_survey(id, Role::Relay { toward_origin: from }, local);
        }
        if let Some(survey) = self.surveys.get_mut(&id.origin).filter(|it| it.id == id) {
            survey.silent.remove(&from);
        }
    }

    pub(super) fn on_report(&mut self, id: SurveyId, message: Message, local: &dyn Environment) {
        if let Some(survey) = self.surveys.get_mut(&id.origin).filter(|it| it.id == id) {
            survey.pass_on(message, &mut self.overlay);
            if self.open_survey().is_some_and(|answers| self.is_complete(answers)) {
                self.conclude_survey(local);
            }
        }
    }

    pub(super) fn run_surveys(&mut self, local: &dyn Environment) {
        for survey in self.surveys.values_mut() {
            if local.time() >= survey.began + REPORT_SILENCE {
                let observe =
                    |rank| (rank, local.probe(rank), self.neighbours_last.get(&rank).copied());
                let silent = std::mem::take(&mut survey.silent).into_iter().map(observe).collect();
                survey.report_silence(silent, &mut self.overlay);
            }
        }
        self.conclude_survey(local);
    }

    fn join_survey(&mut self, id: SurveyId, role: Role, local: &dyn Environment) {
        let mut survey = Survey::join(id, role, &mut self.overlay, local.time());
        let report = Message::Report(id, self.naming.rank, Box::new(local.report()));
        survey.pass_on(report, &mut self.overlay);
        let lost = self.lost_peers.iter().map(|(rank, loss, _)| {
            let silence = if *loss == Loss::Closed { Silence::Dead } else { Silence::Unreachable };
            (*rank, silence, self.neighbours_last.get(rank).copied())
        });
        survey.report_silence(lost.collect(), &mut self.overlay);
        self.surveys.insert(id.origin, survey);
    }

    fn open_survey(&self) -> Option<&Answers> {
        match &self.surveys.get(&self.naming.rank)?.role {
            Role::Origin(answers) => answers.as_ref(),
            Role::Relay { .. } => None,
        }
    }

    fn is_complete(&self, answers: &Answers) -> bool {
        answers.reports.len() + self.departures.len() >= self.naming.size()
    }

    fn conclude_survey(&mut self, local: &dyn Environment) {
        let (me, Some(answers)) = (self.naming.rank, self.open_survey()) else { return };
        let is_settled = |rank| {
            answers.reports.contains_key(&rank)
                || self.departures.get(rank).is_some()
                || answers.silences.get(&rank).is_some_and(|(silence, _)| !silence.may_end())
        };
        let age = local.time().saturating_sub(self.surveys[&me].began);
        let is_over = self.is_complete(answers)
            || age >= LONGEST
            || age >= USUAL && (0..self.naming.size()).all(is_settled);
        if is_over
            && let Some(Survey { role: Role::Origin(answers), .. }) = self.surveys.get_mut(&me)
            && let Some(mut answers) = answers.take()
        {
            let departures = self.departures.all().map(|it| (it.rank, it.describe(&self.naming)));
            answers.departures.extend(departures);
            let status = JobStatus::of_group(&self.naming, &answers, &|rank| local.location(rank));
            self.overlay.actions.push(Action::Status(Box::new(status)));
        }
    }
}
