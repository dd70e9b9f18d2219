//! Asks NCCL how long operations would take.

use super::routing::Transport;
use crate::sys::{Combine, Step, Stream, nccl_reduction};
use rsccl_core::{DType, Kind, Op, ReduceOp, Result};
use std::time::Duration;

impl Transport {
    /// None unless the collectives on `device` are connected through NCCL.
    pub fn estimate(&self, ops: &[Op], device: i32, stream: Stream) -> Result<Option<Duration>> {
        let channel = self.channels.find(device, None).filter(|it| it.has_nccl());
        let Some(channel) = channel.filter(|it| !it.is_connecting()) else { return Ok(None) };
        let (nccl, size) = (channel.member.device.nccl, channel.member.size);
        let simulate = |op| channel.with_comm(|comm| nccl.simulate(comm, stream, like(op, size)));
        ops.iter().map(simulate).sum()
    }
}

/// A collective that NCCL has a model of, and that moves as much as `op`.
fn like(op: &Op, size: usize) -> Step {
    let (from, to) = (op.input.whole().addr, op.output.whole().addr);
    let (from, to) = (if from == 0 { to } else { from }, if to == 0 { from } else { to });
    let bytes = op.input.count().max(op.output.count()) * op.dtype.size();
    let is_known = nccl_reduction(op.dtype, ReduceOp::Sum, false).is_some();
    let dtype = if is_known { op.dtype } else { DType::U8 };
    let (combine, count) =
        (Combine { dtype, reduce: ReduceOp::Sum, factor: op.factor }, bytes / dtype.size());
    match op.kind {
        Kind::AllReduce => Step::AllReduce { from, to, count, combine },
        Kind::Reduce => Step::Reduce { from, to, count, combine, root: 0 },
        Kind::ReduceScatter => Step::ReduceScatter { from, to, count: count / size, combine },
        Kind::Broadcast | Kind::Send | Kind::Recv => Step::Broadcast { from, to, bytes, root: 0 },
        Kind::Gather => Step::AllGather { from, to, bytes: op.input.count() * op.dtype.size() },
        Kind::Scatter => Step::AllGather { from, to, bytes: op.output.count() * op.dtype.size() },
        _ => Step::AllGather { from, to, bytes: bytes / size },
    }
}
