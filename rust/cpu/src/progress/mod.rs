//! Who advances work, and when.
//!
//! Work advances when a *driver* polls it: a thread in a blocking call, a thread that waits, or
//! failing those the group's worker. Any number may try at once. A driver that finds nothing to do
//! spins, then yields, then sleeps on the rank's doorbell.

mod backoff;
mod collectives;
mod engine;
mod handoff;
mod inline;
mod worker;

pub use backoff::{Backoff, SLICE, note_local_ranks};
pub use engine::ProgressEngine;
