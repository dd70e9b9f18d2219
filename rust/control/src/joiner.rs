//! One rank of a group that is being set up, as the control thread runs it.

use crate::manager::{ConnectionManager, Event};
use crate::peer_info::{Contact, MemberId, PROCESS};
use rsccl_core::watch::{Action, AttemptId, Attendance, Naming, Rendezvous};
use rsccl_core::{ErrorKind, Rank};
use rsccl_net::WIRE_VERSION;
use std::collections::HashMap;
use std::sync::Arc;

pub struct Joiner {
    pub naming: Arc<Naming>,
    pub rendezvous: Rendezvous,
    /// As read from the store, or worked out from handles.
    pub contacts: HashMap<Rank, Contact>,
    /// For the running group.
    pub early: Vec<(Rank, Event)>,
    pub probes: Option<Probes>,
}

/// What takes the store's place when the ranks know each other's addresses.
pub struct Probes {
    pub attempt: AttemptId,
    /// The local end of the links to their processes.
    pub member: MemberId,
    pub attendance: Attendance,
    pub has_found_parent: bool,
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

    /// Takes what has come from the process of `peer`.
    pub fn handle_probe(&mut self, peer: Rank, event: Event) {
        let Some(probes) = &mut self.probes else { return };
        match event {
            Event::Received(message) => {
                if probes.attendance.receive(peer, message)
                    && self.rendezvous.outcome.is_none()
                    && self.rendezvous.sought() == Some(peer)
                    && !std::mem::replace(&mut probes.has_found_parent, true)
                {
                    self.rendezvous.greet(peer);
                }
            }
            Event::Lost(loss) => probes.attendance.lost(peer, loss),
            Event::Incompatible(_) => self.handle(peer, event),
        }
    }

    pub fn act(&mut self, member: MemberId, manager: &mut ConnectionManager) {
        if let Some(probes) = &mut self.probes {
            if self.rendezvous.outcome.is_none() && self.rendezvous.may_withdraw() {
                self.rendezvous.withdrawn();
            }
            for action in probes.attendance.actions.drain(..) {
                match action {
                    Action::Send(peer, message) => {
                        let process = Contact { member: PROCESS, ..self.contacts[&peer] };
                        manager.send((probes.member, peer), Some(&process), message);
                    }
                    Action::Close(peer) => manager.release((probes.member, peer)),
                    _ => {}
                }
            }
        }
        for action in self.rendezvous.actions.drain(..) {
            if let Action::Send(peer, message) = action {
                manager.send((member, peer), self.contacts.get(&peer), message);
            }
        }
    }
}
