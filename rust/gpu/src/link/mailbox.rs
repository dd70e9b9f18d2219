//! Stands in for NCCL between ranks that share a GPU, which it refuses.
//!
//! Each rank holds a mailbox of two slots for every rank. Processes take turns on a GPU, and a
//! kernel that spun on a peer would waste its whole turn, so it is the stream that waits here.

use super::interface::Link;
use crate::bootstrap::{Bootstrap, Member};
use crate::device::{Kernel, KernelFactor, Module, Pooled, Source, is_arithmetic};
use crate::memory::{Addresses, Region};
use crate::sys::{Combine, Event, Grid, Step, Stream};
use rsccl_core::{DType, MOST_PEERS, Rank, ReduceOp, Result, Signature};
use std::ffi::CStr;

pub static SOURCE: Source = Source {
    name: "mailbox",
    files: &[
        include_str!("../../kernels/arithmetic.cuh"),
        include_str!("../../kernels/mailbox.cu"),
    ],
    takes: is_arithmetic,
};

/// Every chunk costs a turn on the GPU, so large slots pay.
const GROUP_BYTES: usize = 64 << 20;
const PAIR_BYTES: usize = 16 << 20;
/// These three follow `Control` in `kernels/mailbox.cu`.
const CONTROL_BYTES: usize = 512;
const FILLED: usize = 0;
const ROOM: usize = 4 * MOST_PEERS;
const ABORTED: u32 = 1 << 30;
const THREADS: usize = 512;

/// As `Round` in `kernels/mailbox.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Round {
    pub controls: Addresses,
    pub data: Addresses,
    pub bytes: [usize; MOST_PEERS],
    pub stamps: [u64; MOST_PEERS],
    pub slot_bytes: usize,
    pub factor: KernelFactor,
    pub rank: u32,
    pub ranks: u32,
    pub reduce: ReduceOp,
}

/// For each peer, the chunks to send to it or to receive from it.
type Chunks = [Vec<Chunk>; MOST_PEERS];

#[derive(Clone, Copy, Default)]
struct Chunk {
    addr: usize,
    bytes: usize,
    /// Equal at both ends if they made the same transfer.
    stamp: u64,
}

#[derive(Default)]
struct Transfers {
    outgoing: Chunks,
    incoming: Chunks,
    combine: Option<Combine>,
}

pub struct Mailboxes {
    region: Region,
    member: Member,
    slot_bytes: usize,
    /// A pair's receives run here beside its sends, since the peer may not batch the two.
    side: Option<(Pooled<Stream>, Pooled<Event>)>,
}

impl Mailboxes {
    pub fn share(bootstrap: &Bootstrap) -> Result<Self> {
        let (member, is_pair) = (bootstrap.member, bootstrap.member.peer.is_some());
        let total = if is_pair { PAIR_BYTES } else { GROUP_BYTES };
        let slot_bytes = total / (2 * member.size) / 256 * 256;
        let side = is_pair.then(|| Ok((member.device.stream(false)?, member.device.event(false)?)));
        let side = side.transpose()?;
        // Loading waits for the device, which must not be waiting for a peer by then.
        for entry in [c"push", c"pull", c"pull_and_reduce"] {
            member.device.kernels.load(kernel(entry, None, 1))?;
        }
        let region = Region::share(bootstrap, CONTROL_BYTES + total)??;
        Ok(Self { region, member, slot_bytes, side })
    }

    /// Adds, for each of `peers`, the `bytes` at `start(peer)` in chunks that fit a slot.
    fn cut(
        &self,
        chunks: &mut Chunks,
        peers: impl IntoIterator<Item = Rank>,
        (bytes, tag): (usize, i32),
        start: impl Fn(Rank) -> usize,
    ) {
        // Only a pair's stream looks at what its kernel found.
        let stamp = self.side.as_ref().map_or(0, |_| (bytes as u64) << 32 ^ u64::from(tag as u32));
        for peer in peers {
            let chunk = |at| Chunk {
                addr: start(peer) + at,
                bytes: self.slot_bytes.min(bytes - at),
                stamp,
            };
            chunks[peer].extend((0..bytes).step_by(self.slot_bytes).map(chunk));
        }
    }

    fn transfer(&self, stream: Stream, transfers: &Transfers) -> Result<()> {
        let rounds = |chunks: &Chunks| chunks.iter().map(Vec::len).max().unwrap_or(0);
        let (pushes, pulls) = (rounds(&transfers.outgoing), rounds(&transfers.incoming));
        let side = self.side.as_ref().filter(|_| pushes > 0 && pulls > 0);
        let puller = side.map_or(stream, |side| side.0.get());
        let join = |first: Stream, then: Stream| {
            let Some((_, event)) = side else { return Ok(()) };
            self.member.device.cuda.record(event.get(), first)?;
            self.member.device.cuda.wait(then, event.get())
        };
        join(stream, puller)?;
        for round in 0..pushes.max(pulls) {
            self.run_round(stream, ROOM, &transfers.outgoing, round, transfers.combine)?;
            self.run_round(puller, FILLED, &transfers.incoming, round, transfers.combine)?;
        }
        join(puller, stream)
    }

