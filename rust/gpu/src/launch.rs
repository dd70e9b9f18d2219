//! Turns operations into NCCL calls.
//!
//! Which calls are made depends only on what all ranks share. Where this rank's parts lie in memory
//! decides only whether they pass through scratch space.

use crate::channel::{Channel, Link};
use crate::device::Device;
use crate::emulate;
use crate::kernels::Kernel;
use crate::platform::{Combine, Step, Stream, nccl_reduction};
use crate::quantize;
use rsccl_core::{Buffer, DType, Kind, Op, Parts, Rank, ReduceOp, Result};
use smallvec::SmallVec;

/// Each operation's scratch space starts on a boundary that suits NCCL's widest loads.
const SCRATCH_ALIGNMENT: usize = 256;

pub type Steps = SmallVec<[Step; 2]>;

/// This rank's place in a communicator.
#[derive(Clone, Copy)]
pub struct Seat {
    pub device: &'static Device,
    pub rank: Rank,
    pub size: usize,
    /// Reductions must add in rank order, which NCCL does not.
    pub in_rank_order: bool,
}

/// Where calls are enqueued.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub seat: Seat,
    pub channel: &'a Channel,
    pub link: &'a Link,
    pub stream: Stream,
    /// What a captured kernel shows the watchdog while it waits, or zero.
    pub replay_number: u32,
}

enum Route {
    Moves,
    Reduces(Combine),
    Emulated,
    OwnKernel,
    Quantized,
}

impl Seat {
    /// The scratch space that [`Launcher::launch`] needs for `ops`.
    #[inline]
    pub fn scratch_bytes(&self, ops: &[Op]) -> usize {
        ops.iter().map(|op| self.scratch_for(op, &self.route(op))).sum()
    }

    #[inline]
    fn scratch_for(&self, op: &Op, route: &Route) -> usize {
        let bytes = match (route, op.kind) {
            (Route::Emulated, _) => emulate::scratch_bytes(op, self),
            (Route::Quantized, _) => quantize::scratch_bytes(op, self),
            (_, Kind::AllGather) => packed_bytes(&op.output, op.dtype),
            (_, Kind::ReduceScatter) => packed_bytes(&op.input, op.dtype),
            _ => 0,
        };
        bytes.next_multiple_of(SCRATCH_ALIGNMENT)
    }

    #[inline]
    fn route(&self, op: &Op) -> Route {
        let Op { dtype, mut reduce, factor, .. } = *op;
        // NCCL's kernel for scaling on one rank drops the last elements of some lengths.
        let is_alone = self.size == 1;
        if is_alone && reduce == ReduceOp::Avg {
            reduce = ReduceOp::Sum;
        }
        if !op.kind.reduces() {
            Route::Moves
        } else if op.algorithm.uses_peer_memory() {
            Route::OwnKernel
        } else if op.algorithm.is_quantized() {
            Route::Quantized
        } else if self.in_rank_order
            || (is_alone && reduce == ReduceOp::PreMulSum)
            || nccl_reduction(dtype, reduce, self.device.cuda.reduces_fp8()).is_none()
        {
            Route::Emulated
        } else {
            Route::Reduces(Combine { dtype, reduce, factor })
        }
    }
}

fn is_even(parts: &Parts) -> bool {
    parts.buffers().windows(2).all(|pair| pair[0].count == pair[1].count)
}

/// The room that even parts take end to end, if they do not lie that way already.
fn packed_bytes(parts: &Parts, dtype: DType) -> usize {
    let adjacent = |pair: &[Buffer]| pair[0].addr + pair[0].bytes(dtype) == pair[1].addr;
    let scattered = is_even(parts) && !parts.buffers().windows(2).all(adjacent);
    if scattered { parts.count() * dtype.size() } else { 0 }
}

