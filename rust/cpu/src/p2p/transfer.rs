use super::frame::Label;
use crate::ticket::Ticket;
use rsccl_core::schedule::Span;
use rsccl_core::{Kind, Op, Rank, Signature};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// How many reads or writes one channel gets before the next has its turn.
pub const STEPS_PER_TURN: usize = 8;

/// A send or receive. Its buffer is valid for as long as it exists.
pub struct Transfer {
    pub(super) call: Signature,
    pub(super) buffer: Span,
    /// When someone was first seen to wait for it.
    since: Cell<Option<Instant>>,
    pub(super) timeout: Duration,
    ticket: Ticket,
}

impl Transfer {
    /// # Safety
    /// The buffer of `op` stays valid until the ticket is finished or the transfer is dropped.
    pub unsafe fn new(op: &Op, timeout: Duration, ticket: Ticket) -> Self {
        let side = if op.kind == Kind::Send { &op.input } else { &op.output };
        let buffer = Span::of(side.whole(), op.dtype);
        Self { call: Signature::of(op), buffer, since: Cell::new(None), timeout, ticket }
    }

    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    pub(super) fn label(&self) -> Label {
        Label { tag: self.call.tag, dtype: self.call.dtype, bytes: self.buffer.len as u64 }
    }

    /// The timeout runs from the wait: a receive may stay posted for as long as the job runs.
    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        if self.since.get().is_none() && self.ticket.completion().is_awaited() {
            self.since.set(Some(now));
        }
        self.since.get().is_some_and(|since| now - since >= self.timeout)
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
