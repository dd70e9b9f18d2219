//! When to hold an inquiry, and what to do with its verdict.

use super::{Environment, FINDING_LASTS, HealthMonitor, activity};
use crate::watch::blame::{Diagnosis, Evidence, Question};
use crate::watch::inquiry::{self, Inquiry, Role};
use crate::watch::{Action, Activity, Message, NumberedCall, Round, Stack, Status};
use std::cmp::Reverse;
use std::time::Duration;

const LATEST_WARNING: Duration = Duration::from_secs(300);
/// In a larger group, ranks that only wait in the call in question send no stack.
const MOST_STACKS: usize = 64;

impl HealthMonitor {
    pub(super) fn ask(&mut self, question: Question, fatal: bool, local: &dyn Environment) {
        let number = self.latest_round.map_or(0, |round| round.number + 1);
        let round = Round { number, fatal, origin: Reverse(self.naming.rank) };
        self.join_inquiry(
            round,
            question.call(),
            Role::Origin(question, Evidence::default()),
            local,
        );
    }

    pub(super) fn join_inquiry(
        &mut self,
        round: Round,
        subject: Option<NumberedCall>,
        role: Role,
        local: &dyn Environment,
    ) {
        self.latest_round = Some(round);
        self.inquiry = Some(Inquiry::join(round, subject, role, &mut self.overlay, local.time()));
        self.answer(local);
    }

    fn answer(&mut self, local: &dyn Environment) {
        const MOST_WAITS: usize = 8;
        if let Some(inquiry) = &mut self.inquiry {
            let mut activity = activity(local);
            activity.waiting.truncate(MOST_WAITS);
            let stalled = self.own_failure.is_some();
            let subject = inquiry.subject.filter(NumberedCall::is_collective);
            let is_one_of_many = self.naming.size() > MOST_STACKS
                && matches!(inquiry.role, Role::Relay { .. })
                && activity.waiting.iter().any(|wait| Some(wait.call) == subject);
            let stack = || if is_one_of_many { Stack::default() } else { local.stack() };
            let elsewhere = local.elsewhere();
            let status = Status { activity, stalled, elsewhere, stack: Stack::default() };
            inquiry.answer(self.naming.rank, status, stack, &mut self.overlay);
        }
    }

    pub(super) fn run_inquiry(&mut self, local: &dyn Environment) {
        let time = local.time();
        self.inquiry.take_if(|inquiry| inquiry.is_abandoned(time));
        if let Some(own_failure) = &self.own_failure
            && !self.inquiry.as_ref().is_some_and(|inquiry| inquiry.round.fatal)
        {
            self.ask(own_failure.clone(), true, local);
        }
        self.answer(local);
        let Some(inquiry) = &mut self.inquiry else { return };
        let observe = |rank| (local.probe(rank), self.neighbours_last.get(&rank).copied());
        inquiry.report_silence(time, &mut self.overlay, observe);
        match time - inquiry.began {
            age if age >= inquiry::LONGEST => self.conclude(true, local),
            age if age >= inquiry::USUAL => self.conclude(false, local),
            _ => self.conclude_if_complete(local),
        }
    }

    /// Answers settle a question about a known call. Anything else may yet be explained by a death,
    /// a departure or another rank's failure.
    pub(super) fn conclude_if_complete(&mut self, local: &dyn Environment) {
        if let Some(Inquiry { role: Role::Origin(question, evidence), .. }) = &self.inquiry
            && matches!(question, Question::Slow(_) | Question::TimedOut { call: Some(_), .. })
            && evidence.answers.len() + self.departures.len() >= self.naming.size()
        {
            self.conclude(false, local);
        }
    }

    pub(super) fn conclude(&mut self, at_once: bool, local: &dyn Environment) {
        let Some(Inquiry { round, role: Role::Origin(question, evidence), .. }) = &self.inquiry
        else {
            return;
        };
        let (naming, departures) = (&*self.naming, &self.departures);
        let diagnosis = Diagnosis { naming, question, evidence, departures, local };
        if !at_once && diagnosis.is_open() {
            return;
        }
        let (kind, verdict) = diagnosis.verdict();
        match question {
            Question::Slow(wait) => {
                let still_waits = activity(local).waiting.iter().any(|it| it.call == wait.call);
                self.publish(*round, still_waits.then(|| naming.say(verdict)), local);
            }
            _ => self.fail(naming.error(kind, verdict).with_lost_ranks(evidence.unreachable())),
        }
    }

    pub(super) fn publish(
        &mut self,
        round: Round,
        finding: Option<String>,
        local: &dyn Environment,
    ) {
        if self.inquiry.take_if(|inquiry| inquiry.round == round).is_some() {
            self.overlay.flood(&Message::Finding(round, finding.clone()));
            self.overlay.actions.extend(finding.clone().map(Action::Explain));
            self.finding = finding.map(|text| (text, local.time()));
        }
    }

    pub(super) fn fresh_finding(&self, time: Duration) -> Option<&(String, Duration)> {
        self.finding.as_ref().filter(|(_, found)| time < *found + FINDING_LASTS)
    }

    /// Thousands of ranks warn at about the same time, and one flood serves them all.
    pub(super) fn spread_stall(&mut self, local: &dyn Environment) {
        if self.heard_of_stall.is_none_or(|heard| local.time() >= heard + FINDING_LASTS) {
            self.heard_of_stall = Some(local.time());
            self.overlay.flood(&Message::Stalled);
            self.overlay.actions.push(Action::WriteTrace);
        }
    }

    pub(super) fn warn(&mut self, activity: &Activity, local: &dyn Environment) {
        let waits = &activity.waiting;
        self.warned_of.take_if(|call| waits.iter().all(|wait| wait.call != *call));
        let overdue =
            activity.awaited().find(|wait| wait.age >= LATEST_WARNING.min(wait.timeout / 2));
        let Some(&wait) =
            overdue.filter(|_| self.warned_of.is_none() && self.own_failure.is_none())
        else {
            return;
        };
        let time = local.time();
        match self.fresh_finding(time).filter(|(_, found)| time - *found < wait.age) {
            Some((text, _)) => {
                let warning = Action::Warn(format!("{text}\n  `rsccl status` shows every rank."));
                self.overlay.actions.push(warning);
                self.warned_of = Some(wait.call);
                self.spread_stall(local);
            }
            None if self.inquiry.is_none() => self.ask(Question::Slow(wait), false, local),
            None => {}
        }
    }
}
