//! Where things lie in a domain's shared memory, and how large the pieces are.
//!
//! Each member contributes one segment:
//!
//! ```text
//! | doorbell | 2 round headers | 2 broadcast slots | staging slot per peer | channel per peer |
//! ```
//!
//! A *broadcast slot* is written by its owner and read by all; rounds alternate between the two. A
//! *staging slot* belongs to one rank of a pair during a round and to the other during the next, so
//! a rank answers in the very cache lines that it has just read. That halves the traffic between
//! the caches.

use super::span::CACHE_LINE;

const KIB: usize = 1024;
/// Processors fetch cache lines in pairs, so busy words lie this far apart.
const APART: usize = 2 * CACHE_LINE;
const HEADER: usize = 4 * APART;
/// A payload this small shares the cache line of its round's flag.
const INLINE: usize = 16;
const MAX_SLOT: usize = 128 * KIB;
const MAX_CHANNEL: usize = 257 * KIB;
const MIN_CHANNEL: usize = 2 * KIB;

/// The sizes at which schedules change their ways. None of them affects a result's bits.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Up to this many bytes from all its peers, every member reduces the whole vector itself.
    pub one_round: usize,
    /// The least that is worth a round of its own in a pipeline.
    pub min_piece: usize,
    /// A longer transfer in one direction is staged past the cache.
    pub stream_above: usize,
    /// A vector of partial results longer than this is halved, not exchanged whole.
    pub halve_above: usize,
    /// What one rank passes over the network at a time, per domain, so that it stays in cache.
    pub network_piece: usize,
    /// The capacity of each of the [`Layout::SCRATCH_AREAS`].
    pub scratch: usize,
}

impl Sizes {
    pub const TUNED: Self = Self {
        one_round: 16 * KIB,
        min_piece: 32 * KIB,
        stream_above: 16 * KIB,
        halve_above: 64 * KIB,
        network_piece: 256 * KIB,
        scratch: 4096 * KIB,
    };
}

/// The addresses that one rank uses.
#[derive(Clone, Debug)]
pub struct Layout {
    pub sizes: Sizes,
    /// Where each member's segment is mapped. A rank that is alone needs none.
    pub segments: Vec<usize>,
    /// Private memory for reductions across domains.
    pub scratch: usize,
    pub(super) members: usize,
    /// The capacity of a broadcast slot, of a staging slot, and of a channel for sends and
    /// receives, in bytes.
    pub(super) broadcast_slot: usize,
    pub(super) slot: usize,
    pub channel: usize,
}

impl Layout {
    pub const SCRATCH_AREAS: usize = 4;

    /// For a rank that shares memory with no other.
    pub fn alone(sizes: Sizes) -> Self {
        Self {
            sizes,
            segments: vec![],
            scratch: 0,
            members: 1,
            broadcast_slot: 0,
            slot: 0,
            channel: 0,
        }
    }

    /// Divides segments of `bytes` among `members`, unless that leaves too little to work with.
    /// The caller fills in the addresses.
    pub fn new(bytes: usize, members: usize, sizes: Sizes) -> Option<Self> {
        let alone = Self::alone(sizes);
        if members == 1 {
            return Some(alone);
        }
        let lines = |bytes: usize| bytes / APART * APART;
        let (room, peers) = (bytes.checked_sub(HEADER)?, members - 1);
        // Between two ranks the staging slots serve as broadcast slots.
        let broadcast_slot = if peers == 1 { 0 } else { lines(room / 16).min(MAX_SLOT) };
        let each = (room - 2 * broadcast_slot) / peers;
        let slot = lines(each / 3).min(MAX_SLOT);
        let slot = slot.checked_ilog2().map_or(0, |log| 1 << log);
        let channel = lines(each.checked_sub(slot + APART)?).min(MAX_CHANNEL);
        (channel >= MIN_CHANNEL).then_some(Self { members, broadcast_slot, slot, channel, ..alone })
    }

    /// How much of a segment is in use.
    pub fn segment_bytes(&self) -> usize {
        self.channels() + (self.members - 1) * self.channel
    }

    pub fn doorbell(&self, member: usize) -> usize {
        self.segments[member]
    }

    /// The cache line that holds the flag and header of `round`.
    #[inline]
    pub fn header(&self, member: usize, round: u64) -> usize {
        self.segments[member] + APART * (1 + parity(round))
    }

    pub fn channel(&self, from: usize, to: usize) -> usize {
        self.segments[from] + self.channels() + peer_index(from, to) * self.channel
    }

    /// The staging slot that `member` holds for `peer` while it works on `round`.
    #[inline]
    pub(super) fn slot(&self, member: usize, peer: usize, round: u64) -> usize {
        let (home, other) = if parity(round) == 0 { (member, peer) } else { (peer, member) };
        self.segments[home] + self.slots() + peer_index(home, other) * (APART + self.slot) + APART
    }

    /// A word that travels with the staging slot at `slot`.
    #[inline]
    pub(super) fn label(slot: usize) -> usize {
        slot - CACHE_LINE
    }

    /// Where `member` puts up to `bytes` for everyone to read once `round` has finished.
    #[inline]
    pub(super) fn broadcast_slot(&self, member: usize, round: u64, bytes: usize) -> usize {
        if bytes <= INLINE {
            self.header(member, round) + CACHE_LINE - INLINE
        } else if self.members == 2 {
            self.slot(member, 1 - member, round)
        } else {
            self.segments[member] + HEADER + parity(round) * self.broadcast_slot
        }
    }

    #[inline]
    pub(super) fn broadcast_capacity(&self) -> usize {
        if self.members == 2 { self.slot } else { self.broadcast_slot }
    }

    #[inline]
    fn slots(&self) -> usize {
        HEADER + 2 * self.broadcast_slot
    }

    fn channels(&self) -> usize {
        self.slots() + (self.members - 1) * (APART + self.slot)
    }
}

#[inline]
fn parity(round: u64) -> usize {
    (round & 1) as usize
}

/// The index of `peer` among the members other than `member`.
#[inline]
fn peer_index(member: usize, peer: usize) -> usize {
    peer - usize::from(peer > member)
}
