//! Turns the operations that reduce nothing into a link's steps.

use super::launcher::{Launcher, Steps};
use crate::bootstrap::Member;
use crate::sys::Step;
use rsccl_core::{Buffer, DType, Kind, Op, Parts, Rank, Result};

pub fn is_even(parts: &Parts) -> bool {
    parts.buffers().windows(2).all(|pair| pair[0].count == pair[1].count)
}

/// The address of each part, when they lie one after another from `start`.
pub fn end_to_end(parts: &Parts, dtype: DType, start: usize) -> impl Iterator<Item = usize> {
    let place = move |next: &mut usize, part: &Buffer| {
        Some(std::mem::replace(next, *next + part.bytes(dtype)))
    };
    parts.buffers().iter().scan(start, place)
}

fn is_whole(parts: &Parts) -> bool {
    matches!(parts, Parts::Whole(_))
}

impl Launcher<'_> {
    /// An all-gather goes to `scratch`, where there is any.
    pub fn plan_move(&self, op: &Op, scratch: Option<usize>, steps: &mut Steps) -> Result<()> {
        let Member { rank, size, peer: pair, .. } = self.member;
        let (input, output) = (op.input.whole(), op.output.whole());
        let root = op.peer.unwrap_or(0);
        let input_for = |peer| op.input.part(peer, size, op.dtype);
        let output_for = |peer| op.output.part(peer, size, op.dtype);
        let nothing = Buffer::default();
        // A pair's communicator holds the two ranks, or just this one.
        let other = if pair.is_some() { size - 1 - rank } else { root };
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
            Kind::AllGather => {
                let aside = end_to_end(&op.output, op.dtype, scratch.unwrap_or(0));
                steps.extend(aside.enumerate().map(|(root, aside)| {
                    let part = output_for(root);
                    let to = if scratch.is_some() { aside } else { part.addr };
                    let from = if root == rank { input.addr } else { to };
                    Step::Broadcast { from, to, bytes: part.bytes(op.dtype), root }
                }));
            }
            Kind::Gather if rank != root => transfer(steps, op.dtype, (root, 0), input, nothing),
            Kind::Scatter if rank != root => transfer(steps, op.dtype, (root, 0), nothing, output),
            Kind::Gather => self.plan_exchange(op.dtype, steps, |peer| {
                (if peer == rank { input } else { nothing }, output_for(peer))
            })?,
            Kind::Scatter => self.plan_exchange(op.dtype, steps, |peer| {
                (input_for(peer), if peer == rank { output } else { nothing })
            })?,
            // NCCL makes sends and receives of it, so a peer whose parts lie apart still meets it.
            Kind::AllToAll
                if is_whole(&op.input)
                    && is_whole(&op.output)
                    && self.links.outermost().nccl_comm().is_some() =>
            {
                let (from, to, bytes) = (input.addr, output.addr, input_for(0).bytes(op.dtype));
                steps.extend((bytes > 0).then_some(Step::AllToAll {
                    from,
                    to,
                    bytes,
                    ranks: size,
                }));
            }
            Kind::AllToAll => {
                self.plan_exchange(op.dtype, steps, |peer| (input_for(peer), output_for(peer)))?;
            }
            Kind::Send => transfer(steps, op.dtype, (other, op.tag), input, nothing),
            Kind::Recv => transfer(steps, op.dtype, (other, op.tag), nothing, output),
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
                transfer(steps, dtype, (peer, 0), outgoing, incoming);
            }
        }
        Ok(())
    }
}

fn transfer(
    steps: &mut Steps,
    dtype: DType,
    (peer, tag): (Rank, i32),
    outgoing: Buffer,
    incoming: Buffer,
) {
    if outgoing.count > 0 {
        steps.push(Step::Send { from: outgoing.addr, bytes: outgoing.bytes(dtype), peer, tag });
    }
    if incoming.count > 0 {
        steps.push(Step::Recv { to: incoming.addr, bytes: incoming.bytes(dtype), peer, tag });
    }
}
