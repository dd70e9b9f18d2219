use super::frame::Label;
use crate::ticket::Ticket;
use rsccl_core::schedule::Span;
use rsccl_core::{Kind, Op, Rank, Signature};
use std::time::{Duration, Instant};

/// How many reads or writes one channel gets before the next has its turn.
pub const STEPS_PER_TURN: usize = 8;

/// A send or receive. Its buffer is valid for as long as it exists.
pub struct Transfer {
    pub(super) call: Signature,
    pub(super) buffer: Span,
    pub(super) since: Instant,
    pub(super) timeout: Duration,
    ticket: Ticket,
}

impl Transfer {
    /// # Safety
    /// The buffer of `op` stays valid until the ticket is finished or the transfer is dropped.
    pub unsafe fn new(op: &Op, timeout: Duration, ticket: Ticket) -> Self {
        let side = if op.kind == Kind::Send { &op.input } else { &op.output };
        let buffer = Span::of(side.whole(), op.dtype);
        Self { call: Signature::of(op), buffer, since: rsccl_net::clock::now(), timeout, ticket }
    }

    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    pub(super) fn label(&self) -> Label {
        Label { tag: self.call.tag, dtype: self.call.dtype, bytes: self.buffer.len as u64 }
    }

    pub(super) fn takes(&self, source: Rank) -> bool {
        self.call.peer().is_none_or(|peer| peer == source)
    }

    pub(super) fn matches(&self, source: Rank, label: &Label) -> bool {
        self.call.tag == label.tag && self.takes(source)
    }
}

/// What one turn achieved.
#[derive(Default)]
pub struct Progress {
    pub moved: bool,
    pub finished: usize,
}

impl Progress {
    pub(super) fn finish(&mut self, transfer: Transfer, source: Option<Rank>) {
        self.moved = true;
        self.finished += 1;
        transfer.ticket.succeed(source);
    }
}
