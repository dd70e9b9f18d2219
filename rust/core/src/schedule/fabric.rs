//! What a schedule asks of the machine.

use super::{Envelope, PackedSignature, Span, Step};
use crate::quantized::Conversion;
use crate::{DType, Rank, ReduceOp};
use std::task::Poll;

/// What a rank tells its domain at the end of a round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoundHeader {
    pub signature: PackedSignature,
    /// The rank's scale factor in a reduction; its longest part in a pairwise exchange.
    pub word: u64,
}

/// How the values of a reduction are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the tensor's own type: one rank's input, or the rounded result.
    Element,
    /// In the accumulator's type, unrounded.
    Partial,
}

/// One operand of a reduction.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub addr: usize,
    pub form: Form,
    /// Scales elements under [`ReduceOp::PreMulSum`].
    pub factor: f64,
}

/// The arithmetic of one call.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub dtype: DType,
    pub op: ReduceOp,
    /// What an average divides by.
    pub ranks: usize,
}

impl Reduction {
    /// Bytes per value. Narrow floats accumulate in `f32`, and integer averages in a type that
    /// cannot overflow.
    #[inline]
    pub fn size(self, form: Form) -> usize {
        let element = self.dtype.size();
        match form {
            Form::Partial if self.dtype.is_float() => element.max(4),
            Form::Partial if self.op == ReduceOp::Avg => (2 * element).max(8),
            _ => element,
        }
    }
}

/// Memory, arithmetic and links. Addresses come from the operation and from the
/// [`Layout`](super::Layout). The `poll` methods may return `Pending` at any time.
pub trait Fabric {
    /// Copies between places that do not overlap.
    fn copy(&mut self, to: usize, from: Span);

    /// The same, for bytes that only another member will read.
    fn stream(&mut self, to: usize, from: Span) {
        self.copy(to, from);
    }

    fn store_word(&mut self, addr: usize, word: u64);

    fn load_word(&self, addr: usize) -> u64;

    /// Folds `count` values of each term, from left to right, and stores the result in `form` at
    /// every output. An output may be the very place of a term that has the same size.
    fn reduce(
        &mut self,
        reduction: Reduction,
        count: usize,
        terms: impl Iterator<Item = Term>,
        form: Form,
        outputs: impl Iterator<Item = usize>,
    );

    fn convert(&mut self, conversion: &Conversion);

    /// Private memory of at least `bytes`, which lasts until this is called again. Asking for none
    /// frees it.
    fn workspace(&mut self, bytes: usize) -> usize;

    /// Ends this rank's part of `round`, and releases what it wrote to the domain.
    fn publish(&mut self, round: u64, header: RoundHeader);

    /// Ready once every member of the domain has published `round`.
    fn poll_round(&mut self, round: u64) -> Poll<Step>;

    /// What `member` published with `round`, the last round to have finished.
    fn header(&self, member: usize, round: u64) -> RoundHeader;

    /// Queues a message to a rank of another domain.
    fn send(&mut self, peer: Rank, envelope: Envelope, addr: usize);

    /// The same for whole values of a type, which lets a link compress them.
    fn send_values(&mut self, peer: Rank, envelope: Envelope, addr: usize, _: DType) {
        self.send(peer, envelope, addr);
    }

    /// Queues the receipt of `peer`'s next message, which must pass [`Envelope::check`].
    fn receive(&mut self, peer: Rank, envelope: Envelope, addr: usize);

    /// Ready once the queued messages have been sent and received.
    fn poll_messages(&mut self) -> Poll<Step>;
}
