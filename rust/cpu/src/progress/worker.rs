//! The thread that drives submitted work while nobody waits for it.
//!
//! Waking a thread costs more than a small operation, and many programs wait right after they
//! submit. As long as they do, the worker is not woken: it naps, and takes over only what it finds
//! left alone. When the group falls silent it sleeps for good.

use super::{Hub, Patience, SLICE, Turn};
use crate::shm::Topics;
use parking_lot::Mutex;
use rsccl_core::{Error, Result};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

/// A waiter that comes this soon after work was left is prompt.
const PROMPT: Duration = Duration::from_micros(100);
const NAP: Duration = Duration::from_millis(1);
/// How long after work was last left the worker keeps napping.
const NAPS_END: Duration = Duration::from_millis(20);

pub(super) struct Attendance {
    waiters: AtomicUsize,
    epoch: Instant,
    /// When work was last left without a waiter, in nanoseconds since the epoch.
    left_at: AtomicU64,
    waiters_are_prompt: AtomicBool,
    /// The last waiter gave up asleep and nothing was submitted since, so the next need not spin.
    stalled: AtomicBool,
    napping: AtomicBool,
    dismissed: AtomicBool,
    worker: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Attendance {
    pub fn new() -> Self {
        Self {
            waiters: AtomicUsize::new(0),
            epoch: Instant::now(),
            left_at: AtomicU64::new(0),
            waiters_are_prompt: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            dismissed: AtomicBool::new(false),
            worker: OnceLock::new(),
            handle: Mutex::new(None),
        }
    }

    fn since_left(&self) -> Duration {
        self.epoch.elapsed().saturating_sub(Duration::from_nanos(self.left_at.load(Relaxed)))
    }
}

impl Hub {
    /// Drives the submitted work until `is_done`, for about `limit` at most.
    pub fn attend(&self, limit: Duration, is_done: impl Fn() -> bool) {
        if is_done() {
            return;
        }
        let attendance = &self.attendance;
        attendance.waiters.fetch_add(1, SeqCst);
        attendance.waiters_are_prompt.store(attendance.since_left() < PROMPT, Relaxed);
        let mut patience = Patience::of_caller().exhausted(attendance.stalled.load(Relaxed));
        let poll = |effort| match self.poll(effort) {
            _ if is_done() => Turn::Finished,
            turn => turn,
        };
        let finished = patience.drive(&self.bell, limit, || self.topics(), poll);
        attendance.waiters.fetch_sub(1, SeqCst);
        if self.has_work() {
            // A sleeper may have counted on this thread, having found a lane locked.
            self.bell.ring(Topics::LOCAL);
            self.hand_over(true);
        }
        attendance.stalled.store(!finished && patience.is_exhausted(), Relaxed);
    }

    /// Sees to it that the pending work gets a driver. It is `newly_left` unless it includes older
    /// work that nobody has come for.
    pub(super) fn hand_over(&self, newly_left: bool) {
        let attendance = &self.attendance;
        attendance.stalled.store(false, Relaxed);
        if newly_left {
            attendance.left_at.store(attendance.epoch.elapsed().as_nanos() as u64, Relaxed);
        }
        let can_wait =
            attendance.napping.load(SeqCst) && attendance.waiters_are_prompt.load(Relaxed);
        if let (false, Some(worker)) = (can_wait, attendance.worker.get()) {
            worker.unpark();
        }
    }

    /// Starts the worker if there is none yet. The caller holds the inbox.
    pub(super) fn hire_worker(self: &Arc<Self>) -> Result<()> {
        if self.attendance.worker.get().is_none() {
            let hub = self.clone();
            let started = thread::Builder::new().name("rsccl-cpu".into()).spawn(move || hub.work());
            let handle = started.map_err(|cause| Error::system("starting a thread", cause))?;
            self.attendance.worker.get_or_init(|| handle.thread().clone());
            *self.attendance.handle.lock() = Some(handle);
        }
        Ok(())
    }

    pub(super) fn dismiss_worker(&self) {
        self.attendance.dismissed.store(true, SeqCst);
        let handle = self.attendance.handle.lock().take();
        if let Some(handle) = handle.filter(|it| it.thread().id() != thread::current().id()) {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }

    fn work(&self) {
        let attendance = &self.attendance;
        let is_unattended = || attendance.waiters.load(SeqCst) == 0 && self.has_work();
        while !attendance.dismissed.load(SeqCst) {
            let since_left = attendance.since_left();
            let waiter_is_due = attendance.waiters_are_prompt.load(Relaxed) && since_left < PROMPT;
            if is_unattended() && !waiter_is_due {
                attendance.waiters_are_prompt.store(false, Relaxed);
                let poll =
                    |effort| if is_unattended() { self.poll(effort) } else { Turn::Finished };
                let mut patience = Patience::of_worker();
                while !patience.drive(&self.bell, SLICE, || self.topics(), poll) {}
                self.bell.ring(Topics::LOCAL);
            } else if since_left < NAPS_END {
                attendance.napping.store(true, SeqCst);
                thread::park_timeout(NAP);
            } else {
                attendance.napping.store(false, SeqCst);
                if !is_unattended() {
                    thread::park();
                }
            }
        }
    }
}
