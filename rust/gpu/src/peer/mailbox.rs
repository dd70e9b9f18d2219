//! Stands in for NCCL between ranks that share a GPU, which it refuses.
//!
//! Each rank holds a mailbox of two slots for every rank. Processes take turns on a GPU, and a
//! kernel that spun on a peer would waste its whole turn, so it is the stream that waits here.

use super::region::{Addresses, Region};
use crate::device::Pooled;
use crate::exchange::Exchange;
use crate::kernels::{Kernel, KernelFactor, Module, Source};
use crate::launch::{Launcher, Seat};
use crate::platform::{Combine, Event, Step, Stream};
use rsccl_core::{DType, MOST_PEERS, Rank, ReduceOp, Result};
use std::ffi::CStr;
use std::ops::Range;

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
#[repr(C)]
struct Round {
    controls: Addresses,
    data: Addresses,
    bytes: [usize; MOST_PEERS],
    slot_bytes: usize,
    factor: KernelFactor,
    rank: u32,
    ranks: u32,
    reduce: ReduceOp,
}

/// For each peer, the chunks to send to it or to receive from it.
type Chunks = [Vec<Range<usize>>; MOST_PEERS];

#[derive(Default)]
struct Transfers {
    outgoing: Chunks,
    incoming: Chunks,
    combine: Option<Combine>,
}

pub struct Mailboxes {
    region: Region,
    seat: Seat,
    slot_bytes: usize,
    /// A pair's receives run here beside its sends, since the peer may not batch the two.
    side: Option<(Pooled<Stream>, Pooled<Event>)>,
}

impl Mailboxes {
    pub fn share(exchange: &Exchange, is_pair: bool) -> Result<Self> {
        let seat = exchange.seat;
        let total = if is_pair { PAIR_BYTES } else { GROUP_BYTES };
        let slot_bytes = total / (2 * seat.size) / 256 * 256;
        let side = is_pair.then(|| Ok((seat.device.stream(false)?, seat.device.event(false)?)));
        let side = side.transpose()?;
        // Loading waits for the device, which must not be waiting for a peer by then.
        for entry in [c"push", c"pull"] {
            seat.device.cuda.load(kernel(entry, None, 1))?;
        }
        let region = Region::share(exchange, CONTROL_BYTES + total)??;
        Ok(Self { region, seat, slot_bytes, side })
    }

    /// Ends every wait, now and later, and makes the kernels do nothing.
    pub fn abort(&self) -> Result<()> {
        let device = self.seat.device;
        // Streams share the hardware's queues, and one that waits holds its queue up.
        let streams = [true, true, false, false].map(|high_priority| device.stream(high_priority));
        for stream in streams {
            let stream = stream?;
            for word in 0..2 * MOST_PEERS {
                device.cuda.write_word(stream.get(), self.region.addr() + 4 * word, ABORTED)?;
            }
        }
        Ok(())
    }

