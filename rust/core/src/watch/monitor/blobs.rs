//! The protocol's side of a [`SideChannel`](crate::SideChannel).

use super::{Environment, HealthMonitor};
use crate::Rank;
use crate::watch::{Action, Blob, Message};

impl HealthMonitor {
    /// An [`Action::Deliver`] follows on rank `to`, which is not this one.
    pub fn send_blob(&mut self, to: Rank, blob: Blob, local: &dyn Environment) {
        self.tell(to, Message::Blob(blob), local);
    }

    /// An [`Action::Deliver`] follows on every other rank.
    pub fn broadcast_blob(&mut self, blob: Blob) {
        let number = self.router.begin_broadcast();
        self.overlay.spread(&Message::Broadcast(self.naming.rank, number, blob));
    }

    pub(super) fn hear_broadcast(&mut self, origin: Rank, number: u64, blob: Blob) {
        if self.router.note_broadcast(origin, number) {
            self.overlay.spread(&Message::Broadcast(origin, number, blob.clone()));
            self.overlay.actions.push(Action::Deliver(origin, blob));
        }
    }
}