impl Launcher<'_> {
    /// Enqueues `ops` as one NCCL group, followed by those that NCCL cannot reduce.
    #[inline]
    pub fn launch(&self, ops: &[Op], scratch: usize) -> Result<()> {
        let mut steps = Steps::new();
        let mut later = Vec::new();
        let mut next_scratch = scratch;
        for op in ops {
            let route = self.seat.route(op);
            let bytes = self.seat.scratch_for(op, &route);
            let scratch = (bytes > 0).then_some(next_scratch);
            next_scratch += bytes;
            match route {
                Route::Reduces(combine) => self.plan_reduction(op, combine, scratch, &mut steps)?,
                Route::Moves => {
                    self.plan_move(op, scratch, &mut steps)?;
                    later.extend(scratch.map(|scratch| (op, scratch)));
                }
                Route::OwnKernel | Route::Emulated | Route::Quantized => {
                    later.push((op, scratch.unwrap_or_default()))
                }
            }
        }
        self.run(&steps)?;
        for (op, scratch) in later {
            if op.algorithm.is_quantized() {
                quantize::reduce(self, op, scratch)?;
                continue;
            }
            if op.algorithm.uses_peer_memory() {
                self.channel.arena()?.all_reduce(self, &self.channel.group.regions, op)?;
                continue;
            }
            if op.kind.reduces() {
                emulate::reduce(self, op, scratch)?;
                continue;
            }
            for (rank, part) in op.output.buffers().iter().enumerate() {
                let bytes = part.bytes(op.dtype);
                self.copy(scratch + rank * bytes, part.addr, bytes)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn run(&self, steps: &[Step]) -> Result<()> {
        match self.link {
            Link::Nccl(comm) => self.seat.device.nccl.launch(*comm, self.stream, steps),
            Link::Mailboxes(mailboxes) => mailboxes.launch(self, steps),
        }
    }

    pub fn run_kernel<T>(&self, kernel: Kernel, argument: &T) -> Result<()> {
        self.seat.device.cuda.run(self.stream, kernel, std::ptr::from_ref(argument).cast())
    }

    pub fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.seat.device.cuda.copy(self.stream, from, to, bytes)
    }

    #[inline]
    fn plan_reduction(
        &self,
        op: &Op,
        combine: Combine,
        scratch: Option<usize>,
        steps: &mut Steps,
    ) -> Result<()> {
        let (Buffer { addr: from, count }, output) = (op.input.whole(), op.output.whole());
        let to = output.addr;
        match op.kind {
            Kind::AllReduce => steps.push(Step::AllReduce { from, to, count, combine }),
            Kind::Reduce => {
                steps.push(Step::Reduce { from, to, count, combine, root: op.peer.unwrap_or(0) });
            }
            _ if is_even(&op.input) => {
                if let Some(scratch) = scratch {
                    let bytes = output.bytes(op.dtype);
                    for (rank, part) in op.input.buffers().iter().enumerate() {
                        self.copy(part.addr, scratch + rank * bytes, bytes)?;
                    }
                }
                let from = scratch.unwrap_or(from);
                steps.push(Step::ReduceScatter { from, to, count: output.count, combine });
            }
            _ => steps.extend(op.input.buffers().iter().enumerate().map(|(root, part)| {
                Step::Reduce { from: part.addr, to, count: part.count, combine, root }
            })),
        }
        Ok(())
    }

    pub fn plan_move(&self, op: &Op, scratch: Option<usize>, steps: &mut Steps) -> Result<()> {
        let Seat { rank, size, .. } = self.seat;
        let (input, output) = (op.input.whole(), op.output.whole());
        let root = op.peer.unwrap_or(0);
        let input_for = |peer| op.input.part(peer, size, op.dtype);
        let output_for = |peer| op.output.part(peer, size, op.dtype);
        let nothing = Buffer::default();
        // A pair's communicator holds the two ranks, or just this one.
        let other = size - 1 - rank;
        match op.kind {
            Kind::Broadcast => {
                let from = if rank == root { input.addr } else { output.addr };
                let bytes = output.bytes(op.dtype);
                steps.push(Step::Broadcast { from, to: output.addr, bytes, root });
            }
            Kind::AllGather if is_even(&op.output) => {
                let to = scratch.unwrap_or(output.addr);
                steps.push(Step::AllGather { from: input.addr, to, bytes: input.bytes(op.dtype) });
            }
            Kind::AllGather => steps.extend((0..size).map(|root| {
                let (to, bytes) = (output_for(root).addr, output_for(root).bytes(op.dtype));
                Step::Broadcast {
                    from: if root == rank { input.addr } else { to },
                    to,
                    bytes,
                    root,
                }
            })),
            Kind::Gather if rank != root => transfer(steps, op.dtype, root, input, nothing),
            Kind::Scatter if rank != root => transfer(steps, op.dtype, root, nothing, output),
            Kind::Gather => self.plan_exchange(op.dtype, steps, |peer| {
                (if peer == rank { input } else { nothing }, output_for(peer))
            })?,
            Kind::Scatter => self.plan_exchange(op.dtype, steps, |peer| {
                (input_for(peer), if peer == rank { output } else { nothing })
            })?,
            Kind::AllToAll => {
                self.plan_exchange(op.dtype, steps, |peer| (input_for(peer), output_for(peer)))?;
            }
            Kind::Send => transfer(steps, op.dtype, other, input, nothing),
            Kind::Recv => transfer(steps, op.dtype, other, nothing, output),
            Kind::Barrier | Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter => {}
        }
        Ok(())
    }

    /// Plans what `parts` says that each peer gets and gives. This rank's own part is a plain copy.
    pub fn plan_exchange(
        &self,
        dtype: DType,
        steps: &mut Steps,
        parts: impl Fn(Rank) -> (Buffer, Buffer),
    ) -> Result<()> {
        for peer in 0..self.seat.size {
            let (outgoing, incoming) = parts(peer);
            if peer == self.seat.rank {
                self.copy(outgoing.addr, incoming.addr, outgoing.bytes(dtype))?;
            } else {
                transfer(steps, dtype, peer, outgoing, incoming);
            }
        }
        Ok(())
    }
}

fn transfer(steps: &mut Steps, dtype: DType, peer: Rank, outgoing: Buffer, incoming: Buffer) {
    if outgoing.count > 0 {
        steps.push(Step::Send { from: outgoing.addr, bytes: outgoing.bytes(dtype), peer });
    }
    if incoming.count > 0 {
        steps.push(Step::Recv { to: incoming.addr, bytes: incoming.bytes(dtype), peer });
    }
}
