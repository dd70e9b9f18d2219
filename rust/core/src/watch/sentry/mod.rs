//! One rank's watch over one running group.

mod asking;
mod presence;

use super::audit::Audit;
use super::blame::Question;
use super::departures::Departures;
use super::inquiry::{Inquiry, Role};
use super::message::Farewell;
use super::overlay::Overlay;
use super::{
    Action, Activity, Call, Check, Elsewhere, Loss, Message, Naming, Now, Round, SharedJournal,
    Silence,
};
use crate::{Error, ErrorKind, Rank, Symptom};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How often [`Watch::tick`] must run.
pub const TICK: Duration = Duration::from_millis(50);
/// How long the explanation of a wait may be given again.
pub const FINDING_LASTS: Duration = Duration::from_secs(1);
const REDIAL_DELAY: Duration = Duration::from_secs(1);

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
    /// Whether this machine's kernel says that a signal ended the neighbour.
    fn was_killed(&self, rank: Rank) -> bool;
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
            self.note_casualty(peer, loss, local);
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
            Symptom::Stalled { device, call: signature, after, mut waiting_for } => {
                waiting_for.sort_unstable();
                let call = local.journal().lock().find(device, &signature);
                Question::TimedOut { device, signature, call, after, waiting_for }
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
                "ranks disagree: one of the first {1} GPU collectives of {0} is unlike that of {2}, \
                 which {3}",
                self.naming.one(self.naming.rank),
                other.summary.count,
                self.naming.one(other.rank),
                other.describe(&self.naming),
            );
            Some(self.naming.error(ErrorKind::Mismatch, message))
        })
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

fn activity(local: &dyn Surroundings) -> Activity {
    local.journal().lock().activity(local.now())
}
