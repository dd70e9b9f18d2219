//! Who advances work, and when.
//!
//! Work advances when a *driver* polls it: a thread in a blocking call, a thread that waits, or
//! failing those the group's worker. Any number may try at once. A driver that finds nothing to do
//! spins, then yields, then sleeps on the rank's doorbell.

mod backoff;
mod collectives;
mod engine;
mod inline;
mod ticket;
mod worker;

pub use backoff::{Backoff, SLICE, note_local_ranks};
pub use engine::ProgressEngine;
pub use ticket::Ticket;

/// How hard a poll tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Quick,
    /// Also checks deadlines, and makes sure that the doorbell rings when there is more to do.
    BeforeSleep,
}

/// What a poll found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Blocked,
    Moved,
    /// The driver has what it came for.
    Finished,
}
