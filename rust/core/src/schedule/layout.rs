//! Where things lie in an island's shared memory, and how large the pieces are.
//!
//! Each member contributes one segment:
//!
//! ```text
//! | bell | note 0 | note 1 | board 0 | board 1 | a tray per peer | a channel per peer |
//! ```
//!
//! A *board* is written by its owner and read by all; rounds alternate between the two. A *tray*
//! belongs to one rank of a pair during a round and to the other during the next, so a rank answers
//! in the very cache lines that it has just read. That halves the traffic between the caches.

use super::span::CACHE_LINE;

const KIB: usize = 1024;
/// Processors fetch cache lines in pairs, so busy words lie this far apart.
const APART: usize = 2 * CACHE_LINE;
const HEADER: usize = 4 * APART;
/// A payload this small shares the cache line of its round's flag.
const INLINE: usize = 16;
const MAX_TRAY: usize = 128 * KIB;
const MAX_CHANNEL: usize = 257 * KIB;
const MIN_CHANNEL: usize = 2 * KIB;

/// The sizes at which schedules change their ways. None of them affects a result's bits.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Up to this many bytes from all its peers, every member reduces the whole vector itself.
    pub one_round: usize,
    /// The least that is worth a round of its own in a pipeline.
    pub min_piece: usize,
    /// A vector of partial results longer than this is halved, not exchanged whole.
    pub halve_above: usize,
    /// What one rank passes over the network at a time, per island, so that it stays in cache.
    pub network_piece: usize,
    /// The capacity of each of the [`Layout::SCRATCH_AREAS`].
    pub scratch: usize,
}

impl Sizes {
    pub const TUNED: Self = Self {
        one_round: 16 * KIB,
        min_piece: 32 * KIB,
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
    /// Private memory for reductions across islands.
    pub scratch: usize,
    pub(super) members: usize,
    /// The capacity of a board, of a tray, and of a channel for sends and receives, in bytes.
    pub(super) board: usize,
    pub(super) tray: usize,
    pub channel: usize,
}

impl Layout {
    pub const SCRATCH_AREAS: usize = 4;

    /// For a rank that shares memory with no other.
    pub fn alone(sizes: Sizes) -> Self {
        Self { sizes, segments: vec![], scratch: 0, members: 1, board: 0, tray: 0, channel: 0 }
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
        // Between two ranks the trays serve as boards.
        let board = if peers == 1 { 0 } else { lines(room / 16).min(MAX_TRAY) };
        let each = (room - 2 * board) / peers;
        let tray = lines(each / 3).min(MAX_TRAY);
        let tray = tray.checked_ilog2().map_or(0, |log| 1 << log);
        let channel = lines(each.checked_sub(tray + APART)?).min(MAX_CHANNEL);
        (channel >= MIN_CHANNEL).then_some(Self { members, board, tray, channel, ..alone })
    }

    /// How much of a segment is in use.
    pub fn segment_bytes(&self) -> usize {
        self.channels() + (self.members - 1) * self.channel
    }

    pub fn bell(&self, member: usize) -> usize {
        self.segments[member]
    }

    /// The cache line that holds the flag and note of `round`.
    #[inline]
    pub fn note(&self, member: usize, round: u64) -> usize {
        self.segments[member] + APART * (1 + parity(round))
    }

    pub fn channel(&self, from: usize, to: usize) -> usize {
        self.segments[from] + self.channels() + slot(from, to) * self.channel
    }

    /// The tray that `member` holds for `peer` while it works on `round`.
    #[inline]
    pub(super) fn tray(&self, member: usize, peer: usize, round: u64) -> usize {
        let (home, other) = if parity(round) == 0 { (member, peer) } else { (peer, member) };
        self.segments[home] + self.trays() + slot(home, other) * (APART + self.tray) + APART
    }

    /// A word that travels with the tray at `tray`.
    #[inline]
    pub(super) fn label(tray: usize) -> usize {
        tray - CACHE_LINE
    }

    /// Where `member` puts up to `bytes` for everyone to read once `round` has finished.
    #[inline]
    pub(super) fn board(&self, member: usize, round: u64, bytes: usize) -> usize {
        if bytes <= INLINE {
            self.note(member, round) + CACHE_LINE - INLINE
        } else if self.members == 2 {
            self.tray(member, 1 - member, round)
        } else {
            self.segments[member] + HEADER + parity(round) * self.board
        }
    }

    #[inline]
    pub(super) fn board_capacity(&self) -> usize {
        if self.members == 2 { self.tray } else { self.board }
    }

    #[inline]
    fn trays(&self) -> usize {
        HEADER + 2 * self.board
    }

    fn channels(&self) -> usize {
        self.trays() + (self.members - 1) * (APART + self.tray)
    }
}

#[inline]
fn parity(round: u64) -> usize {
    (round & 1) as usize
}

/// The index of `peer` among the members other than `member`.
#[inline]
fn slot(member: usize, peer: usize) -> usize {
    peer - usize::from(peer > member)
}
