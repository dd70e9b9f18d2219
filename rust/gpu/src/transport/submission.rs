//! How a caller wants a batch to run.

use crate::sys::Stream;
use rsccl_core::{Interrupt, Result};
use std::time::Duration;

/// Which stream a call runs on, and whether it has a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In order on the caller's stream, with no handle.
    Inline,
    /// The same, with a handle.
    InlineWithWork,
    /// On the group's own stream, after what the caller's stream holds now.
    Async,
}

/// How to run a batch of operations.
pub struct Submission<'a> {
    /// The GPU's ordinal.
    pub device: i32,
    /// The caller's stream.
    pub stream: Stream,
    /// Which stream runs the call.
    pub mode: Mode,
    /// Whether the work knows its duration.
    pub timed: bool,
    /// It runs from when the call is the oldest in flight.
    pub timeout: Duration,
    /// Gives that many bytes on the device, which live as long as the operations' own buffers.
    pub scratch: &'a dyn Fn(usize) -> Result<usize>,
    /// Asked while the thread waits.
    pub interrupt: Interrupt<'a>,
}
