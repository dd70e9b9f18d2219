//! Which ranks have a link, and how the group stays connected as ranks go.
//!
//! A rank links to those a power of two away in either direction. That is about `2 log n` links, a
//! path of at most `log n` between any two ranks, and many ways around one that has stopped.

use super::{Action, Message};
use crate::Rank;
use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Overlay {
    rank: Rank,
    size: usize,
    /// With whether the peer has been heard on it.
    links: BTreeMap<Rank, bool>,
    gone: BTreeSet<Rank>,
    pub actions: Vec<Action>,
}

impl Overlay {
    pub fn new(rank: Rank, size: usize, linked: &[Rank]) -> Self {
        let links = linked.iter().map(|&peer| (peer, true)).collect();
        Self { rank, size, links, gone: BTreeSet::new(), actions: Vec::new() }
    }

    pub fn links(&self) -> impl Iterator<Item = Rank> {
        self.links.keys().copied()
    }

    pub fn is_linked(&self, peer: Rank) -> bool {
        self.links.contains_key(&peer)
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.gone.contains(&rank)
    }

    /// The links that this rank should open and has not.
    pub fn missing(&self) -> BTreeSet<Rank> {
        self.wanted().filter(|peer| !self.links.contains_key(peer)).collect()
    }

    /// The links that are this rank's to open. Those to the next two ranks that remain keep a ring
    /// whole, however many others have gone.
    fn wanted(&self) -> impl Iterator<Item = Rank> {
        let remains = |peer: &Rank| !self.is_gone(*peer);
        let ahead = |distance| (self.rank + distance) % self.size;
        let powers = (0..usize::BITS).map(|k| 1 << k).take_while(|&distance| distance < self.size);
        let successors = (1..self.size).map(ahead).filter(remains).take(2);
        powers.map(ahead).filter(remains).chain(successors)
    }

    /// A link that leads nearer to `target`. `detour` counts from the best of them.
    pub fn next_hop(&self, target: Rank, detour: usize) -> Option<Rank> {
        if self.is_linked(target) {
            return Some(target);
        }
        let distance = |rank: Rank| rank.abs_diff(target).min(self.size - rank.abs_diff(target));
        let is_nearer = |&peer: &Rank| distance(peer) < distance(self.rank) && !self.is_gone(peer);
        let mut nearer: Vec<_> = self.links().filter(is_nearer).collect();
        nearer.sort_by_key(|&peer| distance(peer));
        Some(nearer[detour.checked_rem(nearer.len())?])
    }

    /// Returns whether the link is new.
    pub fn open(&mut self, peer: Rank, heard: bool) -> bool {
        if self.is_gone(peer) {
            return false;
        }
        let is_new = !self.links.contains_key(&peer);
        *self.links.entry(peer).or_default() |= heard;
        is_new
    }

    /// Returns whether the peer had been heard on the link.
    pub fn close(&mut self, peer: Rank) -> bool {
        self.actions.push(Action::Close(peer));
        self.links.remove(&peer) == Some(true)
    }

    /// The link itself stays until its last message has come.
    pub fn mark_gone(&mut self, peer: Rank) {
        self.gone.insert(peer);
    }

    pub fn send(&mut self, to: Rank, message: Message) {
        if self.links.contains_key(&to) {
            self.actions.push(Action::Send(to, message));
        }
    }

    /// Half a flood, which still reaches every rank if each passes it on.
    pub fn spread(&mut self, message: &Message) {
        let ahead: BTreeSet<_> = self.wanted().collect();
        ahead.into_iter().for_each(|peer| self.send(peer, message.clone()));
    }

    pub fn flood(&mut self, message: &Message) {
        self.actions.extend(self.links.keys().map(|&peer| Action::Send(peer, message.clone())));
    }
}
