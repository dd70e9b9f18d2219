//! The lines in which callbacks wait. Only callbacks of one queue keep an order among themselves.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Queue {
    pub(super) number: u64,
    /// Whether its work finishes in one order on all ranks, and within a timeout.
    pub(super) is_strict: bool,
}

impl Queue {
    pub(super) fn new(is_strict: bool) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { number: MADE.fetch_add(1, Relaxed), is_strict }
    }
}

/// Those of one group.
pub struct Queues {
    pub cpu_collectives: Queue,
    /// For sends, receives and GPU work.
    pub others: Queue,
    /// For jobs that call no collective, and so need no turn among those that may.
    pub upkeep: Queue,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            cpu_collectives: Queue::new(true),
            others: Queue::new(false),
            upkeep: Queue::new(false),
        }
    }
}
