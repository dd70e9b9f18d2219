//! Memory that all ranks map as a link, on their GPUs or pinned on the host. rsccl's own kernels meet
//! through it.

use super::interface::Link;
use super::program::{self, Geometry, Program, Writer};
use super::queues::Queues;
use super::watch::{Beacon, THREADS, Watch, Words};
use crate::bootstrap::{Bootstrap, LocalTopology, Member, MemoryKind};
use crate::device::Pooled;
use crate::memory::{Addresses, Region};
use crate::sys::{Combine, Event, Step, Stream};
use rsccl_core::{
    Buffer, DType, Error, ErrorKind, Kind, Op, Parts, Rank, Result, Signature, Symptom,
};
use std::sync::Arc;

/// The bytes that a block moves when each thread moves one 16-byte vector.
pub const ROW_BYTES: usize = 16 * THREADS;
/// The rows in one half of a lane's staging space.
pub const STAGING_ROWS: usize = 8;
const MOST_LANES: usize = 128;

/// The size of `Lane` in `kernels/lanes.cuh`.
pub const fn lane_bytes(ranks: usize) -> usize {
    let shares = if ranks == 2 { 0 } else { ranks * (THREADS / 32).div_ceil(ranks) * 4 * 32 };
    256 + 2 * (STAGING_ROWS + ranks + 4) * ROW_BYTES + 2 * 16 * shares
}

pub struct PeerLink {
    member: Member,
    pub queues: Queues,
    /// For the all-reduces that have kernels of their own. Only a group's link on GPUs has it.
    arena: Option<Region>,
    /// Each block of those kernels has one, so this is also their largest grid.
    pub lanes: usize,
    /// Whether a large kernel must let one block wait for the peers first.
    pub is_crowded: bool,
    /// The ranks share a GPU, so no link lies between their memories.
    pub shares_gpu: bool,
    /// Where copies run beside those of the call's stream.
    pub side: (Pooled<Stream>, Pooled<Event>),
    /// What the group calls each rank.
    names: Vec<Rank>,
    words: Words,
    _counted: Arc<()>,
}

impl PeerLink {
    /// The errors are those of [`Region::share`].
    pub fn share(
        bootstrap: &Bootstrap,
        local: &LocalTopology,
        memory: MemoryKind,
    ) -> Result<Result<Self>> {
        let member @ Member { device, size, .. } = bootstrap.member;
        // On a shared GPU, the waiting kernels of several links could fill it between them and keep
        // out the ones that they wait for. So later links have fewer lanes.
        let counted = device.peer_links.clone();
        let others = bootstrap.gather("others", &(Arc::strong_count(&counted) as u32 - 2))?;
        let others = others.into_iter().max().filter(|_| local.shares_multiprocessors).unwrap_or(0);
        let lanes = (local.waiting_blocks >> others.min(2)).clamp(1, MOST_LANES);
        let is_crowded = others > 0 || local.has_outsiders;
        // A pair's receive may be posted long before its send.
        let is_gated = is_crowded || member.peer.is_some();
        let geometry = geometry(memory, local, size, lanes, is_gated);
        let queues = match Queues::share(&bootstrap.under("queues"), memory, geometry)? {
            Ok(queues) => queues,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let has_arena = memory == MemoryKind::Gpu && member.peer.is_none();
        let arena = has_arena.then(|| Region::share(bootstrap, lanes * lane_bytes(size)));
        let (side, words) = ((device.stream(false)?, device.event(false)?), Words::new(device)?);
        let names = (0..size).map(|rank| bootstrap.group_rank(rank)).collect();
        Ok(arena.transpose()?.transpose().map(|arena| Self {
            member,
            queues,
            arena,
            lanes,
            is_crowded,
            shares_gpu: local.shares_multiprocessors,
            side,
            names,
            words,
            _counted: counted,
        }))
    }

    /// Where each rank's lanes are.
    pub fn arenas(&self) -> Addresses {
        self.arena.as_ref().expect("the selector knows where the link is").addresses
    }

    pub fn watch(&self, beacon: Beacon) -> Watch {
        self.words.watch(beacon)
    }

    pub fn writer<'a>(
        &self,
        program: &'a mut Program,
        op: &'a Op,
        call: &'a Signature,
    ) -> Writer<'a> {
        let Member { rank, size, peer: pair, .. } = self.member;
        let peer = pair.map_or(op.peer, |_| Some(1 - rank));
        Writer { program, geometry: self.queues.geometry, rank, size, op, peer, call }
    }
}

