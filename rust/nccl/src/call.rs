//! Turns the arguments of NCCL's calls into the engine's operations.

use crate::failure::{Failure, Result};
use crate::reductions::{self, Reduction, Reductions};
use rsccl_engine::{Buffer, Kind, Operation, Parts, Rank, Stream};
use rsccl_nccl_sys::{Addr, DataType, RedOp};
use smallvec::SmallVec;
use std::ffi::c_int;

/// `cudaStreamLegacy`, which is another name for the default stream.
const LEGACY_STREAM: usize = 1;

/// A collective, a send or a receive, as the program gave it.
#[derive(Clone, Copy)]
pub struct Call {
    kind: Kind,
    from: Addr,
    to: Addr,
    /// Of one rank's part.
    count: usize,
    dtype: DataType,
    op: RedOp,
    peer: Option<c_int>,
    stream: usize,
}

/// The calls that one communicator launches together.
#[derive(Default)]
pub struct Batch {
    pub ops: SmallVec<[Operation; 1]>,
    /// Each once.
    pub streams: SmallVec<[Stream; 1]>,
    /// By their places in `ops`, the sums that take a step of their own before or after.
    pub scaled: Vec<(usize, Reduction)>,
}

impl Call {
    pub fn new(
        kind: Kind,
        (from, to): (Addr, Addr),
        count: usize,
        dtype: DataType,
        stream: usize,
    ) -> Self {
        Self { kind, from, to, count, dtype, op: RedOp::SUM, peer: None, stream }
    }

    pub fn op(self, op: RedOp) -> Self {
        Self { op, ..self }
    }

    /// The root, or the other end.
    pub fn peer(self, peer: c_int) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// Checks the call as made by `rank` of `size`. As in NCCL, one with no elements is dropped.
    #[inline]
    pub fn add_to(
        self,
        batch: &mut Batch,
        (rank, size): (Rank, usize),
        known: &Reductions,
    ) -> Result {
        let (kind, dtype) = (self.kind, reductions::dtype(self.dtype)?);
        let peer = self.peer.map(|peer| peer as Rank);
        let reduction = known.find(self.op, dtype)?;
        let is_root = peer == Some(rank);
        let side = |addr, parts: usize, name| {
            let count = self.count.checked_mul(parts).filter(|count| {
                count.checked_mul(dtype.size()).is_some_and(|bytes| bytes <= isize::MAX as usize)
            });
            match count {
                None => Err(Failure::argument(format_args!("{kind}: the count is too large"))),
                Some(1..) if addr == 0 => {
                    Err(Failure::argument(format_args!("{kind}: the {name} buffer is null")))
                }
                Some(count) => Ok(Parts::Whole(Buffer { addr, count })),
            }
        };
        let (from, to) = (|n| side(self.from, n, "send"), |n| side(self.to, n, "receive"));
        // Away from the root one side is ignored, and may be null.
        let (input, output) = match kind {
            Kind::Send => (from(1)?, Parts::default()),
            Kind::Recv => (Parts::default(), to(1)?),
            Kind::Broadcast if !is_root => (to(1)?, to(1)?),
            Kind::Reduce if !is_root => (from(1)?, from(1)?),
            Kind::Gather if !is_root => (from(1)?, Parts::default()),
            Kind::Scatter if !is_root => (Parts::default(), to(1)?),
            Kind::AllGather | Kind::Gather => (from(1)?, to(size)?),
            Kind::ReduceScatter | Kind::Scatter => (from(size)?, to(1)?),
            Kind::AllToAll => (from(size)?, to(size)?),
            _ => (from(1)?, to(1)?),
        };
        let mut op = Operation { input, output, peer, ..Operation::new(kind, dtype) };
        op.validate(rank, size)?;
        if self.count == 0 {
            return Ok(());
        }
        match reduction {
            Reduction::Engine(reduce, factor) => (op.reduce, op.factor) = (reduce, factor),
            Reduction::IntegerAverage if kind == Kind::Reduce && !is_root => {}
            scaled => batch.scaled.push((batch.ops.len(), scaled)),
        }
        batch.ops.push(op);
        let stream =
            if self.stream == LEGACY_STREAM { Stream::DEFAULT } else { Stream(self.stream) };
        if !batch.streams.contains(&stream) {
            batch.streams.push(stream);
        }
        Ok(())
    }
}
