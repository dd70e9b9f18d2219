//! Runs the callers' callbacks, which may block, away from the threads that move data.

mod order;
mod queue;
mod runners;

pub use queue::{Queue, Queues};
pub use runners::{Gate, Notifier};
