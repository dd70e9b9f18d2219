//! Links, and the ranks that die or leave.

use super::{Surroundings, Watch};
use crate::watch::blame::Question;
use crate::watch::message::Farewell;
use crate::watch::{Action, Activity, Loss, Message};
use crate::{Error, ErrorKind, Rank};
use std::time::Duration;

/// From a death to the failure. A last message may be on its way, or a last operation about to end.
const SETTLE: Duration = Duration::from_millis(100);
/// From a departure to new links. Ranks mostly leave together, and then none are needed.
const REPAIR_DELAY: Duration = Duration::from_millis(100);

impl Watch {
    pub(super) fn open(&mut self, peer: Rank, heard: bool) {
        if !self.overlay.open(peer, heard) {
            return;
        }
        self.overlay.send(peer, self.failure.clone().map_or(Message::Hello, Message::Failed));
        let departed: Vec<_> = self.departures.all().cloned().collect();
        if !departed.is_empty() {
            self.overlay.send(peer, Message::Departed(departed));
        }
    }

    pub(super) fn repair(&mut self) {
        self.overlay.missing().into_iter().for_each(|peer| self.open(peer, false));
    }

    pub(super) fn note_departures(&mut self, farewells: Vec<Farewell>, local: &dyn Surroundings) {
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
    pub(super) fn tell_departures(&mut self) {
        if !self.told_this_tick && !self.untold.is_empty() {
            self.told_this_tick = true;
            self.overlay.flood(&Message::Departed(std::mem::take(&mut self.untold)));
        }
    }

    pub(super) fn note_casualty(&mut self, rank: Rank, loss: Loss, local: &dyn Surroundings) {
        // A launcher may end this process before the failure is due: torchrun looks every 100 ms.
        if self.casualties.is_empty() && self.failure.is_none() && local.was_killed(rank) {
            let warning = self.obituary(rank, &loss, local).message;
            self.overlay.actions.push(Action::Warn(warning));
        }
        self.casualties.push((rank, loss, local.time()));
    }

    pub(super) fn death(&self, local: &dyn Surroundings) -> Option<Error> {
        let (rank, loss, since) = self.casualties.first()?;
        let is_due = local.time() >= *since + SETTLE || self.complaint.is_some();
        is_due.then(|| self.obituary(*rank, loss, local))
    }

    fn obituary(&self, rank: Rank, loss: &Loss, local: &dyn Surroundings) -> Error {
        let (name, place) = (self.naming.one(rank), local.whereabouts(rank));
        let fate = match loss {
            Loss::Broken(why) => format!("is unreachable: {why}"),
            _ => "died: it was killed, or it crashed".into(),
        };
        self.naming.error(ErrorKind::PeerLost, format_args!("{name}, {place}, {fate}"))
    }

    pub(super) fn desertion(&self, activity: &Activity, local: &dyn Surroundings) -> Option<Error> {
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

    pub(super) fn report_progress(&mut self, activity: &Activity, local: &dyn Surroundings) {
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
