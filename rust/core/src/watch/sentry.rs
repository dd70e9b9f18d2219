//! One rank's watch over one running group.

use super::audit::Audit;
use super::blame::{Case, Evidence, Question};
use super::departures::Departures;
use super::inquiry::{self, Inquiry, Role};
use super::message::Farewell;
use super::overlay::Overlay;
use super::{
    Action, Activity, Call, Check, Elsewhere, Loss, Message, Naming, Now, Round, SharedJournal,
    Silence, Status,
};
use crate::{Error, ErrorKind, Rank, Symptom};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How often [`Watch::tick`] must run.
pub const TICK: Duration = Duration::from_millis(50);
/// How long the explanation of a wait may be given again.
pub const FINDING_LASTS: Duration = Duration::from_secs(1);
/// From a death to the failure. A last message may be on its way, or a last operation about to end.
const SETTLE: Duration = Duration::from_millis(100);
/// From a departure to new links. Ranks mostly leave together, and then none are needed.
const REPAIR_DELAY: Duration = Duration::from_millis(100);
const REDIAL_DELAY: Duration = Duration::from_secs(1);
const LATEST_WARNING: Duration = Duration::from_secs(300);

/// What a [`Watch`] can find out in its own process.
pub trait Surroundings {
    /// Since any fixed moment. It stands still during one call into the watch.
    fn time(&self) -> Duration;
    fn now(&self) -> Now;
    fn journal(&self) -> &SharedJournal;
    /// If the process waits in another group, this also gets that group to [`Watch::explain`] it.
    fn elsewhere(&self) -> Option<Elsewhere>;
    /// Why a neighbour has not answered.
    fn probe(&self, rank: Rank) -> Silence;
    /// Whether the link is too far behind to take more.
    fn is_congested(&self, rank: Rank) -> bool;
    /// A phrase that helps to find the rank's process.
    fn whereabouts(&self, rank: Rank) -> String;
}

pub struct Watch {
    naming: Arc<Naming>,
    overlay: Overlay,
    repair_at: Option<Duration>,
    /// The first rank whose link ended without a farewell, and any that followed.
    casualties: Vec<(Rank, Loss, Duration)>,
    departures: Departures,
    untold: Vec<Farewell>,
    told_this_tick: bool,
    audit: Audit,
    checks: Vec<Check>,
    audited_at: Duration,
    published: Option<Call>,
    neighbours_last: BTreeMap<Rank, Call>,
    inquiry: Option<Inquiry>,
    latest_round: Option<Round>,
    /// This rank's own failure, while its cause is sought.
    complaint: Option<Question>,
    finding: Option<(String, Duration)>,
    warned_of: Option<Call>,
    /// As the other ranks are told.
    failure: Option<Error>,
}

impl Watch {
    /// Starts from the links that the rendezvous made.
    pub fn new(naming: Arc<Naming>, linked: &[Rank]) -> Self {
        let mut watch = Self {
            overlay: Overlay::new(naming.rank, naming.size(), linked),
            repair_at: None,
            casualties: Vec::new(),
            departures: Departures::default(),
            untold: Vec::new(),
            told_this_tick: false,
            audit: Audit::new(naming.rank, naming.size()),
            checks: Vec::new(),
            audited_at: Duration::ZERO,
            published: None,
            neighbours_last: BTreeMap::new(),
            inquiry: None,
            latest_round: None,
            complaint: None,
            finding: None,
            warned_of: None,
            failure: None,
            naming,
        };
        watch.repair();
        watch
    }

