//! Gives each operation its algorithm, and sets up what that needs.

use super::routing::Transport;
use super::submission::Submission;
use crate::algo::Batch;
use crate::channel::Channel;
use rsccl_core::{AlgorithmName, Op, Result};

impl Transport {
    /// Fills `batch`. The outer error is the group's failure. The inner one is a refusal that all
    /// ranks share, and that leaves the group usable.
    #[inline]
    pub(super) fn select(
        &self,
        channel: &Channel,
        ops: &[Op],
        call: &Submission,
        batch: &mut Batch,
    ) -> Result<Result<()>> {
        let (selector, member) = (channel.selector.get(), &channel.member);
        let selector = selector.ok_or_else(|| channel.closed())?;
        for op in ops {
            let mut algorithm = match selector.select(op, member) {
                Ok(algorithm) => algorithm,
                Err(refusal) => return Ok(Err(refusal)),
            };
            if algorithm.uses_peer_memory()
                && let Err(reason) = self.connect_peer_link(channel, selector.memory, op, call)?
            {
                if op.algorithm != AlgorithmName::AUTO && !op.is_default_algorithm {
                    return Ok(Err(op.refusal(op.algorithm, reason)));
                }
                algorithm = selector.plain(op, member);
            }
            batch.push(algorithm, op, member);
        }
        Ok(Ok(()))
    }
}
