//! The link's own collectives, which are NCCL's unless the ranks share a GPU.
//!
//! Which steps are taken depends only on what all ranks share. Where this rank's parts lie in memory
//! decides only whether they pass through scratch space.

use super::algorithm::Algorithm;
use super::launcher::{Launcher, Steps};
use super::moves::{end_to_end, is_even};
use crate::bootstrap::Member;
use crate::sys::{Combine, Step, nccl_reduction};
use rsccl_core::schedule::any_overlap;
use rsccl_core::{Buffer, DType, Kind, Op, Parts, ReduceOp, Result};

/// The first compute capability on which NCCL reduces 8-bit floats.
const FP8_CAPABILITY: i32 = 90;

pub struct Native;

impl Native {
    /// Whether NCCL has the reduction, and gets it right.
    #[inline]
    pub fn reduces(op: &Op, member: &Member) -> bool {
        let Combine { dtype, reduce, .. } = combine(op, member.size);
        let has_fp8 = member.device.cuda.capability() >= FP8_CAPABILITY;
        !(member.size == 1 && reduce == ReduceOp::PreMulSum)
            && nccl_reduction(dtype, reduce, has_fp8).is_some()
    }
}

impl Algorithm for Native {
    fn is_made_of_transfers(&self, op: &Op) -> bool {
        matches!(op.kind, Kind::AllToAll | Kind::Gather | Kind::Scatter)
    }

    fn scratch_bytes(&self, op: &Op, _: &Member) -> usize {
        match op.kind {
            // NCCL may pass a part on from where it has put it.
            Kind::AllGather
                if !is_even(&op.output) && any_overlap(op.output.buffers(), op.dtype) =>
            {
                op.output.count() * op.dtype.size()
            }
            Kind::AllGather => packed_bytes(&op.output, op.dtype),
            Kind::ReduceScatter => packed_bytes(&op.input, op.dtype),
            _ => 0,
        }
    }

    fn plan(
        &self,
        launcher: &Launcher,
        op: &Op,
        scratch: Option<usize>,
        steps: &mut Steps,
    ) -> Result<()> {
        match op.kind.reduces() {
            true => plan_reduction(launcher, op, combine(op, launcher.member.size), scratch, steps),
            false => launcher.plan_move(op, scratch, steps),
        }
    }

    /// Hands out the parts that an all-gather has left in scratch space.
    fn launch(&self, launcher: &Launcher, op: &Op, scratch: Option<usize>) -> Result<()> {
        let Some(scratch) = scratch.filter(|_| op.kind == Kind::AllGather) else { return Ok(()) };
        let mut parts = op.output.buffers().iter().zip(end_to_end(&op.output, op.dtype, scratch));
        parts.try_for_each(|(part, from)| launcher.copy(from, part.addr, part.bytes(op.dtype)))
    }
}

#[inline]
fn combine(op: &Op, size: usize) -> Combine {
    // NCCL's kernel for scaling on one rank drops the last elements of some lengths.
    let reduce = if size == 1 && op.reduce == ReduceOp::Avg { ReduceOp::Sum } else { op.reduce };
    Combine { dtype: op.dtype, reduce, factor: op.factor }
}

/// The room that even parts take end to end, if they do not lie that way already.
fn packed_bytes(parts: &Parts, dtype: DType) -> usize {
    let adjacent = |pair: &[Buffer]| pair[0].addr + pair[0].bytes(dtype) == pair[1].addr;
    let scattered = is_even(parts) && !parts.buffers().windows(2).all(adjacent);
    if scattered { parts.count() * dtype.size() } else { 0 }
}

#[inline]
fn plan_reduction(
    launcher: &Launcher,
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
                    launcher.copy(part.addr, scratch + rank * bytes, bytes)?;
                }
            }
            let from = scratch.unwrap_or(from);
            steps.push(Step::ReduceScatter { from, to, count: output.count, combine });
        }
        _ => steps.extend(op.input.buffers().iter().enumerate().map(|(root, part)| Step::Reduce {
            from: part.addr,
            to,
            count: part.count,
            combine,
            root,
        })),
    }
    Ok(())
}