    pub fn actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.overlay.actions)
    }

    pub fn links(&self) -> impl Iterator<Item = Rank> {
        self.overlay.links()
    }

    pub fn receive(&mut self, from: Rank, message: Message, local: &dyn Surroundings) {
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.heard(from);
        }
        if let Message::Farewell(farewell) = message {
            self.overlay.close(from);
            return self.note_departures(vec![farewell], local);
        }
        self.open(from, true);
        match message {
            Message::Departed(farewells) => self.note_departures(farewells, local),
            _ if self.failure.is_some() => {}
            Message::Failed(error) => self.fail(error),
            Message::Progress(call) => drop(self.neighbours_last.insert(from, call)),
            Message::Calls(channel, tape) => self.audit.receive(from, channel, tape),
            Message::Inquire(round) if Some(round) > self.latest_round => {
                self.join_inquiry(round, Role::Relay { toward_origin: from }, local);
                self.inquiry.iter_mut().for_each(|inquiry| inquiry.heard(from));
            }
            Message::Answer(round, ..) | Message::Witness(round, _) => {
                if let Some(inquiry) = self.inquiry.as_mut().filter(|it| it.round == round) {
                    inquiry.pass_on(message, &mut self.overlay);
                    self.conclude_if_complete(local);
                }
            }
            Message::Finding(round, finding) => self.publish(round, finding, local),
            _ => {}
        }
    }

    pub fn lost(&mut self, peer: Rank, loss: Loss, local: &dyn Surroundings) {
        let was_heard = self.overlay.close(peer);
        let mut delay = Duration::ZERO;
        if let Loss::Broken(_) = loss {
            self.audit.resend(peer);
            delay = REDIAL_DELAY;
        } else {
            self.overlay.mark_gone(peer);
        }
        if was_heard && loss != Loss::Absent && self.departures.get(peer).is_none() {
            self.casualties.push((peer, loss, local.time()));
        } else if delay.is_zero() && self.repair_at.is_none() {
            self.repair();
        } else {
            self.repair_at.get_or_insert(local.time() + delay);
        }
    }

    /// Takes a transport's failure. An [`Action::Fail`] follows within about a second.
    pub fn diagnose(&mut self, symptom: Symptom, local: &dyn Surroundings) {
        let question = match symptom {
            Symptom::Known(error) => {
                return self.fail_with(self.naming.own(&error), self.naming.for_peers(&error));
            }
            Symptom::LinkLost { peer, detail } => Question::LinkLost { peer, detail },
            Symptom::Stalled { lane, call: signature, after, mut waiting_for } => {
                waiting_for.sort_unstable();
                let call = local.journal().lock().find(lane, &signature);
                Question::TimedOut { lane, signature, call, after, waiting_for }
            }
        };
        self.complaint.get_or_insert(question);
        self.tick(local);
    }

    /// Finds out why this rank is waiting, unless that is known. An [`Action::Explain`] follows.
    pub fn explain(&mut self, local: &dyn Surroundings) {
        if self.failure.is_none()
            && self.inquiry.is_none()
            && self.fresh_finding(local.time()).is_none()
            && let Some(&wait) = activity(local).waiting.first()
        {
            self.ask(Question::Slow(wait), false, local);
        }
    }

    pub fn tick(&mut self, local: &dyn Surroundings) {
        let time = local.time();
        if self.repair_at.take_if(|at| *at <= time).is_some() {
            self.repair();
        }
        self.told_this_tick = false;
        self.tell_departures();
        local.journal().lock().swap_checks(&mut self.checks);
        if self.failure.is_some() {
            return;
        }
        let activity = activity(local);
        // Thousands of peers each get fewer and larger messages.
        let period = TICK * (self.audit.channels() as u32 / 128).min(10);
        let fault = self
            .run_audit(time >= self.audited_at + period, time.saturating_sub(4 * TICK), local)
            .or_else(|| self.death(local))
            .or_else(|| self.desertion(&activity, local));
        if let Some(error) = fault {
            return self.fail(error);
        }
        self.report_progress(&activity, local);
        self.run_inquiry(local);
        self.warn(&activity, local);
    }

    /// The last call. It may still find a mismatch.
    pub fn leave(&mut self, local: &dyn Surroundings) {
        local.journal().lock().swap_checks(&mut self.checks);
        if self.failure.is_none()
            && let Some(error) = self.run_audit(true, local.time(), local)
        {
            self.fail(error);
        }
        if self.complaint.is_some() {
            // Somebody waits for a diagnosis that would now never come.
            self.conclude(true, local);
            self.fail(self.naming.for_peers(&Error::new(ErrorKind::Aborted, "")));
        }
        self.told_this_tick = false;
        self.tell_departures();
        let (activity, transfers) = (activity(local), local.journal().lock().transfers());
        let reason = match local.elsewhere() {
            Some(Elsewhere::Failed(error)) => Some(error),
            _ => None,
        };
        let (rank, summary) = (self.naming.rank, self.audit.summary);
        let farewell = Farewell { rank, activity, transfers, summary, reason };
        self.overlay.flood(&Message::Farewell(farewell));
    }

    pub fn fail(&mut self, error: Error) {
        self.fail_with(error.clone(), error);
    }

    fn fail_with(&mut self, own: Error, for_peers: Error) {
        if self.failure.is_none() {
            self.overlay.flood(&Message::Failed(for_peers.clone()));
            self.overlay.actions.push(Action::Fail(own));
            self.failure = Some(for_peers);
        }
    }
}

