//! Sends and receives.
//!
//! Each ordered pair of ranks has its own channel, apart from the collectives. A short message goes
//! at once and waits at the receiver, within a window that the receiver refills. A longer one is
//! offered, and flows straight into the receive that accepts it.

mod frame;
mod posted;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod transfer;

pub use transfer::{Progress, Transfer};

use crate::pipe::Pipe;
use crate::poll::Effort;
use crate::shm::ShmDomain;
use posted::Posted;
use receiver::Receiver;
use rsccl_core::schedule::Topology;
use rsccl_core::{Completion, Compression, DeviceKind, Error, Kind, Rank, Symptom};
use rsccl_net::tcp::{ConnectionManager, Link};
use sender::Sender;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

const CHANNEL_TO_SELF: usize = 128 * 1024;
/// A check of the deadlines visits every transfer. The next waits this many times as long as it took.
const CHECK_SPACING: u32 = 20;

/// All of one rank's channels.
pub struct Transfers {
    topology: Topology,
    domain: Arc<ShmDomain>,
    connections: Option<Arc<ConnectionManager>>,
    compression: Compression,
    senders: BTreeMap<Rank, Sender>,
    /// The peers whose senders have work.
    sending: Vec<Rank>,
    receivers: Vec<Receiver>,
    posted: Posted,
    next_check: Option<Instant>,
}

impl Transfers {
    pub fn new(
        topology: Topology,
        domain: Arc<ShmDomain>,
        connections: Option<Arc<ConnectionManager>>,
        compression: Compression,
    ) -> Self {
        let neighbours = topology.neighbours().iter().enumerate();
        let receivers =
            neighbours.filter(|&(member, _)| member != domain.me).map(|(member, &peer)| {
                Receiver::new(topology.rank(), peer, Pipe::in_domain(&domain, member, false))
            });
        Self {
            receivers: receivers.collect(),
            senders: BTreeMap::new(),
            sending: Vec::new(),
            posted: Posted::default(),
            next_check: None,
            topology,
            domain,
            connections,
            compression,
        }
    }

    /// Takes charge of `transfer`, even if that reveals a fault.
    pub fn post(&mut self, transfer: Transfer, progress: &mut Progress) -> Result<(), Symptom> {
        if let (Kind::Send, Some(peer)) = (transfer.call.kind, transfer.call.peer()) {
            let sender = self.senders.entry(peer).or_insert_with(|| Sender::new(self.compression));
            if sender.is_idle() {
                self.sending.push(peer);
            }
            sender.push(transfer);
            return Ok(());
        }
        if transfer.call.peer.is_none() && self.receivers.len() > 1 {
            // The peers take turns at being looked at first, so that a busy one starves no other.
            self.receivers.rotate_left(1);
        }
        let key = self.posted.push(transfer);
        for receiver in &mut self.receivers {
            if receiver.offer_unmatched(&mut self.posted, key, progress)? {
                break;
            }
        }
        Ok(())
    }

    /// Gives every channel that has work one turn.
    pub fn advance(&mut self, effort: Effort, progress: &mut Progress) -> Result<(), Symptom> {
        let thorough = effort != Effort::Quick;
        for index in (0..self.sending.len()).rev() {
            let peer = self.sending[index];
            self.connect(peer)?;
            let sender = self.senders.get_mut(&peer).expect("a busy sender exists");
            sender.advance(progress).map_err(|cause| lost(peer, cause))?;
            if sender.is_idle() {
                self.sending.swap_remove(index);
            } else if thorough {
                sender.watch();
            }
        }

        for (peer, socket) in self.connections.iter().flat_map(|it| it.new_senders()) {
            self.receivers.push(Receiver::new(self.topology.rank(), peer, Pipe::Socket(socket)));
        }
        // Before sleeping, make room for peers that may be stuck in a send of their own.
        for receiver in &mut self.receivers {
            receiver.advance(&mut self.posted, thorough, progress)?;
            if let Some(cause) = &receiver.ended {
                if receiver.pending().next().is_some() || self.posted.names(Some(receiver.peer)) {
                    return Err(lost(receiver.peer, cause));
                }
            } else if thorough {
                receiver.watch();
            }
        }
        if thorough { self.check_deadlines() } else { Ok(()) }
    }

    pub fn pending(&self) -> impl Iterator<Item = &Transfer> {
        let sends = self.sending.iter().flat_map(|peer| self.senders[peer].pending());
        sends.chain(self.receivers.iter().flat_map(Receiver::pending)).chain(self.posted.iter())
    }

    /// The peers of the transfers that `work` has pending, if it has any.
    pub fn peers_of(&self, work: &Completion) -> Option<Vec<Rank>> {
        let is_its = |transfer: &&Transfer| std::ptr::eq(transfer.ticket().completion(), work);
        let mut its = self.pending().filter(is_its).peekable();
        its.peek()?;
        Some(its.filter_map(|transfer| transfer.call.peer()).collect())
    }

    fn connect(&mut self, peer: Rank) -> Result<(), Symptom> {
        let pipe = &mut self.senders.get_mut(&peer).expect("a busy sender exists").pipe;
        if pipe.is_some() {
            return Ok(());
        }
        let (rank, (domain, member)) = (self.topology.rank(), self.topology.place(peer));
        *pipe = match &self.connections {
            _ if peer == rank => {
                let failed = |cause| Symptom::Known(Error::system("mapping memory", cause));
                let (sending, receiving) = Pipe::pair(CHANNEL_TO_SELF).map_err(failed)?;
                self.receivers.push(Receiver::new(rank, rank, receiving));
                Some(sending)
            }
            Some(connections) if domain != self.topology.domain() => {
                let link = connections.link(Link::SendsTo(peer), true);
                link.map_err(|detail| lost(peer, detail))?.map(Pipe::Socket)
            }
            _ => Some(Pipe::in_domain(&self.domain, member, true)),
        };
        Ok(())
    }

    fn check_deadlines(&mut self) -> Result<(), Symptom> {
        let now = rsccl_net::clock::now();
        if self.next_check.is_some_and(|due| now < due) {
            return Ok(());
        }
        let overdue = self.pending().find(|transfer| transfer.is_overdue(now));
        match overdue {
            None => {
                self.next_check = Some(now + rsccl_net::clock::since(now) * CHECK_SPACING);
                Ok(())
            }
            Some(&Transfer { call, timeout, .. }) => {
                let waiting_for = call.peer().into_iter().collect();
                Err(Symptom::Stalled { device: DeviceKind::Cpu, call, after: timeout, waiting_for })
            }
        }
    }
}

fn lost(peer: Rank, cause: impl ToString) -> Symptom {
    Symptom::LinkLost { peer: Some(peer), detail: cause.to_string() }
}
