//! From an operation to the steps that carry it out.

use super::collective::Collective;
use super::network_moves::PEERS_AT_ONCE;
use super::span::any_overlap;
use super::{Fabric, Form, Layout, Span, Step, Topology};
use crate::{Kind, Op, Parts, Rank};

/// One rank's side of a group's collectives.
pub struct Schedule<F> {
    pub fabric: F,
    topology: Topology,
    layout: Layout,
    /// Rounds that the domain has finished.
    round: u64,
    /// The [`word`](super::RoundHeader::word) of each member in the last round.
    words: Vec<u64>,
}

impl<F: Fabric> Schedule<F> {
    pub fn new(fabric: F, topology: Topology, layout: Layout) -> Self {
        let words = vec![0; topology.neighbours().len()];
        Self { fabric, topology, layout, round: 0, words }
    }

    /// Runs one validated collective. After a fault, or if the future is dropped unfinished, the
    /// ranks are out of step and the schedule must not be used again.
    pub async fn run(&mut self, op: &Op) -> Step {
        let Self { fabric, topology, layout, round, words } = self;
        let mut call = Collective::new(fabric, topology, layout, round, words, op);
        let topology = call.topology;
        let (rank, size) = (topology.rank(), topology.size());
        let root = op.peer.unwrap_or(0);
        let whole = |side: &Parts| Span::of(side.whole(), op.dtype);
        let part = |side: &Parts, rank: Rank| Span::of(side.part(rank, size, op.dtype), op.dtype);
        let (input, output) = (whole(&op.input), whole(&op.output));
        let one_domain = topology.domains() == 1;

        match op.kind {
            _ if op.codec.is_lossy() => call.reduce_quantized(op).await,
            Kind::Barrier => call.agree().await,
            Kind::AllReduce if one_domain => call.reduce_in_domain(input, output, None).await,
            Kind::AllReduce => call.all_reduce_across(input, output).await,
            Kind::Reduce if one_domain => call.reduce_in_domain(input, output, Some(root)).await,
            Kind::Reduce => {
                let parts = |rank| if rank == root { input } else { Span::EMPTY };
                call.reduce_scatter_across(parts, output).await
            }
            Kind::ReduceScatter if one_domain => {
                call.combine(|rank| part(&op.input, rank), output.addr, Form::Element).await
            }
            Kind::ReduceScatter => {
                call.reduce_scatter_across(|rank| part(&op.input, rank), output).await
            }
            Kind::Broadcast if one_domain => call.spread(root, input, output).await,
            Kind::Broadcast => call.broadcast_across(root, input, output).await,
            Kind::AllGather if one_domain => call.share(input, |rank| part(&op.output, rank)).await,
            Kind::AllGather if any_overlap(op.output.buffers(), op.dtype) => {
                call.all_gather_aside(input, op.output.buffers(), op.dtype).await
            }
            Kind::AllGather => call.all_gather_across(input, |rank| part(&op.output, rank)).await,
            Kind::AllToAll if !one_domain && size <= PEERS_AT_ONCE + 1 => {
                call.exchange_with_all(|to| part(&op.input, to), |from| part(&op.output, from))
                    .await
            }
            Kind::Gather | Kind::Scatter | Kind::AllToAll => {
                let outgoing = |to| match op.kind {
                    Kind::Gather => (to == root).then_some(input),
                    Kind::Scatter if rank != root => None,
                    _ => Some(part(&op.input, to)),
                };
                let incoming = |from| match op.kind {
                    Kind::Scatter => (from == root).then_some(output),
                    Kind::Gather if rank != root => None,
                    _ => Some(part(&op.output, from)),
                };
                call.exchange_pairwise(outgoing, incoming).await
            }
            Kind::Send | Kind::Recv => unreachable!("{} is not a collective", op.kind),
        }
    }
}