    pub fn launch(&self, launcher: &Launcher, steps: &[Step]) -> Result<()> {
        let Seat { rank, size, .. } = self.seat;
        let (everyone, others) = (0..size, (0..size).filter(move |peer| *peer != rank));
        let mut pairwise = Transfers::default();
        for step in steps {
            let mut plan = Transfers::default();
            let (outgoing, incoming) = (&mut plan.outgoing, &mut plan.incoming);
            match *step {
                Step::Send { from, bytes, peer } => {
                    self.cut(&mut pairwise.outgoing, [peer], bytes, |_| from);
                }
                Step::Recv { to, bytes, peer } => {
                    self.cut(&mut pairwise.incoming, [peer], bytes, |_| to);
                }
                Step::Broadcast { from, to, bytes, root } if root == rank => {
                    launcher.copy(from, to, bytes)?;
                    self.cut(outgoing, others.clone(), bytes, |_| from);
                }
                Step::Broadcast { to, bytes, root, .. } => {
                    self.cut(incoming, [root], bytes, |_| to)
                }
                Step::AllGather { from, to, bytes } => {
                    launcher.copy(from, to + rank * bytes, bytes)?;
                    self.cut(outgoing, others.clone(), bytes, |_| from);
                    self.cut(incoming, others.clone(), bytes, |peer| to + peer * bytes);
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
                        self.cut(incoming, everyone.clone(), bytes, |_| to);
                    }
                    self.cut(outgoing, owners, bytes, |owner| from + owner * stride);
                    plan.combine = Some(combine);
                }
            }
            self.transfer(launcher, &plan)?;
        }
        self.transfer(launcher, &pairwise)
    }

    /// Adds, for each of `peers`, the `bytes` at `start(peer)` in chunks that fit a slot.
    fn cut(
        &self,
        chunks: &mut Chunks,
        peers: impl IntoIterator<Item = Rank>,
        bytes: usize,
        start: impl Fn(Rank) -> usize,
    ) {
        for peer in peers {
            let (start, end) = (start(peer), start(peer) + bytes);
            let starts = (start..end).step_by(self.slot_bytes);
            chunks[peer].extend(starts.map(|start| start..end.min(start + self.slot_bytes)));
        }
    }

    fn transfer(&self, launcher: &Launcher, transfers: &Transfers) -> Result<()> {
        let rounds = |chunks: &Chunks| chunks.iter().map(Vec::len).max().unwrap_or(0);
        let (pushes, pulls) = (rounds(&transfers.outgoing), rounds(&transfers.incoming));
        let side = self.side.as_ref().filter(|_| pushes > 0 && pulls > 0);
        let puller = Launcher { stream: side.map_or(launcher.stream, |s| s.0.get()), ..*launcher };
        let join = |first: Stream, then: Stream| {
            let Some((_, event)) = side else { return Ok(()) };
            self.seat.device.cuda.record(event.get(), first)?;
            self.seat.device.cuda.wait(then, event.get())
        };
        join(launcher.stream, puller.stream)?;
        for round in 0..pushes.max(pulls) {
            self.run_round(launcher, ROOM, &transfers.outgoing, round, transfers.combine)?;
            self.run_round(&puller, FILLED, &transfers.incoming, round, transfers.combine)?;
        }
        join(puller.stream, launcher.stream)
    }

    /// Waits on the peers' `counters`, then pushes or pulls chunk number `round` of each.
    fn run_round(
        &self,
        launcher: &Launcher,
        counters: usize,
        chunks: &Chunks,
        round: usize,
        combine: Option<Combine>,
    ) -> Result<()> {
        let Seat { device, rank, size, .. } = self.seat;
        let chunks = chunks.each_ref().map(|chunks| chunks.get(round).cloned().unwrap_or_default());
        let Some(longest) = chunks.iter().map(Range::len).max().filter(|bytes| *bytes > 0) else {
            return Ok(());
        };
        let (entry, least) = match (counters, combine) {
            (ROOM, _) => (c"push", -1),
            (_, None) => (c"pull", 1),
            (_, Some(_)) => (c"pull_and_reduce", 1),
        };
        let kernel = kernel(entry, combine, longest);
        device.cuda.load(kernel)?;
        for peer in (0..size).filter(|peer| *peer != rank && !chunks[*peer].is_empty()) {
            device.cuda.wait_for_word(
                launcher.stream,
                self.region.addr() + counters + 4 * peer,
                least,
            )?;
        }
        let job = Round {
            controls: self.region.addresses,
            data: chunks.each_ref().map(|chunk| chunk.start),
            bytes: chunks.each_ref().map(Range::len),
            slot_bytes: self.slot_bytes,
            factor: combine.map(|combine| combine.factor.into()).unwrap_or_default(),
            rank: rank as u32,
            ranks: size as u32,
            reduce: combine.map(|combine| combine.reduce).unwrap_or_default(),
        };
        launcher.run_kernel(kernel, &job)
    }
}

fn kernel(entry: &'static CStr, combine: Option<Combine>, bytes: usize) -> Kernel {
    let dtype = combine.map_or(DType::F32, |combine| combine.dtype);
    let module = Module { source: Source::Mailbox, dtype, ranks: 0 };
    Kernel { module, entry, blocks: bytes.div_ceil(16 * THREADS).min(512), threads: THREADS }
}
