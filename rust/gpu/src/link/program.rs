//! The transfers of one launch, as `kernels/ports.cuh` reads them.

use crate::device::is_float;
use rsccl_core::{Buffer, DType, MOST_PEERS, Op, Rank, ReduceOp, Signature, stamp_with};
use smallvec::SmallVec;
use std::collections::BTreeMap;

/// The first port of each kind. There is one for every rank.
pub const PUT: usize = 0;
pub const PUBLISH: usize = MOST_PEERS;
pub const TAKE: usize = 2 * MOST_PEERS;
pub const COLLECT: usize = 3 * MOST_PEERS;
pub const PORTS: usize = 4 * MOST_PEERS;
const NONE: u8 = u8::MAX;

/// What a slot for packets holds.
pub const PACKED_CHUNK_BYTES: usize = 4 << 10;
/// Chunks are multiples of what a warp moves at once.
pub const PACKED_PIECE_BYTES: usize = 256;
const PIECE_BYTES: usize = 4 << 10;

const REDUCES: u8 = 1;
const IS_PACKED: u8 = 2;
const IS_COLLECTIVE: u8 = 4;
/// Only the host reads this one.
const IS_GATED: u8 = 8;

/// What each collective adds to the stamps of those after it, as in `kernels/ports.cuh`.
const COLLECTIVE_STEP: u32 = 0x85eb_ca6b;

/// As `Transfer` in `kernels/ports.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Transfer {
    input: usize,
    output: usize,
    pub bytes: usize,
    pub ports: u32,
    stamp: u32,
    chunk_bytes: u32,
    source: u8,
    target: u8,
    reduce: ReduceOp,
    flags: u8,
}

impl Transfer {
    /// Whether one warp waits for the peer first, so that the launch's many do not.
    pub fn is_gated(&self) -> bool {
        self.flags & IS_GATED != 0
    }

    pub fn is_packed(&self) -> bool {
        self.flags & IS_PACKED != 0
    }

    pub fn is_aligned(&self) -> bool {
        (self.input | self.output | self.bytes).is_multiple_of(16)
    }

    pub fn passes_on(&self) -> bool {
        self.source != NONE && self.target != NONE
    }

    pub fn reduces(&self) -> bool {
        self.flags & REDUCES != 0
    }

    /// Makes it part of a collective that comes after `collectives` others in its launch.
    pub fn follow(&mut self, collectives: u8) {
        self.flags |= IS_COLLECTIVE;
        self.stamp = self.stamp.wrapping_add(COLLECTIVE_STEP.wrapping_mul(collectives.into()));
    }

    pub fn chunks(&self) -> usize {
        self.bytes.div_ceil(self.chunk_bytes as usize).max(1)
    }

    pub fn longest_chunk(&self) -> usize {
        self.bytes.min(self.chunk_bytes as usize)
    }
}

/// How a link cuts transfers into chunks. It is equal on all ranks.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub lanes: usize,
    pub slot_bytes: usize,
    /// The most that a rank moves as packets in one operation. They need no fence, but are twice as
    /// large.
    pub packed_bytes: usize,
    /// An operation's packets spread over more lanes once each has this many bytes of them.
    pub packed_lane_bytes: usize,
    /// An operation that moves more is gated.
    pub ungated_bytes: usize,
    /// Whether the slots are in the GPU's cache, where an operation should take little room.
    pub is_cached: bool,
}

/// Where a transfer's bytes come from.
#[derive(Clone, Copy)]
pub enum From {
    Input(Buffer),
    /// What the rank has put.
    Taken(Rank),
    /// What it has published.
    Collected(Rank),
    /// The reduction of this input with what all peers have put.
    AllTaken(Buffer),
    /// The same with what they have published. This rank publishes with [`To::AllFirst`].
    AllCollected(Buffer),
}

/// Where they go, beside an output.
#[derive(Clone, Copy, PartialEq)]
pub enum To {
    Nobody,
    Peer(Rank),
    All,
    /// All, before [`From::AllCollected`] may overwrite them.
    AllFirst,
}

/// Transfers that must be in one launch: those of an operation, or of a turn.
#[derive(Clone, Copy)]
pub struct Part {
    /// Its transfers end here.
    pub end: usize,
    pub reduced: Option<DType>,
    pub is_point_to_point: bool,
}

/// The transfers of a batch. Those that share no port do not wait for each other.
#[derive(Default)]
pub struct Program {
    pub transfers: SmallVec<[Transfer; 16]>,
    pub parts: SmallVec<[Part; 2]>,
    /// This rank's sends to itself, and receives from itself, that have yet to meet.
    pub unmet: Vec<Op>,
}

impl Program {
    /// Puts each port's first send or receive ahead of any port's second, and so on. Otherwise one
    /// launch could hold only sends, and wait for receives that are in the peer's next.
    pub fn take_turns(&mut self) {
        let parts = std::mem::take(&mut self.parts);
        for run in parts.chunk_by(|a, b| a.is_point_to_point && b.is_point_to_point) {
            let (start, last) = (self.parts.last().map_or(0, |part| part.end), run[run.len() - 1]);
            if !last.is_point_to_point {
                self.parts.push(last);
                continue;
            }
            let (mut counts, mut turns) = ([0; PORTS], BTreeMap::<usize, Vec<_>>::new());
            for transfer in &self.transfers[start..last.end] {
                let count = &mut counts[transfer.ports.trailing_zeros() as usize];
                *count += 1;
                turns.entry(*count).or_default().push(*transfer);
            }
            let mut end = start;
            for turn in turns.into_values() {
                self.transfers[end..][..turn.len()].copy_from_slice(&turn);
                end += turn.len();
                self.parts.push(Part { end, ..last });
            }
        }
    }
}

