//! When GPU calls are compared: at each tick, and at once for a thread that waits.

use super::{Environment, HealthMonitor, TICK};
use crate::watch::agreement::Facts;
use crate::watch::{Action, Message, Scope};
use crate::{Error, ErrorKind, Rank};
use std::time::Duration;

/// From hearing of a departure until the rank's last calls, which take another way, have come.
const LAST_CALLS: Duration = TICK.saturating_mul(4);
/// How many messages a peer may leave unacknowledged before even an urgent one is held back.
const LONGEST_BACKLOG: usize = 1024;
/// How many links a rank may open as it leaves, for messages that it could not send again.
const MOST_PARTING_LINKS: usize = 64;

impl HealthMonitor {
    /// Has the calls in `scope` compared now. An [`Action::Compared`] with `id` follows, or the
    /// group's failure.
    pub fn compare(&mut self, id: u64, scope: Scope, local: &dyn Environment) {
        self.send_calls(LONGEST_BACKLOG, local);
        for peer in self.agreement.begin(id, scope, &self.audit) {
            self.tell(peer, Message::ShowCalls(id), local);
        }
        self.answer_waiters(local);
    }

    pub(super) fn hear_of_calls(&mut self, from: Rank, message: Message, local: &dyn Environment) {
        match message {
            Message::Calls(channel, log) => self.audit.receive(from, channel, log),
            Message::ShowCalls(id) => {
                self.send_calls(LONGEST_BACKLOG, local);
                self.tell(from, Message::CallsShown(id), local);
            }
            Message::CallsShown(id) => self.agreement.note_shown(id, from),
            Message::Vouch { range, collectives } => {
                self.send_calls(LONGEST_BACKLOG, local);
                self.agreement.note_question(range, collectives, from);
            }
            Message::Vouched { range, collectives } => {
                self.agreement.note_answer(range, collectives)
            }
            _ => {}
        }
        self.answer_waiters(local);
    }

    pub(super) fn audit_on_tick(&mut self, local: &dyn Environment) -> Option<Error> {
        let time = local.time();
        // Thousands of peers each get fewer and larger messages.
        let period = TICK * (self.audit.channels() as u32 / 128).min(10);
        let is_due = time >= self.audited_at + period || self.agreement.is_wanted();
        if is_due {
            self.audited_at = time;
        }
        self.send_calls(usize::from(is_due), local);
        self.difference(time.saturating_sub(LAST_CALLS))
    }

    pub(super) fn audit_on_leaving(&mut self, local: &dyn Environment) -> Option<Error> {
        self.send_calls(usize::MAX, local);
        // The ranks on the way may be leaving too.
        let peers = self.router.unacknowledged().filter(|&peer| !self.overlay.is_linked(peer));
        for peer in peers.take(MOST_PARTING_LINKS).collect::<Vec<_>>() {
            self.open(peer, false);
            self.router.resend(peer, &mut self.overlay, local);
        }
        self.difference(local.time())
    }

    pub(super) fn answer_waiters(&mut self, local: &dyn Environment) {
        if self.failure.is_some() || !self.agreement.is_wanted() {
            return;
        }
        if let Some(error) = self.audit.compare(&self.naming) {
            return self.fail(error);
        }
        let (departures, time) = (&self.departures, local.time());
        // Either is about to fail the group.
        if !self.lost_peers.is_empty() || departures.disagreeing(self.audit.summary, time).is_some()
        {
            return;
        }
        let steps = self.agreement.advance(&Facts {
            audit: &self.audit,
            has_left: &|rank| departures.heard_at(rank).is_some(),
            is_excused: &|rank| departures.heard_at(rank).is_some_and(|it| it + LAST_CALLS <= time),
        });
        steps.messages.into_iter().for_each(|(to, message)| self.tell(to, message, local));
        self.overlay.actions.extend(steps.finished.into_iter().map(Action::Compared));
    }

    /// Takes in the journal's new calls, and sends those for peers with less than that `backlog`.
    fn send_calls(&mut self, backlog: usize, local: &dyn Environment) {
        local.journal().lock().swap_checks(&mut self.checks);
        self.audit.record(&self.checks);
        let ready = |peer| self.router.backlog(peer) < backlog;
        for (peer, channel, log) in self.audit.outgoing(ready) {
            self.tell(peer, Message::Calls(channel, log), local);
        }
    }

    /// Departures count once heard of by `settled`: their neighbours can give a better account.
    fn difference(&mut self, settled: Duration) -> Option<Error> {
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
}