/// Links, and ranks that go.
impl Watch {
    fn open(&mut self, peer: Rank, heard: bool) {
        if !self.overlay.open(peer, heard) {
            return;
        }
        self.overlay.send(peer, self.failure.clone().map_or(Message::Hello, Message::Failed));
        let departed: Vec<_> = self.departures.all().cloned().collect();
        if !departed.is_empty() {
            self.overlay.send(peer, Message::Departed(departed));
        }
    }

    fn repair(&mut self) {
        self.overlay.missing().into_iter().for_each(|peer| self.open(peer, false));
    }

    fn note_departures(&mut self, farewells: Vec<Farewell>, local: &dyn Surroundings) {
        for farewell in farewells {
            if self.departures.insert(&farewell, local.time()) {
                self.overlay.mark_gone(farewell.rank);
                self.casualties.retain(|(rank, ..)| *rank != farewell.rank);
                self.repair_at.get_or_insert(local.time() + REPAIR_DELAY);
                self.untold.push(farewell);
            }
        }
        self.tell_departures();
    }

    /// A lone departure spreads at once, and a crowd's in batches.
    fn tell_departures(&mut self) {
        if !self.told_this_tick && !self.untold.is_empty() {
            self.told_this_tick = true;
            self.overlay.flood(&Message::Departed(std::mem::take(&mut self.untold)));
        }
    }

    fn death(&self, local: &dyn Surroundings) -> Option<Error> {
        let (rank, loss, since) = self.casualties.first()?;
        if local.time() < *since + SETTLE && self.complaint.is_none() {
            return None;
        }
        let (name, place) = (self.naming.one(*rank), local.whereabouts(*rank));
        let fate = match loss {
            Loss::Broken(why) => format!("is unreachable: {why}"),
            _ => "died: it was killed, or it crashed".into(),
        };
        Some(self.naming.error(ErrorKind::PeerLost, format_args!("{name}, {place}, {fate}")))
    }

    fn desertion(&self, activity: &Activity, local: &dyn Surroundings) -> Option<Error> {
        let naming = &self.naming;
        let mut waits = activity.waiting.iter();
        let (farewell, call) = waits.find_map(|wait| {
            let needs_it = |rank| match &self.complaint {
                Some(Question::LinkLost { peer, .. }) => *peer == Some(rank),
                _ => false,
            };
            let blocking = self.departures.blocking(naming.rank, naming.size(), wait, local.time());
            let cut_off = || self.departures.all().find(|it| needs_it(it.rank));
            Some((blocking.or_else(|| cut_off().filter(|_| wait.age >= SETTLE))?, wait.call))
        })?;
        let message = format!(
            "{} cannot finish {}: {}, {}, {}",
            naming.one(naming.rank),
            naming.translate(call),
            naming.one(farewell.rank),
            local.whereabouts(farewell.rank),
            farewell.describe(naming),
        );
        Some(naming.error(ErrorKind::PeerLost, message))
    }

    fn report_progress(&mut self, activity: &Activity, local: &dyn Surroundings) {
        let Some(last) = activity.last.map(|it| it.call).filter(|it| Some(*it) != self.published)
        else {
            return;
        };
        self.published = Some(last);
        let size = self.naming.size();
        // One neighbour is likely on this host, and one on another.
        let mut keepers = vec![1, 1 << (size - 1).ilog2()];
        keepers.dedup();
        for keeper in keepers.into_iter().map(|distance| (self.naming.rank + distance) % size) {
            if !local.is_congested(keeper) {
                self.overlay.send(keeper, Message::Progress(last));
            }
        }
    }

    /// Departures count once heard of by `settled`: their neighbours can give a better account.
    fn run_audit(
        &mut self,
        send: bool,
        settled: Duration,
        local: &dyn Surroundings,
    ) -> Option<Error> {
        self.audit.record(&self.checks);
        if send {
            self.audited_at = local.time();
            let ready = |peer| !self.overlay.is_gone(peer) && !local.is_congested(peer);
            for (peer, channel, tape) in self.audit.outgoing(ready) {
                self.open(peer, false);
                self.overlay.send(peer, Message::Calls(channel, tape));
            }
        }
        self.audit.compare(&self.naming).or_else(|| {
            let other = self.departures.disagreeing(self.audit.summary, settled)?;
            let message = format!(
                "mismatched calls: {} disagrees about one of its first {} GPU collectives with {}, \
                 which {}",
                self.naming.one(self.naming.rank),
                other.summary.count,
                self.naming.one(other.rank),
                other.describe(&self.naming),
            );
            Some(self.naming.error(ErrorKind::Mismatch, message))
        })
    }
}

