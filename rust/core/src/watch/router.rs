//! Carries messages between any two ranks over the overlay's links, so that talking to every rank
//! opens no more of them.
//!
//! Each hop brings a message nearer on the ring. A rank on the way may leave or stop, so the two
//! ends number and acknowledge what they exchange, and a message that is sent again goes another
//! way.

use super::message::Packet;
use super::overlay::Overlay;
use super::{Environment, Message};
use crate::Rank;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

/// How long the first attempt gets. Each later one gets twice that of the one before.
const RESEND_AFTER: Duration = Duration::from_millis(200);
const MOST_DOUBLINGS: u32 = 5;

/// What a peer has yet to acknowledge.
struct Pending {
    messages: VecDeque<(u64, Message)>,
    attempt: u32,
    resend_at: Duration,
}

#[derive(Default)]
struct Counts {
    sent: u64,
    received: u64,
}

pub(super) struct Router {
    rank: Rank,
    counts: BTreeMap<Rank, Counts>,
    pending: BTreeMap<Rank, Pending>,
    broadcasts_made: u64,
    broadcasts_seen: BTreeSet<(Rank, u64)>,
}

impl Router {
    pub fn new(rank: Rank) -> Self {
        let (counts, pending, broadcasts_seen) = Default::default();
        Self { rank, counts, pending, broadcasts_made: 0, broadcasts_seen }
    }

    /// Messages to one rank arrive once and in order, unless it has gone.
    pub fn send(
        &mut self,
        to: Rank,
        message: Message,
        overlay: &mut Overlay,
        local: &dyn Environment,
    ) {
        if overlay.is_gone(to) {
            return;
        }
        let counts = self.counts.entry(to).or_default();
        let number = counts.sent;
        counts.sent += 1;
        let fresh = || Pending {
            messages: VecDeque::new(),
            attempt: 0,
            resend_at: local.time() + RESEND_AFTER,
        };
        let pending = self.pending.entry(to).or_insert_with(fresh);
        pending.messages.push_back((number, message.clone()));
        let (from, attempt) = (self.rank, pending.attempt);
        forward(Packet { from, to, attempt, number, message: Some(message) }, overlay, local);
    }

    /// Gives back a message that is for this rank, with its sender.
    pub fn receive(
        &mut self,
        packet: Packet,
        overlay: &mut Overlay,
        local: &dyn Environment,
    ) -> Option<(Rank, Message)> {
        if packet.to != self.rank {
            forward(packet, overlay, local);
            return None;
        }
        let Packet { from, to, attempt, number, message } = packet;
        let Some(message) = message else {
            self.acknowledge(from, number, local.time());
            return None;
        };
        let counts = self.counts.entry(from).or_default();
        let is_next = number == counts.received;
        counts.received += u64::from(is_next);
        let number = counts.received;
        forward(Packet { from: to, to: from, attempt, number, message: None }, overlay, local);
        is_next.then_some((from, message))
    }

    pub fn tick(&mut self, overlay: &mut Overlay, local: &dyn Environment) {
        self.pending.retain(|&peer, _| !overlay.is_gone(peer));
        let overdue = self.pending.iter().filter(|(_, it)| it.resend_at <= local.time());
        for peer in overdue.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            self.resend(peer, overlay, local);
        }
    }

    pub fn resend(&mut self, to: Rank, overlay: &mut Overlay, local: &dyn Environment) {
        let Some(pending) = self.pending.get_mut(&to) else { return };
        pending.attempt += 1;
        pending.resend_at =
            local.time() + RESEND_AFTER * (1 << pending.attempt.min(MOST_DOUBLINGS));
        pending.packets(self.rank, to).for_each(|packet| forward(packet, overlay, local));
    }

    /// How many messages `peer` has yet to acknowledge.
    pub fn backlog(&self, peer: Rank) -> usize {
        self.pending.get(&peer).map_or(0, |it| it.messages.len())
    }

    /// The peers with a backlog.
    pub fn unacknowledged(&self) -> impl Iterator<Item = Rank> {
        self.pending.keys().copied()
    }

    /// The number of a new broadcast of this rank's.
    pub fn begin_broadcast(&mut self) -> u64 {
        self.broadcasts_made += 1;
        self.broadcasts_made
    }

    /// Returns whether the broadcast is news.
    pub fn note_broadcast(&mut self, origin: Rank, number: u64) -> bool {
        origin != self.rank && self.broadcasts_seen.insert((origin, number))
    }

    fn acknowledge(&mut self, peer: Rank, arrived: u64, now: Duration) {
        let Some(pending) = self.pending.get_mut(&peer) else { return };
        let done = pending.messages.partition_point(|(number, _)| *number < arrived);
        pending.messages.drain(..done);
        if pending.messages.is_empty() {
            self.pending.remove(&peer);
        } else if done > 0 {
            pending.resend_at = pending.resend_at.max(now + RESEND_AFTER);
        }
    }
}

impl Pending {
    fn packets(&self, from: Rank, to: Rank) -> impl Iterator<Item = Packet> {
        self.messages.iter().map(move |(number, message)| {
            let message = Some(message.clone());
            Packet { from, to, attempt: self.attempt, number: *number, message }
        })
    }
}

fn forward(packet: Packet, overlay: &mut Overlay, local: &dyn Environment) {
    // Copies must not pile up in front of a rank that is stopped.
    let has_room = |&hop: &Rank| packet.attempt == 0 || !local.is_congested(hop);
    if let Some(hop) = overlay.next_hop(packet.to, packet.attempt as usize).filter(has_room) {
        overlay.send(hop, Message::Routed(Box::new(packet)));
    }
}