/// Whether the kernel has the operation's reduction.
pub fn reduces(op: &Op) -> bool {
    op.reduce != ReduceOp::PreMulSum && has_dtype(op.dtype)
}

pub fn has_dtype(dtype: DType) -> bool {
    is_float(dtype) || matches!(dtype, DType::F64 | DType::I32 | DType::I64)
}

/// Adds one operation to a program.
pub struct Writer<'a> {
    pub program: &'a mut Program,
    pub geometry: Geometry,
    pub rank: Rank,
    pub size: usize,
    pub op: &'a Op,
    /// The operation's root or other end, among the link's ranks.
    pub peer: Option<Rank>,
    /// The call that the operation is, or is a step of.
    pub call: &'a Signature,
}

impl Writer<'_> {
    pub fn peers(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |peer| *peer != rank)
    }

    /// Copies within this rank.
    pub fn copy(&mut self, input: Buffer, output: Buffer, fan: Fan) {
        if input != output && input.count > 0 {
            self.add(From::Input(input), To::Nobody, Some(output), input.count, fan);
        }
    }

    pub fn put(&mut self, input: Buffer, peer: Rank, fan: Fan) {
        self.add(From::Input(input), To::Peer(peer), None, input.count, fan);
    }

    pub fn receive(&mut self, from: From, output: Buffer, fan: Fan) {
        self.add(from, To::Nobody, Some(output), output.count, fan);
    }

    /// Both ends must give the same `count` and `fan`.
    pub fn add(&mut self, from: From, to: To, output: Option<Buffer>, count: usize, fan: Fan) {
        let all = |kind: usize| self.peers().fold(0, |ports, peer| ports | 1 << (kind + peer));
        let own = |kind: usize| 1 << (kind + self.rank);
        let (input, source, incoming) = match from {
            From::Input(input) => (input.addr, usize::from(NONE), 0),
            From::Taken(peer) => (0, TAKE + peer, 1 << (TAKE + peer)),
            From::Collected(peer) => (0, COLLECT + peer, 1 << (COLLECT + peer)),
            From::AllTaken(input) => (input.addr, TAKE, all(TAKE)),
            From::AllCollected(input) => (input.addr, COLLECT, all(COLLECT) | own(COLLECT)),
        };
        let any_peer = usize::from(self.rank == 0);
        let (target, outgoing) = match to {
            To::Nobody => (usize::from(NONE), if incoming == 0 { own(PUT) } else { 0 }),
            To::Peer(peer) => (PUT + peer, 1 << (PUT + peer)),
            To::All => (PUBLISH + any_peer, all(PUBLISH)),
            To::AllFirst => (PUBLISH + any_peer, all(PUBLISH) | own(PUBLISH)),
        };
        let bytes = count * self.op.dtype.size();
        let (chunk_bytes, is_packed) = self.geometry.cut(bytes, fan);
        let is_gated = !is_packed && bytes * fan.moved > self.geometry.ungated_bytes;
        let reduces = matches!(from, From::AllTaken(_) | From::AllCollected(_));
        let is_in_place = |output: &Buffer| output.addr == input && !reduces;
        // A batch's sends and receives all have its first one's signature.
        let call =
            if self.call.kind.is_point_to_point() { self.op.tag as u32 } else { self.call.stamp() };
        self.program.transfers.push(Transfer {
            input,
            output: output.filter(|it| !is_in_place(it)).map_or(0, |it| it.addr),
            bytes,
            ports: incoming | outgoing,
            stamp: stamp_with(call, bytes as u64),
            chunk_bytes: chunk_bytes as u32,
            source: source as u8,
            target: target as u8,
            reduce: self.op.reduce,
            flags: u8::from(reduces) * REDUCES
                + u8::from(is_packed) * IS_PACKED
                + u8::from(is_gated) * IS_GATED,
        });
    }

    pub fn finish(self) {
        let Program { transfers, parts, .. } = self.program;
        let start = parts.last().map_or(0, |part| part.end);
        parts.push(Part {
            end: transfers.len(),
            reduced: transfers[start..].iter().any(Transfer::reduces).then_some(self.op.dtype),
            is_point_to_point: self.op.kind.is_point_to_point(),
        });
    }
}

/// How many transfers like this one an operation has at its busiest rank.
#[derive(Clone, Copy)]
pub struct Fan {
    /// Those that it reads, or writes.
    pub moved: usize,
    /// Those that it stages. They share one slot's worth of cache.
    pub staged: usize,
}

impl Fan {
    pub const ONE: Self = Self { moved: 1, staged: 1 };
}

impl Geometry {
    /// The size of a transfer's chunks, and whether they travel as packets.
    fn cut(self, bytes: usize, fan: Fan) -> (usize, bool) {
        let for_each_lane = bytes.div_ceil(self.lanes);
        if bytes * fan.moved <= self.packed_bytes && for_each_lane <= PACKED_CHUNK_BYTES {
            let least = (self.packed_lane_bytes / fan.moved).max(for_each_lane);
            return (least.next_multiple_of(PACKED_PIECE_BYTES).min(PACKED_CHUNK_BYTES), true);
        }
        let sharers = if self.is_cached { fan.staged } else { 1 };
        let largest = (self.slot_bytes / sharers / PIECE_BYTES).max(1) * PIECE_BYTES;
        // One step is so much quicker than two rounds that it is worth more of the cache.
        let is_one_step = for_each_lane <= self.slot_bytes.min(2 * largest);
        // Equal chunks, so that no lane is left with a round more than the others.
        let rounds = if is_one_step { 1 } else { for_each_lane.div_ceil(largest) };
        (for_each_lane.div_ceil(rounds).max(1).next_multiple_of(512), false)
    }
}
