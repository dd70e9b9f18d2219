//! Quantizes the hosts' sums, and not each rank's values, so that a codec's saving does not depend on
//! how many ranks a host has. The blocks are those of [`crate::quantized`].

use super::stage::{Exchange, PARTIAL, Stage};
use crate::quantized::{BLOCK, Conversion, Format, Task};
use crate::schedule::{Span, Topology};
use crate::{DType, Rank};

/// What a call asks of its codec.
#[derive(Clone, Copy)]
pub struct Lossy {
    pub format: Format,
    pub dtype: DType,
    /// What the sum over all ranks is divided by.
    pub divisor: f32,
    pub keeps_loss: bool,
}

/// Room for the blocks that leave, and for those that arrive.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub lossy: Lossy,
    outgoing: usize,
    incoming: usize,
    hosts: usize,
    here: usize,
}

impl Rows {
    pub fn new(lossy: Lossy, room: Span, topology: &Topology) -> Self {
        let (hosts, here) = (topology.domains(), topology.domain());
        Self { lossy, outgoing: room.addr, incoming: room.addr + room.len / 2, hosts, here }
    }

    /// As [`Stage::Sum`] of unrounded sums.
    pub fn sum(self, stages: &mut Vec<Stage>, terms: &Exchange, own: Span, output: usize) {
        let sum = self.trade(stages, terms, own);
        stages.extend((own.len > 0).then(|| self.decoding(sum, output)));
    }

    /// `rail` has a rank of each other host, in their order.
    pub fn all_reduce(self, stages: &mut Vec<Stage>, rail: &[Rank], input: Span, output: usize) {
        let Self { hosts, here, outgoing, lossy: Lossy { format, .. }, .. } = self;
        let each = (input.len / PARTIAL).div_ceil(hosts).next_multiple_of(BLOCK);
        let share = |host| {
            if hosts == 2 { input } else { input.window(host * each * PARTIAL, each * PARTIAL) }
        };
        let blocks = |host| Span {
            addr: outgoing + format.bytes(host * each),
            len: format.bytes(share(host).len / PARTIAL),
        };
        let (mut terms, mut results) = <(Exchange, Exchange)>::default();
        for (host, &peer) in (0..hosts).filter(|host| *host != here).zip(rail) {
            terms.send(peer, share(host));
            terms.receive(peer, share(here));
            results.send(peer, blocks(here));
            results.receive(peer, blocks(host));
        }
        // Two hosts send no more by swapping everything, which saves a hop and a rounding.
        if hosts == 2 || input.len == 0 {
            return self.sum(stages, &terms, input, output);
        }
        let sum = Conversion {
            task: Task::Recode,
            target: blocks(here).addr,
            ..self.trade(stages, &terms, share(here))
        };
        stages.extend((sum.count > 0).then_some(Stage::Convert(sum)));
        stages.push(Stage::Exchange(results));
        let count = input.len / PARTIAL;
        stages.push(self.decoding(Conversion { count, sources: outgoing, runs: 1, ..sum }, output));
    }

    /// Encodes the terms and swaps them. What it returns reads all hosts' blocks for `own`.
    fn trade(self, stages: &mut Vec<Stage>, terms: &Exchange, own: Span) -> Conversion {
        let Lossy { format, keeps_loss, .. } = self.lossy;
        let bytes = |span: Span| format.bytes(span.len / PARTIAL);
        let slot = |host| Span { addr: self.incoming + host * bytes(own), len: bytes(own) };
        let encoding = |span: Span, target| Conversion {
            elements: span.addr,
            count: span.len / PARTIAL,
            sources: self.incoming,
            stride: bytes(own),
            target,
            runs: 0,
            divisor: 1.0,
            format,
            task: Task::Encode,
            dtype: DType::F32,
            keeps_loss,
        };
        stages.extend((own.len > 0).then(|| Stage::Convert(encoding(own, slot(self.here).addr))));
        let (mut exchange, mut next) = (Exchange::default(), self.outgoing);
        for &(peer, span) in &terms.sends {
            if span == own {
                exchange.send(peer, slot(self.here));
            } else {
                stages.push(Stage::Convert(encoding(span, next)));
                exchange.send(peer, Span { addr: next, len: bytes(span) });
                next += bytes(span);
            }
        }
        let others = (0..self.hosts).filter(|host| *host != self.here);
        others.zip(&terms.receives).for_each(|(host, it)| exchange.receive(it.0, slot(host)));
        stages.extend((!exchange.is_empty()).then_some(Stage::Exchange(exchange)));
        Conversion { runs: self.hosts as u32, ..encoding(own, 0) }
    }

    fn decoding(self, sum: Conversion, output: usize) -> Stage {
        let Lossy { dtype, divisor, .. } = self.lossy;
        Stage::Convert(Conversion { task: Task::Decode, elements: output, dtype, divisor, ..sum })
    }
}
