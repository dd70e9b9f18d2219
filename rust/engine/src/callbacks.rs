//! What a host with futures of its own needs in order to keep their callbacks in order.

use crate::notifier::{Gate, Notifier};
use crate::process::{Process, interrupted};
use rsccl_core::Result;
use std::time::Duration;

/// Whether this thread is running a callback of [`Work::on_finish`](crate::Work::on_finish).
pub fn is_in_callback() -> bool {
    Notifier::is_in_callback()
}

/// A signal that is given once. It is how a callback waits for a later one, which would otherwise
/// never get its turn.
#[derive(Default)]
pub struct Latch(Gate);

impl Latch {
    /// Ends every wait, now and later.
    pub fn open(&self) {
        Process::current().notifier.open(&self.0);
    }

    /// Whether it has been opened.
    pub fn is_open(&self) -> bool {
        self.0.is_open()
    }

    /// Waits until it is open, and gives `false` if `limit` passes first. A callback waits without a
    /// limit, and lets later ones pass meanwhile. Only an interrupt is an error.
    pub fn wait(&self, limit: Duration) -> Result<bool> {
        Process::current().notifier.wait_at(&self.0, limit, &interrupted)
    }
}
