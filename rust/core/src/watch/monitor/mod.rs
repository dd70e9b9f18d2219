//! One rank's health monitor for one running group.

mod asking;
mod blobs;
mod comparing;
mod presence;
mod surveying;

use super::agreement::Agreement;
use super::audit::Audit;
use super::blame::Question;
use super::deaths::Deaths;
use super::departures::Departures;
use super::inquiry::{Inquiry, Role};
use super::message::Departure;
use super::overlay::Overlay;
use super::router::Router;
use super::survey::Survey;
use super::{
    Action, Activity, Check, Elsewhere, Environment, Loss, Message, Naming, NumberedCall, Round,
};
use crate::{DeviceKind, Error, ErrorKind, Rank, Symptom};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How often [`HealthMonitor::tick`] must run.
pub const TICK: Duration = Duration::from_millis(50);
/// How long the explanation of a wait may be given again.
pub const FINDING_LASTS: Duration = Duration::from_secs(1);
const REDIAL_DELAY: Duration = Duration::from_secs(1);

pub struct HealthMonitor {
    naming: Arc<Naming>,
    overlay: Overlay,
    router: Router,
    repair_at: Option<Duration>,
    /// The first rank whose link ended without a departure notice, and any that followed.
    lost_peers: Vec<(Rank, Loss, Duration)>,
    departures: Departures,
    deaths: Deaths,
    untold: Vec<Departure>,
    untold_absent: Vec<Rank>,
    told_this_tick: bool,
    audit: Audit,
    agreement: Agreement,
    checks: Vec<Check>,
    audited_at: Duration,
    published: Option<NumberedCall>,
    neighbours_last: BTreeMap<Rank, NumberedCall>,
    inquiry: Option<Inquiry>,
    latest_round: Option<Round>,
    /// The latest of each origin.
    surveys: BTreeMap<Rank, Survey>,
    /// This rank's own failure, while its cause is sought.
    own_failure: Option<Question>,
    finding: Option<(String, Duration)>,
    warned_of: Option<NumberedCall>,
    heard_of_stall: Option<Duration>,
    unreviewed_ticks: usize,
    /// As the other ranks are told.
    failure: Option<Error>,
}

impl HealthMonitor {
    /// Starts from the links that the rendezvous made.
    pub fn new(naming: Arc<Naming>, linked: &[Rank]) -> Self {
        let mut monitor = Self {
            overlay: Overlay::new(naming.rank, naming.size(), linked),
            router: Router::new(naming.rank),
            repair_at: None,
            lost_peers: Vec::new(),
            departures: Departures::default(),
            deaths: Deaths::default(),
            untold: Vec::new(),
            untold_absent: Vec::new(),
            told_this_tick: false,
            audit: Audit::new(naming.rank, naming.size()),
            agreement: Agreement::new(naming.rank, naming.size()),
            checks: Vec::new(),
            audited_at: Duration::ZERO,
            published: None,
            neighbours_last: BTreeMap::new(),
            inquiry: None,
            latest_round: None,
            surveys: BTreeMap::new(),
            own_failure: None,
            finding: None,
            warned_of: None,
            heard_of_stall: None,
            unreviewed_ticks: 0,
            failure: None,
            naming,
        };
        monitor.repair();
        monitor
    }

