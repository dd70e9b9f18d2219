//! The thread that drives submitted work while nobody waits for it.
//!
//! Waking a thread costs more than a small operation, and many programs wait right after they
//! submit. As long as they do, the worker is not woken: it naps, and takes over only what it finds
//! left alone. When the group falls silent, or its waiter sleeps, it sleeps for good.

use super::{Backoff, ProgressEngine, SLICE};
use crate::poll::Turn;
use crate::shm::Topics;
use rsccl_core::{Result, Symptom};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::Duration;

/// A waiter that comes this soon after work was left is prompt.
const PROMPT: Duration = Duration::from_micros(100);
const NAP: Duration = Duration::from_millis(1);
/// How long after work was last left the worker keeps napping.
const NAPS_END: Duration = Duration::from_millis(20);

impl ProgressEngine {
    /// Drives the submitted work until `is_done`, for about `limit` at most.
    pub fn drive_until(&self, limit: Duration, is_done: impl Fn() -> bool) {
        if is_done() {
            return;
        }
        let handoff = &self.handoff;
        handoff.waiters.fetch_add(1, SeqCst);
        handoff.waiters_are_prompt.store(handoff.since_left() < PROMPT, Relaxed);
        let mut backoff = Backoff::of_caller().exhausted(handoff.stalled.load(Relaxed));
        let poll = |effort| match self.poll(effort) {
            _ if is_done() => Turn::Finished,
            turn => turn,
        };
        let finished = backoff.drive(&self.doorbell, limit, || self.topics(), poll);
        handoff.waiters.fetch_sub(1, SeqCst);
        if self.has_work() {
            // A sleeper may have counted on this thread, having found a queue locked.
            self.doorbell.ring(Topics::LOCAL);
            self.hand_over(true);
        }
        handoff.stalled.store(!finished && backoff.is_exhausted(), Relaxed);
    }

    /// Sees to it that the pending work gets a driver. It is `newly_left` unless it includes older
    /// work that nobody has come for.
    pub(super) fn hand_over(&self, newly_left: bool) {
        let handoff = &self.handoff;
        handoff.stalled.store(false, Relaxed);
        if newly_left {
            handoff.left_at.store(handoff.epoch.elapsed().as_nanos() as u64, Relaxed);
        }
        let can_wait = handoff.napping.load(SeqCst) && handoff.waiters_are_prompt.load(Relaxed);
        if let (false, Some(worker)) = (can_wait, handoff.worker.get()) {
            worker.unpark();
        }
    }

    /// Starts the worker if there is none yet. The caller holds the inbox.
    pub(super) fn start_worker(self: &Arc<Self>) -> Result<()> {
        if self.handoff.worker.get().is_none() {
            let (engine, failing) = (self.clone(), self.clone());
            let on_panic = move |error| {
                failing.halt(Symptom::Known(error));
                failing.diagnose();
            };
            let handle = rsccl_os::thread::spawn("cpu", move || engine.work(), on_panic)?;
            self.handoff.worker.get_or_init(|| handle.thread().clone());
            *self.handoff.handle.lock() = Some(handle);
        }
        Ok(())
    }

    pub(super) fn stop_worker(&self) {
        self.handoff.stopping.store(true, SeqCst);
        let handle = self.handoff.handle.lock().take();
        if let Some(handle) = handle {
            handle.thread().unpark();
            rsccl_os::thread::join(handle);
        }
    }

    fn work(&self) {
        let handoff = &self.handoff;
        let is_unattended = || handoff.waiters.load(SeqCst) == 0 && self.has_work();
        while !handoff.stopping.load(SeqCst) {
            let since_left = handoff.since_left();
            let waiter_is_due = handoff.waiters_are_prompt.load(Relaxed) && since_left < PROMPT;
            if is_unattended() && !waiter_is_due {
                handoff.waiters_are_prompt.store(false, Relaxed);
                let poll =
                    |effort| if is_unattended() { self.poll(effort) } else { Turn::Finished };
                let mut backoff = Backoff::of_worker();
                while !backoff.drive(&self.doorbell, SLICE, || self.topics(), poll) {}
                self.doorbell.ring(Topics::LOCAL);
            } else if since_left < NAPS_END && !handoff.stalled.load(Relaxed) {
                handoff.napping.store(true, SeqCst);
                thread::park_timeout(NAP);
            } else {
                handoff.napping.store(false, SeqCst);
                if !is_unattended() {
                    thread::park();
                }
            }
        }
    }
}
