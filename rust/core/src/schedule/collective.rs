//! One collective in progress, and the two ways in which it waits: rounds and messages.

use super::{
    Envelope, Fabric, Form, Layout, PackedSignature, Reduction, RoundHeader, Span, Step, Topology,
};
use crate::{DType, Factor, Op, Rank, Signature};
use std::future::poll_fn;

pub(super) struct Collective<'a, F> {
    pub fabric: &'a mut F,
    pub topology: &'a Topology,
    pub layout: &'a Layout,
    pub reduction: Reduction,
    /// The [`RoundHeader::word`] of each member in the last round.
    pub words: &'a mut [u64],
    /// This rank's index in its domain.
    pub me: usize,
    pub members: usize,
    /// The type of the values that travel.
    dtype: DType,
    factor: f64,
    signature: PackedSignature,
    round: &'a mut u64,
}

impl<'a, F: Fabric> Collective<'a, F> {
    #[inline]
    pub fn new(
        fabric: &'a mut F,
        topology: &'a Topology,
        layout: &'a Layout,
        round: &'a mut u64,
        words: &'a mut [u64],
        op: &Op,
    ) -> Self {
        let Factor::Host(factor) = op.factor else {
            unreachable!("a CPU operation has its factor on the host")
        };
        Self {
            reduction: Reduction { dtype: op.dtype, op: op.reduce, ranks: topology.size() },
            dtype: if op.codec.is_lossy() { DType::U8 } else { op.dtype },
            me: topology.member(),
            members: words.len(),
            signature: PackedSignature::of(&Signature::of(op)),
            fabric,
            topology,
            layout,
            words,
            factor,
            round,
        }
    }

    /// The other members, starting with the next, so that no two ranks start with the same one.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<F> {
        (self.me + 1..self.members).chain(0..self.me)
    }

    /// The round that this rank is working on.
    #[inline]
    pub fn round(&self) -> u64 {
        *self.round + 1
    }

    /// The staging slot that holds what `peer` left in the last round, and takes what it gets in
    /// this one.
    #[inline]
    pub fn slot(&self, peer: usize) -> usize {
        self.layout.slot(self.me, peer, self.round())
    }

    #[inline]
    pub fn copy(&mut self, to: usize, from: Span) {
        if from.len > 0 && to != from.addr {
            self.fabric.copy(to, from);
        }
    }

    #[inline]
    pub fn fill(&mut self, to: Span, from: usize) {
        self.copy(to.addr, Span { addr: from, len: to.len });
    }

    /// Ends this rank's part of the round. Until [`Self::finish_round`] it must leave the shared
    /// memory alone, but it can do private work while the others catch up.
    #[inline]
    pub fn publish(&mut self, word: u64) {
        self.words[self.me] = word;
        if self.members > 1 {
            self.fabric.publish(self.round(), RoundHeader { signature: self.signature, word });
        }
    }

    /// Waits for the other members, and checks that they are in the same call.
    #[inline]
    pub fn finish_round(&mut self) -> impl Future<Output = Step> {
        poll_fn(|_| {
            let round = self.round();
            std::task::ready!(self.fabric.poll_round(round))?;
            *self.round = round;
            for peer in self.peers() {
                let RoundHeader { signature, word } = self.fabric.header(peer, round);
                self.words[peer] = word;
                if signature != self.signature {
                    self.check_neighbour(peer, 0, Envelope { signature, bytes: 0 })?;
                }
            }
            Ok(()).into()
        })
    }

    /// A whole round, in which the members learn each other's scale factors.
    #[inline]
    pub fn meet(&mut self) -> impl Future<Output = Step> {
        self.publish(self.factor.to_bits());
        self.finish_round()
    }

    pub fn check_neighbour(&self, peer: usize, expected: usize, sent: Envelope) -> Step {
        let sender = self.topology.neighbours()[peer];
        self.envelope(expected).check(self.topology.rank(), sender, sent)
    }

    pub fn envelope(&self, bytes: usize) -> Envelope {
        Envelope { signature: self.signature, bytes: bytes as u64 }
    }

    pub fn send(&mut self, peer: Rank, span: Span) {
        self.send_in(Form::Element, peer, span);
    }

    pub fn send_in(&mut self, form: Form, peer: Rank, span: Span) {
        let is_widened = self.dtype.is_float() && self.reduction.size(form) > self.dtype.size();
        let dtype = if is_widened { DType::F32 } else { self.dtype };
        self.fabric.send_values(peer, self.envelope(span.len), span.addr, dtype);
    }

    pub fn receive(&mut self, peer: Rank, span: Span) {
        self.fabric.receive(peer, self.envelope(span.len), span.addr);
    }

    pub fn flush(&mut self) -> impl Future<Output = Step> {
        poll_fn(|_| self.fabric.poll_messages())
    }

    /// Finishes once every rank of the group is known to be in this call.
    pub async fn agree(&mut self) -> Step {
        if self.topology.domains() == 1 {
            self.meet().await
        } else {
            self.all_reduce_across(Span::EMPTY, Span::EMPTY).await
        }
    }

    /// The bytes per round when `longest` bytes pass through a place that holds `capacity`.
    /// Shorter pieces fill the pipeline sooner; longer ones need fewer rounds.
    #[inline]
    pub fn piece(&self, longest: usize, capacity: usize) -> usize {
        if self.members == 1 {
            return self.layout.sizes.scratch;
        }
        (longest / 16).next_power_of_two().max(self.layout.sizes.min_piece).min(capacity)
    }
}