fn geometry(
    memory: MemoryKind,
    local: &LocalTopology,
    size: usize,
    lanes: usize,
    is_gated: bool,
) -> Geometry {
    let (most_lanes, slot_bytes, packed_bytes) = match memory {
        // A few blocks fill the bus, and there a packet's flag costs as much as its data.
        MemoryKind::Pinned => (16, 32 << 10, 16 << 10),
        // All ranks' slots together should fit the one cache.
        MemoryKind::Gpu if local.shares_multiprocessors && size == 2 => (64, 32 << 10, 128 << 10),
        MemoryKind::Gpu if local.shares_multiprocessors => (128 / size, 64 << 10, 128 << 10),
        // The rest of the GPU is left to the program.
        MemoryKind::Gpu => (32, 64 << 10, 64 << 10),
    };
    let lanes = lanes.min(most_lanes);
    Geometry {
        lanes,
        slot_bytes,
        // No gate comes before packets, so where gates matter they must not take many blocks.
        packed_bytes: if is_gated { 16 << 10 } else { packed_bytes.min(lanes * (8 << 10)) },
        // With 1 KiB, a block has a thread for each packet of an all-to-all. On the bus, each
        // further lane would add its polls.
        packed_lane_bytes: if is_gated || memory == MemoryKind::Pinned { 4 << 10 } else { 1 << 10 },
        // Blocks that wait for a late peer keep the program's own kernels off their multiprocessors.
        ungated_bytes: if is_gated { 0 } else { 8 << 20 },
        is_cached: memory == MemoryKind::Gpu,
    }
}

impl Link for PeerLink {
    fn launch(&self, stream: Stream, steps: &[Step], call: &Signature) -> Result<()> {
        let mut program = Program::default();
        for op in steps.iter().map(|step| operation(*step, self.member.size)) {
            if op.kind.reduces() && !program::reduces(&op) {
                let (reduce, dtype) = (op.reduce, op.dtype);
                return Err(Error::unsupported(format_args!(
                    "the peer link has no {reduce} of {dtype}"
                )));
            }
            self.writer(&mut program, &op, call).direct();
        }
        self.queues.run(stream, self.watch(Beacon::default()), &mut program)
    }

    fn async_error(&self) -> Option<Symptom> {
        let peer = self.names[self.words.mismatched()?];
        let message = format!(
            "ranks disagree about a GPU call: what the group's rank {peer} has sent is for another \
             operation, size or tag, so it was not taken"
        );
        Some(Symptom::Known(Error::new(ErrorKind::Mismatch, message)))
    }

    fn cancel(&self) -> Result<()> {
        self.words.abort();
        Ok(())
    }
}

/// The operation that does what `step` does.
fn operation(step: Step, size: usize) -> Op {
    let op = |kind, (from, inputs), (to, outputs)| Op {
        input: Parts::Whole(Buffer { addr: from, count: inputs }),
        output: Parts::Whole(Buffer { addr: to, count: outputs }),
        ..Op::new(kind, DType::U8)
    };
    let reducing = |Combine { dtype, reduce, factor }, op| Op { dtype, reduce, factor, ..op };
    match step {
        Step::AllReduce { from, to, count, combine } => {
            reducing(combine, op(Kind::AllReduce, (from, count), (to, count)))
        }
        Step::Reduce { from, to, count, combine, root } => Op {
            peer: Some(root),
            ..reducing(combine, op(Kind::Reduce, (from, count), (to, count)))
        },
        Step::ReduceScatter { from, to, count, combine } => {
            reducing(combine, op(Kind::ReduceScatter, (from, size * count), (to, count)))
        }
        Step::Broadcast { from, to, bytes, root } => {
            Op { peer: Some(root), ..op(Kind::Broadcast, (from, bytes), (to, bytes)) }
        }
        Step::AllGather { from, to, bytes } => {
            op(Kind::AllGather, (from, bytes), (to, size * bytes))
        }
        Step::AllToAll { from, to, bytes, .. } => {
            op(Kind::AllToAll, (from, size * bytes), (to, size * bytes))
        }
        Step::Send { from, bytes, peer, tag } => {
            Op { peer: Some(peer), tag, ..op(Kind::Send, (from, bytes), (0, 0)) }
        }
        Step::Recv { to, bytes, peer, tag } => {
            Op { peer: Some(peer), tag, ..op(Kind::Recv, (0, 0), (to, bytes)) }
        }
    }
}