    /// Waits on the peers' `counters`, then pushes or pulls chunk number `round` of each.
    fn run_round(
        &self,
        stream: Stream,
        counters: usize,
        chunks: &Chunks,
        round: usize,
        combine: Option<Combine>,
    ) -> Result<()> {
        let Member { device, rank, size, .. } = self.member;
        let chunks = chunks.each_ref().map(|chunks| chunks.get(round).copied().unwrap_or_default());
        let Some(longest) = chunks.iter().map(|chunk| chunk.bytes).max().filter(|bytes| *bytes > 0)
        else {
            return Ok(());
        };
        let (entry, least) = match (counters, combine) {
            (ROOM, _) => (c"push", -1),
            (_, None) => (c"pull", 1),
            (_, Some(_)) => (c"pull_and_reduce", 1),
        };
        let kernel = kernel(entry, combine, longest);
        device.kernels.load(kernel)?;
        let wait_for_counters = |least| {
            let mut peers = (0..size).filter(|peer| *peer != rank && chunks[*peer].bytes > 0);
            let counter = |peer| self.region.addr() + counters + 4 * peer;
            peers.try_for_each(|peer| device.cuda.wait_for_word(stream, counter(peer), least))
        };
        wait_for_counters(least)?;
        let job = Round {
            controls: self.region.addresses,
            data: chunks.map(|chunk| chunk.addr),
            bytes: chunks.map(|chunk| chunk.bytes),
            stamps: chunks.map(|chunk| chunk.stamp),
            slot_bytes: self.slot_bytes,
            factor: combine.map(|combine| combine.factor.into()).unwrap_or_default(),
            rank: rank as u32,
            ranks: size as u32,
            reduce: combine.map(|combine| combine.reduce).unwrap_or_default(),
        };
        device.kernels.run(stream, kernel, &job)?;
        // A pull that found another transfer's chunk holds the stream until the group fails.
        if counters == FILLED && self.side.is_some() { wait_for_counters(0) } else { Ok(()) }
    }
}

impl Link for Mailboxes {
    /// It also makes the kernels do nothing.
    fn cancel(&self) -> Result<()> {
        let device = self.member.device;
        // Streams share the hardware's queues, and one that waits holds its queue up.
        let mut taken = Vec::new();
        for high_priority in [true, true, false, false] {
            let stream = device.stream(high_priority)?;
            for word in 0..2 * MOST_PEERS {
                device.cuda.write_word(stream.get(), self.region.addr() + 4 * word, ABORTED)?;
            }
            // Else the pool would hand out the same one again.
            taken.push(stream);
        }
        Ok(())
    }

    fn launch(&self, stream: Stream, steps: &[Step], _: &Signature) -> Result<()> {
        let Member { device, rank, size, .. } = self.member;
        let (everyone, others) = (0..size, (0..size).filter(move |peer| *peer != rank));
        let mut pairwise = Transfers::default();
        for step in &steps.iter().flat_map(|step| step.unfold()).collect::<Vec<_>>() {
            let mut plan = Transfers::default();
            let (outgoing, incoming) = (&mut plan.outgoing, &mut plan.incoming);
            match *step {
                Step::Send { from, bytes, peer, tag } => {
                    self.cut(&mut pairwise.outgoing, [peer], (bytes, tag), |_| from);
                }
                Step::Recv { to, bytes, peer, tag } => {
                    self.cut(&mut pairwise.incoming, [peer], (bytes, tag), |_| to);
                }
                Step::AllToAll { .. } => unreachable!("it is unfolded"),
                Step::Broadcast { from, to, bytes, root } if root == rank => {
                    device.cuda.copy(stream, from, to, bytes)?;
                    self.cut(outgoing, others.clone(), (bytes, 0), |_| from);
                }
                Step::Broadcast { to, bytes, root, .. } => {
                    self.cut(incoming, [root], (bytes, 0), |_| to)
                }
                Step::AllGather { from, to, bytes } => {
                    device.cuda.copy(stream, from, to + rank * bytes, bytes)?;
                    self.cut(outgoing, others.clone(), (bytes, 0), |_| from);
                    self.cut(incoming, others.clone(), (bytes, 0), |peer| to + peer * bytes);
                }
                Step::AllReduce { from, to, count, combine }
                | Step::Reduce { from, to, count, combine, .. }
                | Step::ReduceScatter { from, to, count, combine } => {
                    let bytes = count * combine.dtype.size();
                    let (owners, stride) = match *step {
                        Step::Reduce { root, .. } => (root..root + 1, 0),
                        Step::ReduceScatter { .. } => (everyone.clone(), bytes),
                        _ => (everyone.clone(), 0),
                    };
                    if owners.contains(&rank) {
                        self.cut(incoming, everyone.clone(), (bytes, 0), |_| to);
                    }
                    self.cut(outgoing, owners, (bytes, 0), |owner| from + owner * stride);
                    plan.combine = Some(combine);
                    // Behind the push's wait, loading could keep out the call that cancels it.
                    device.kernels.load(kernel(c"pull_and_reduce", plan.combine, 1))?;
                }
            }
            self.transfer(stream, &plan)?;
        }
        self.transfer(stream, &pairwise)
    }
}

fn kernel(entry: &'static CStr, combine: Option<Combine>, bytes: usize) -> Kernel {
    let dtype = combine.map_or(DType::F32, |combine| combine.dtype);
    let module = Module { source: &SOURCE, dtype, ranks: 0 };
    Kernel {
        module,
        entry,
        grid: Grid { blocks: bytes.div_ceil(16 * THREADS).min(512), threads: THREADS },
    }
}