/// Inquiries.
impl Watch {
    fn ask(&mut self, question: Question, fatal: bool, local: &dyn Surroundings) {
        let number = self.latest_round.map_or(0, |round| round.number + 1);
        let round = Round { number, fatal, origin: Reverse(self.naming.rank) };
        self.join_inquiry(round, Role::Origin(question, Evidence::default()), local);
    }

    fn join_inquiry(&mut self, round: Round, role: Role, local: &dyn Surroundings) {
        self.latest_round = Some(round);
        self.inquiry = Some(Inquiry::join(round, role, &mut self.overlay, local.time()));
        self.answer(local);
    }

    fn answer(&mut self, local: &dyn Surroundings) {
        const MOST_WAITS: usize = 8;
        if let Some(inquiry) = &mut self.inquiry {
            let mut activity = activity(local);
            activity.waiting.truncate(MOST_WAITS);
            let stalled = self.complaint.is_some();
            let status = Status { activity, stalled, elsewhere: local.elsewhere() };
            inquiry.answer(self.naming.rank, status, &mut self.overlay);
        }
    }

    fn run_inquiry(&mut self, local: &dyn Surroundings) {
        let time = local.time();
        self.inquiry.take_if(|inquiry| inquiry.is_abandoned(time));
        if let Some(complaint) = &self.complaint
            && !self.inquiry.as_ref().is_some_and(|inquiry| inquiry.round.fatal)
        {
            self.ask(complaint.clone(), true, local);
        }
        self.answer(local);
        let Some(inquiry) = &mut self.inquiry else { return };
        let observe = |rank| (local.probe(rank), self.neighbours_last.get(&rank).copied());
        inquiry.witness(time, &mut self.overlay, observe);
        match time - inquiry.began {
            age if age >= inquiry::LONGEST => self.conclude(true, local),
            age if age >= inquiry::USUAL => self.conclude(false, local),
            _ => self.conclude_if_complete(local),
        }
    }

    /// Answers settle a question about a known call. Anything else may yet be explained by a death,
    /// a departure or another rank's complaint.
    fn conclude_if_complete(&mut self, local: &dyn Surroundings) {
        if let Some(Inquiry { role: Role::Origin(question, evidence), .. }) = &self.inquiry
            && matches!(question, Question::Slow(_) | Question::TimedOut { call: Some(_), .. })
            && evidence.answers.len() + self.departures.len() >= self.naming.size()
        {
            self.conclude(false, local);
        }
    }

    fn conclude(&mut self, at_once: bool, local: &dyn Surroundings) {
        let Some(Inquiry { round, role: Role::Origin(question, evidence), .. }) = &self.inquiry
        else {
            return;
        };
        let (naming, departures) = (&*self.naming, &self.departures);
        let case = Case { naming, question, evidence, departures, local };
        if !at_once && case.is_open() {
            return;
        }
        let (kind, verdict) = case.verdict();
        match question {
            Question::Slow(wait) => {
                let still_waits = activity(local).waiting.iter().any(|it| it.call == wait.call);
                self.publish(*round, still_waits.then(|| naming.say(verdict)), local);
            }
            _ => self.fail(naming.error(kind, verdict)),
        }
    }

    fn publish(&mut self, round: Round, finding: Option<String>, local: &dyn Surroundings) {
        if self.inquiry.take_if(|inquiry| inquiry.round == round).is_some() {
            self.overlay.flood(&Message::Finding(round, finding.clone()));
            self.overlay.actions.extend(finding.clone().map(Action::Explain));
            self.finding = finding.map(|text| (text, local.time()));
        }
    }

    fn fresh_finding(&self, time: Duration) -> Option<&(String, Duration)> {
        self.finding.as_ref().filter(|(_, found)| time < *found + FINDING_LASTS)
    }

    fn warn(&mut self, activity: &Activity, local: &dyn Surroundings) {
        let waits = &activity.waiting;
        self.warned_of.take_if(|call| waits.iter().all(|wait| wait.call != *call));
        let overdue = waits.iter().find(|wait| wait.age >= LATEST_WARNING.min(wait.timeout / 2));
        let Some(&wait) = overdue.filter(|_| self.warned_of.is_none() && self.complaint.is_none())
        else {
            return;
        };
        let time = local.time();
        match self.fresh_finding(time).filter(|(_, found)| time - *found < wait.age) {
            Some((text, _)) => {
                let warning = Action::Warn(text.clone());
                self.overlay.actions.push(warning);
                self.warned_of = Some(wait.call);
            }
            None if self.inquiry.is_none() => self.ask(Question::Slow(wait), false, local),
            None => {}
        }
    }
}

fn activity(local: &dyn Surroundings) -> Activity {
    local.journal().lock().activity(local.now())
}
