//! The lossy reductions: the stages of a [`Plan`], within one call and under its signature.

use super::collective::Collective;
use super::{Fabric, Span, Step};
use crate::quantized::{Plan, Stage};
use crate::{Kind, Op, Parts, Rank};

impl<F: Fabric> Collective<'_, F> {
    pub async fn reduce_quantized(&mut self, op: &Op) -> Step {
        if op.input.count() == 0 {
            return self.agree().await;
        }
        let (topology, sizes) = (self.topology, self.layout.sizes);
        let one_domain = topology.domains() == 1;
        // On one host a piece is to stay in cache. Across hosts it is to outweigh the round trips.
        let row = if one_domain { sizes.network_piece } else { sizes.scratch / 2 };
        let plan = Plan::new(op, topology.rank(), topology.size(), row);
        for stage in plan.stages(self.fabric.workspace(plan.scratch_bytes())) {
            let bytes = match stage {
                Stage::Convert(conversion) => {
                    self.fabric.convert(&conversion);
                    continue;
                }
                Stage::Move(bytes) => bytes,
            };
            let part = |side: &Parts, rank: Rank| {
                Span::of(side.part(rank, topology.size(), bytes.dtype), bytes.dtype)
            };
            let incoming = |rank| part(&bytes.output, rank);
            match bytes.kind {
                Kind::AllGather if one_domain => self.share(incoming(self.me), incoming).await,
                Kind::AllGather => {
                    self.all_gather_across(incoming(topology.rank()), incoming).await
                }
                _ => {
                    let outgoing = |to| Some(part(&bytes.input, to));
                    self.exchange_pairwise(outgoing, |from| Some(incoming(from))).await
                }
            }?;
        }
        Ok(())
    }
}
