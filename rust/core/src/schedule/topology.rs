//! Which ranks share memory, and how the islands pair up.

use crate::Rank;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

/// A group's islands, as one rank sees them. Islands and their members are in rank order.
#[derive(Clone, Debug)]
pub struct Topology {
    islands: Arc<[Vec<Rank>]>,
    /// Each rank's island, and its index among the members.
    places: Arc<[(usize, usize)]>,
    rails: usize,
    widest: usize,
    rank: Rank,
}

impl Topology {
    /// Ranks with equal keys share an island. A rank without a key is alone.
    pub fn new<K: Hash + Eq>(rank: Rank, keys: impl IntoIterator<Item = Option<K>>) -> Self {
        let mut islands: Vec<Vec<Rank>> = Vec::new();
        let mut known = HashMap::new();
        let places = keys.into_iter().enumerate().map(|(rank, key)| {
            let fresh = islands.len();
            let island = key.map_or(fresh, |key| *known.entry(key).or_insert(fresh));
            if island == fresh {
                islands.push(Vec::new());
            }
            islands[island].push(rank);
            (island, islands[island].len() - 1)
        });
        let places = places.collect();
        let rails = islands.iter().map(Vec::len).min().unwrap_or(1);
        let widest = islands.iter().map(Vec::len).max().unwrap_or(1);
        Self { islands: islands.into(), places, rails, widest, rank }
    }

    #[cfg(test)]
    pub(super) fn seen_from(&self, rank: Rank) -> Self {
        Self { rank, ..self.clone() }
    }

    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub fn islands(&self) -> usize {
        self.islands.len()
    }

    #[inline]
    pub fn members(&self, island: usize) -> &[Rank] {
        &self.islands[island]
    }

    /// The island of `rank`, and its index among the members.
    #[inline]
    pub fn place(&self, rank: Rank) -> (usize, usize) {
        self.places[rank]
    }

    #[inline]
    pub fn island(&self) -> usize {
        self.place(self.rank).0
    }

    #[inline]
    pub fn member(&self) -> usize {
        self.place(self.rank).1
    }

    /// The members of this rank's island, itself among them.
    #[inline]
    pub fn neighbours(&self) -> &[Rank] {
        self.members(self.island())
    }

    /// How many members every island has. Member `i` of each forms *rail* `i`, and the rails use
    /// the network side by side.
    pub(super) fn rails(&self) -> usize {
        self.rails
    }

    /// The number of members of the largest island.
    pub(super) fn widest(&self) -> usize {
        self.widest
    }

    pub(super) fn butterfly(&self) -> Butterfly {
        let steps = self.islands().ilog2();
        Butterfly { steps, doubled: self.islands() - (1 << steps) }
    }
}

/// The islands on a power of two of *seats*. In step `k`, seats that differ in bit `k` exchange.
/// Each of the first seats has a second island, its *guest*, which takes no part in the steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Butterfly {
    pub steps: u32,
    doubled: usize,
}

impl Butterfly {
    pub fn seats(self) -> usize {
        1 << self.steps
    }

    pub fn seat_of(self, island: usize) -> usize {
        if island < 2 * self.doubled { island / 2 } else { island - self.doubled }
    }

    pub fn holder(self, seat: usize) -> usize {
        seat + seat.min(self.doubled)
    }

    pub fn guest(self, seat: usize) -> Option<usize> {
        (seat < self.doubled).then_some(2 * seat + 1)
    }

    /// Halving a vector in every step leaves `seat` with the block at this position, and the
    /// block at position `seat` with the seat that this returns.
    pub fn reversed(self, seat: usize) -> usize {
        seat.reverse_bits().checked_shr(usize::BITS - self.steps).unwrap_or(0)
    }
}
