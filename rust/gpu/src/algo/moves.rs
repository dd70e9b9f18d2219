//! Turns the operations that reduce nothing into a link's steps.

use super::launcher::{Launcher, Steps};
use crate::bootstrap::Member;
use crate::sys::Step;
use rsccl_core::{Buffer, DType, Kind, Op, Parts, Rank, Result};

pub fn is_even(parts: &Parts) -> bool {
    parts.buffers().windows(2).all(|pair| pair[0].count == pair[1].count)
}

impl Launcher<'_> {
    /// An all-gather of even parts goes to `scratch`, where there is any.
    pub fn plan_move(&self, op: &Op, scratch: Option<usize>, steps: &mut Steps) -> Result<()> {
        let Member { rank, size, .. } = self.member;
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
        for peer in 0..self.member.size {
            let (outgoing, incoming) = parts(peer);
            if peer == self.member.rank {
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