    pub fn actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.overlay.actions)
    }

    pub fn links(&self) -> impl Iterator<Item = Rank> {
        self.overlay.links()
    }

    pub fn receive(&mut self, from: Rank, message: Message, local: &dyn Environment) {
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.heard(from);
        }
        if let Message::Departure(departure) = message {
            self.overlay.close(from);
            return self.note_departures(vec![departure], local);
        }
        self.open(from, true);
        self.handle(from, message, local);
    }

    fn handle(&mut self, from: Rank, message: Message, local: &dyn Environment) {
        match message {
            Message::Departed(notices) => self.note_departures(notices, local),
            Message::Survey(id) => self.on_survey(from, id, local),
            Message::Report(id, ..) | Message::NoReport(id, _) => {
                self.on_report(id, message, local)
            }
            _ if self.failure.is_some() => {}
            Message::Failed(error) => self.fail(error),
            Message::Died(ranks) => self.deaths.note(&ranks, &mut self.overlay),
            Message::Absent(ranks) => self.note_absent(&ranks, local),
            Message::Progress(call) => drop(self.neighbours_last.insert(from, call)),
            Message::Routed(packet) => {
                let arrived = self.router.receive(*packet, &mut self.overlay, local);
                arrived.into_iter().for_each(|(sender, it)| self.handle(sender, it, local));
            }
            Message::Blob(blob) => self.overlay.actions.push(Action::Deliver(from, blob)),
            Message::Broadcast(origin, number, blob) => self.hear_broadcast(origin, number, blob),
            Message::Calls(..)
            | Message::ShowCalls(_)
            | Message::CallsShown(_)
            | Message::Vouch { .. }
            | Message::Vouched { .. } => self.hear_of_calls(from, message, local),
            Message::Inquire(round, subject) if Some(round) > self.latest_round => {
                self.join_inquiry(round, subject, Role::Relay { toward_origin: from }, local);
                self.inquiry.iter_mut().for_each(|inquiry| inquiry.heard(from));
            }
            Message::Answer(round, ..) | Message::Silent(round, _) => {
                if let Some(inquiry) = self.inquiry.as_mut().filter(|it| it.round == round) {
                    inquiry.pass_on(message, &mut self.overlay);
                    self.conclude_if_complete(local);
                }
            }
            Message::Stalled => self.spread_stall(local),
            Message::Finding(round, finding) => self.publish(round, finding, local),
            _ => {}
        }
    }

    pub fn lost(&mut self, peer: Rank, loss: Loss, local: &dyn Environment) {
        let was_heard = self.overlay.close(peer);
        let mut delay = Duration::ZERO;
        if let Loss::Broken(_) = loss {
            delay = REDIAL_DELAY;
        } else {
            self.overlay.mark_gone(peer);
        }
        if loss == Loss::Absent {
            self.note_absent(&[peer], local);
        }
        if was_heard && loss != Loss::Absent && self.departures.get(peer).is_none() {
            self.note_lost_peer(peer, loss, local);
        } else if delay.is_zero() && self.repair_at.is_none() {
            self.repair();
        } else {
            self.repair_at.get_or_insert(local.time() + delay);
        }
    }

    /// Takes a transport's failure. An [`Action::Fail`] follows within about a second.
    pub fn diagnose(&mut self, symptom: Symptom, local: &dyn Environment) {
        let question = match symptom {
            Symptom::Known(error) => {
                // It may be another group's, whose ranks are not these.
                let error = error.with_lost_ranks([]);
                return self.fail_with(self.naming.own(&error), self.naming.for_peers(&error));
            }
            Symptom::Mismatch { call, mut error } => {
                if let Some(call) = local.journal().lock().find(DeviceKind::Cpu, &call) {
                    let kind = if call.is_collective() { "collective" } else { "receive" };
                    let end = error.message.find('\n').unwrap_or(error.message.len());
                    error.message.insert_str(end, &format!(" ({kind} #{})", call.number));
                }
                return self.fail(self.naming.own(&error));
            }
            Symptom::LinkLost { peer, detail } => Question::LinkLost { peer, detail },
            Symptom::Stalled { device, call: signature, after, mut waiting_for } => {
                waiting_for.sort_unstable();
                let call = local.journal().lock().find(device, &signature);
                Question::TimedOut { device, signature, call, after, waiting_for }
            }
        };
        self.own_failure.get_or_insert(question);
        self.tick(local);
    }

    /// Finds out why this rank is waiting, unless that is known. An [`Action::Explain`] follows.
    pub fn explain(&mut self, local: &dyn Environment) {
        if self.failure.is_none()
            && self.inquiry.is_none()
            && self.fresh_finding(local.time()).is_none()
            && let Some(&wait) = activity(local).awaited().next()
        {
            self.ask(Question::Slow(wait), false, local);
        }
    }

    pub fn tick(&mut self, local: &dyn Environment) {
        let time = local.time();
        if self.repair_at.take_if(|at| *at <= time).is_some() {
            self.repair();
        }
        self.told_this_tick = false;
        self.tell_departures();
        self.run_surveys(local);
        if self.failure.is_some() {
            return local.journal().lock().swap_checks(&mut self.checks);
        }
        self.tell_absences();
        self.deaths.tick(&mut self.overlay);
        self.router.tick(&mut self.overlay, local);
        let activity = self.review(local);
        let fault = self
            .audit_on_tick(local)
            .or_else(|| self.death(local))
            .or_else(|| self.blocked_by_departure(activity.as_ref()?, local));
        if let Some(error) = fault {
            return self.fail(error);
        }
        self.answer_waiters(local);
        activity.iter().for_each(|activity| self.report_progress(activity, local));
        self.run_inquiry(local);
        activity.iter().for_each(|activity| self.warn(activity, local));
    }

    /// The rank's activity, unless this tick must do without. Finding it visits every unfinished
    /// call and holds up new ones, so with very many it is found less often.
    fn review(&mut self, local: &dyn Environment) -> Option<Activity> {
        const CALLS_PER_TICK: usize = 4096;
        self.unreviewed_ticks += 1;
        let is_due = local.journal().lock().unfinished() < self.unreviewed_ticks * CALLS_PER_TICK;
        is_due.then(|| {
            self.unreviewed_ticks = 0;
            activity(local)
        })
    }

    /// The last call. It may still find a mismatch.
    pub fn leave(&mut self, local: &dyn Environment) {
        if self.failure.is_none()
            && let Some(error) = self.audit_on_leaving(local)
        {
            self.fail(error);
        }
        if self.own_failure.is_some() {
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
        let departure = Departure { rank, activity, transfers, summary, reason };
        self.overlay.flood(&Message::Departure(departure));
    }

    /// Sends to any rank, over the links that there are.
    fn tell(&mut self, to: Rank, message: Message, local: &dyn Environment) {
        self.router.send(to, message, &mut self.overlay, local);
    }

    pub fn fail(&mut self, error: Error) {
        self.fail_with(error.clone(), error);
    }

    fn fail_with(&mut self, own: Error, for_peers: Error) {
        if self.failure.is_none() {
            let left = self.departures.all().map(|departure| departure.rank);
            let lost = own.lost_ranks().into_iter().chain(self.deaths.all()).chain(left);
            let lost: Vec<_> = lost.filter(|rank| *rank != self.naming.rank).collect();
            let [own, for_peers] = [own, for_peers].map(|it| it.with_lost_ranks(lost.clone()));
            self.overlay.flood(&Message::Failed(for_peers.clone()));
            self.overlay.actions.push(Action::Fail(own));
            self.failure = Some(for_peers);
        }
    }
}

fn activity(local: &dyn Environment) -> Activity {
    local.journal().lock().activity(local.now())
}
