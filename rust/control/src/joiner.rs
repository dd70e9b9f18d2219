//! One rank of a group that is being set up, as the control thread runs it.

use crate::manager::{ConnectionManager, Event};
use crate::peer_info::{Contact, MemberId};
use rsccl_core::watch::{Action, Naming, Rendezvous};
use rsccl_core::{ErrorKind, Rank};
use rsccl_net::WIRE_VERSION;
use std::collections::HashMap;
use std::sync::Arc;

pub struct Joiner {
    pub naming: Arc<Naming>,
    pub rendezvous: Rendezvous,
    /// As read from the store.
    pub contacts: HashMap<Rank, Contact>,
    /// For the running group.
    pub early: Vec<(Rank, Event)>,
}

impl Joiner {
    pub fn handle(&mut self, peer: Rank, event: Event) {
        match event {
            // A peer that is a step ahead may also be gone already.
            event if self.rendezvous.outcome.is_some() => self.early.push((peer, event)),
            Event::Received(message) => {
                let early = self.rendezvous.receive(peer, message);
                self.early.extend(early.map(|message| (peer, Event::Received(message))));
            }
            Event::Lost(loss) => {
                if self.early.iter().any(|(from, _)| *from == peer) {
                    self.early.push((peer, Event::Lost(loss.clone())));
                }
                self.rendezvous.lost(peer, loss);
            }
            Event::Incompatible(theirs) => {
                let (me, them) = (self.naming.one(self.naming.rank), self.naming.one(peer));
                let message = format!(
                    "{me} runs rsccl {WIRE_VERSION}, but {them} runs rsccl {theirs}; install the same \
                     version on every host"
                );
                self.rendezvous.fail(self.naming.error(ErrorKind::Mismatch, message));
            }
        }
    }

    pub fn act(&mut self, member: MemberId, manager: &mut ConnectionManager) {
        for action in self.rendezvous.actions.drain(..) {
            if let Action::Send(peer, message) = action {
                manager.send((member, peer), self.contacts.get(&peer), message);
            }
        }
    }
}
