//! What waiters and the worker know of each other, so that one of them drives pending work.

use parking_lot::Mutex;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

pub(super) struct Handoff {
    pub waiters: AtomicUsize,
    pub epoch: Instant,
    /// When work was last left without a waiter, in nanoseconds since the epoch.
    pub left_at: AtomicU64,
    pub waiters_are_prompt: AtomicBool,
    /// The last waiter gave up asleep and nothing was submitted since, so the next need not spin.
    pub stalled: AtomicBool,
    pub napping: AtomicBool,
    pub stopping: AtomicBool,
    pub worker: OnceLock<Thread>,
    pub handle: Mutex<Option<JoinHandle<()>>>,
}

impl Handoff {
    pub fn new() -> Self {
        Self {
            waiters: AtomicUsize::new(0),
            epoch: Instant::now(),
            left_at: AtomicU64::new(0),
            waiters_are_prompt: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            worker: OnceLock::new(),
            handle: Mutex::new(None),
        }
    }

    pub fn since_left(&self) -> Duration {
        self.epoch.elapsed().saturating_sub(Duration::from_nanos(self.left_at.load(Relaxed)))
    }
}
