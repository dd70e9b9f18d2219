//! Which ranks share memory, and how the domains pair up.

use crate::Rank;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

/// A group's domains, as one rank sees them. Domains and their members are in rank order.
#[derive(Clone, Debug)]
pub struct Topology {
    domains: Arc<[Vec<Rank>]>,
    /// Each rank's domain, and its index among the members.
    places: Arc<[(usize, usize)]>,
    rails: usize,
    widest: usize,
    rank: Rank,
}

impl Topology {
    /// Ranks with equal keys share a domain. A rank without a key is alone.
    pub fn new<K: Hash + Eq>(rank: Rank, keys: impl IntoIterator<Item = Option<K>>) -> Self {
        let mut domains: Vec<Vec<Rank>> = Vec::new();
        let mut known = HashMap::new();
        let places = keys.into_iter().enumerate().map(|(rank, key)| {
            let fresh = domains.len();
            let domain = key.map_or(fresh, |key| *known.entry(key).or_insert(fresh));
            if domain == fresh {
                domains.push(Vec::new());
            }
            domains[domain].push(rank);
            (domain, domains[domain].len() - 1)
        });
        let places = places.collect();
        let rails = domains.iter().map(Vec::len).min().unwrap_or(1);
        let widest = domains.iter().map(Vec::len).max().unwrap_or(1);
        Self { domains: domains.into(), places, rails, widest, rank }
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
    pub fn domains(&self) -> usize {
        self.domains.len()
    }

    #[inline]
    pub fn members(&self, domain: usize) -> &[Rank] {
        &self.domains[domain]
    }

    /// The domain of `rank`, and its index among the members.
    #[inline]
    pub fn place(&self, rank: Rank) -> (usize, usize) {
        self.places[rank]
    }

    #[inline]
    pub fn domain(&self) -> usize {
        self.place(self.rank).0
    }

    #[inline]
    pub fn member(&self) -> usize {
        self.place(self.rank).1
    }

    /// The members of this rank's domain, itself among them.
    #[inline]
    pub fn neighbours(&self) -> &[Rank] {
        self.members(self.domain())
    }

    /// How many members every domain has. Member `i` of each forms *rail* `i`, and the rails use
    /// the network side by side.
    pub(super) fn rails(&self) -> usize {
        self.rails
    }

    /// The number of members of the largest domain.
    pub fn widest(&self) -> usize {
        self.widest
    }

    pub(super) fn butterfly(&self) -> Butterfly {
        let steps = self.domains().ilog2();
        Butterfly { steps, doubled: self.domains() - (1 << steps) }
    }
}

/// The domains on a power of two of *virtual ranks*. In step `k`, virtual ranks that differ in bit
/// `k` exchange. Each of the first virtual ranks has two domains: a *proxy*, and an *extra* that
/// takes no part in the steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Butterfly {
    pub steps: u32,
    doubled: usize,
}

impl Butterfly {
    pub fn vranks(self) -> usize {
        1 << self.steps
    }

    pub fn vrank_of(self, domain: usize) -> usize {
        if domain < 2 * self.doubled { domain / 2 } else { domain - self.doubled }
    }

    pub fn proxy(self, vrank: usize) -> usize {
        vrank + vrank.min(self.doubled)
    }

    pub fn extra(self, vrank: usize) -> Option<usize> {
        (vrank < self.doubled).then_some(2 * vrank + 1)
    }

    /// Halving a vector in every step leaves `vrank` with the block at this position, and the
    /// block at position `vrank` with the virtual rank that this returns.
    pub fn reversed(self, vrank: usize) -> usize {
        vrank.reverse_bits().checked_shr(usize::BITS - self.steps).unwrap_or(0)
    }
}
