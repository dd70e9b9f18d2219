//! Links, and the ranks that die or leave.

use super::{Environment, HealthMonitor};
use crate::watch::blame::Question;
use crate::watch::message::Departure;
use crate::watch::{Action, Activity, Loss, Message, Silence};
use crate::{Error, ErrorKind, Rank};
use std::time::Duration;

/// From a death to the failure. A last message may be on its way, or a last operation about to end.
const SETTLE: Duration = Duration::from_millis(100);
/// The same once a call has failed. Other ranks may be dying along with the first.
const SHORT_SETTLE: Duration = Duration::from_millis(20);
/// From a departure to new links. Ranks mostly leave together, and then none are needed.
const REPAIR_DELAY: Duration = Duration::from_millis(100);

impl HealthMonitor {
    pub(super) fn open(&mut self, peer: Rank, heard: bool) {
        if !self.overlay.open(peer, heard) {
            return;
        }
        self.overlay.send(peer, self.failure.clone().map_or(Message::Hello, Message::Failed));
        let departed: Vec<_> = self.departures.all().cloned().collect();
        if !departed.is_empty() {
            self.overlay.send(peer, Message::Departed(departed));
        }
        let absent: Vec<_> = self.departures.absent().collect();
        if !absent.is_empty() {
            self.overlay.send(peer, Message::Absent(absent));
        }
    }

    pub(super) fn repair(&mut self) {
        self.overlay.missing().into_iter().for_each(|peer| self.open(peer, false));
    }

    pub(super) fn note_departures(&mut self, notices: Vec<Departure>, local: &dyn Environment) {
        for departure in notices {
            if self.departures.insert(&departure, local.time()) {
                self.overlay.mark_gone(departure.rank);
                self.lost_peers.retain(|(rank, ..)| *rank != departure.rank);
                self.repair_at.get_or_insert(local.time() + REPAIR_DELAY);
                self.untold.push(departure);
            }
        }
        self.tell_departures();
        self.answer_waiters(local);
    }

    pub(super) fn note_absent(&mut self, ranks: &[Rank], local: &dyn Environment) {
        for &rank in ranks {
            if self.departures.insert_absent(rank, local.time()) {
                self.overlay.mark_gone(rank);
                self.untold_absent.push(rank);
            }
        }
    }

    pub(super) fn tell_absences(&mut self) {
        let mut ranks = std::mem::take(&mut self.untold_absent);
        ranks.retain(|&rank| self.departures.get(rank).is_none());
        if !ranks.is_empty() {
            self.overlay.flood(&Message::Absent(ranks));
        }
    }

    /// A lone departure spreads at once, and a crowd's in batches.
    pub(super) fn tell_departures(&mut self) {
        if !self.told_this_tick && !self.untold.is_empty() {
            self.told_this_tick = true;
            self.overlay.flood(&Message::Departed(std::mem::take(&mut self.untold)));
        }
    }

    pub(super) fn note_lost_peer(&mut self, rank: Rank, loss: Loss, local: &dyn Environment) {
        // A launcher may end this process before the failure is due: torchrun looks every 100 ms.
        if self.lost_peers.is_empty() && self.failure.is_none() && local.was_killed(rank) {
            let warning = self.death_error(rank, &loss, local).message;
            self.overlay.actions.push(Action::Warn(warning));
        }
        self.lost_peers.push((rank, loss, local.time()));
        if self.failure.is_none() {
            self.deaths.note(&[rank], &mut self.overlay);
        }
    }

    pub(super) fn death(&self, local: &dyn Environment) -> Option<Error> {
        let (rank, loss, since) = self.lost_peers.first()?;
        let settle = if self.own_failure.is_some() { SHORT_SETTLE } else { SETTLE };
        // A process that was killed keeps its sockets until it has freed its memory.
        let dying = self.links().filter(|peer| local.was_killed(*peer));
        let is_due = local.time() >= *since + settle;
        is_due.then(|| self.death_error(*rank, loss, local).with_lost_ranks(dying))
    }

    fn death_error(&self, rank: Rank, loss: &Loss, local: &dyn Environment) -> Error {
        let (name, place) = (self.naming.one(rank), local.location(rank));
        let fate = match loss {
            Loss::Broken(why) => format!("is unreachable: {why}"),
            _ => Silence::Dead.describe().into(),
        };
        self.naming.error(ErrorKind::PeerLost, format_args!("{name}, {place}, {fate}"))
    }

    pub(super) fn blocked_by_departure(
        &self,
        activity: &Activity,
        local: &dyn Environment,
    ) -> Option<Error> {
        let naming = &self.naming;
        let mut waits = activity.waiting.iter();
        let (departure, call) = waits.find_map(|wait| {
            let needs_it = |rank| match &self.own_failure {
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
            naming.one(departure.rank),
            local.location(departure.rank),
            departure.describe(naming),
        );
        Some(naming.error(ErrorKind::PeerLost, message))
    }

    pub(super) fn report_progress(&mut self, activity: &Activity, local: &dyn Environment) {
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
}
