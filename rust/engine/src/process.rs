//! What exists once in a process. A forked child starts afresh and leaves its parent's alone.

use crate::notifier::Notifier;
use crate::watchdog::Watchdog;
use parking_lot::Mutex;
use rsccl_core::{Interrupt, Kind};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};
use std::sync::{Once, OnceLock, Weak};
use std::time::Duration;

/// How long an exiting process waits for each thing that it cannot hurry.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// How long it waits for callbacks before it says so.
const QUIET_EXIT: Duration = Duration::from_secs(10);

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closing {
    /// GPU work that a stream already relies on runs to its end: a program may finish with a
    /// collective that a slower rank has yet to reach.
    Destroy,
    /// The same, but the group may go on in another epoch.
    Replace,
    /// As `Destroy`, but later replays and whatever else uses its links are cut short.
    Discard,
    /// The operating system frees the rest, and sooner.
    Exit,
}

/// A group that the process leaves before it exits.
pub trait Open: Send + Sync {
    fn close(&self, closing: Closing);
}

#[derive(Default)]
pub struct Process {
    groups: Mutex<Vec<Weak<dyn Open>>>,
    pub notifier: Notifier,
    pub watchdog: Watchdog,
    counts: [AtomicU64; Kind::ALL.len()],
}

impl Process {
    pub fn current() -> &'static Self {
        extern "C" fn forget_parent() {
            CURRENT.store(std::ptr::null_mut(), Release);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_parent)) });
        if CURRENT.load(Acquire).is_null() {
            // The loser of a race leaks an empty one.
            let fresh = Box::into_raw(Box::default());
            let _ = CURRENT.compare_exchange(std::ptr::null_mut(), fresh, AcqRel, Acquire);
        }
        // SAFETY: it was set above or earlier in this process, to a box that is never freed.
        unsafe { &*CURRENT.load(Acquire) }
    }

    /// False in a forked child, which has none of the threads that serve the parent's groups.
    #[inline]
    pub fn is_current(&self) -> bool {
        std::ptr::eq(self, CURRENT.load(Relaxed))
    }

    pub fn add(&self, group: Weak<dyn Open>) {
        let mut groups = self.groups.lock();
        groups.retain(|group| group.strong_count() > 0);
        groups.push(group);
    }

    #[inline]
    pub fn count(&self, kind: Kind) {
        self.counts[kind as usize].fetch_add(1, Relaxed);
    }
}

/// How many operations of each kind this process has submitted.
pub fn operation_counts() -> impl Iterator<Item = (Kind, u64)> {
    let counts = Process::current().counts.iter().map(|count| count.load(Relaxed));
    Kind::ALL.iter().copied().zip(counts)
}

/// Sets what blocked threads ask, about every 20 ms, to learn whether the user wants them to stop.
/// It may block, or call the group. An interrupted call fails its group.
pub fn set_interrupt(interrupt: fn() -> bool) {
    INTERRUPT.get_or_init(|| interrupt);
}

pub(crate) fn interrupted() -> bool {
    if Notifier::is_in_callback() {
        Process::current().notifier.give_way();
    }
    INTERRUPT.get().is_some_and(|interrupt| interrupt())
}

/// [`interrupted`], unless it could never say so.
#[inline]
pub(crate) fn interrupt() -> Option<Interrupt<'static>> {
    INTERRUPT.get().map(|_| &interrupted as _)
}

/// Leaves the groups that are still open, so that their other ranks do not take the exit for a
/// death. Then waits for the callbacks, and stops the threads that could touch a runtime which is
/// about to unload.
pub fn prepare_exit() {
    let process = Process::current();
    let groups: Vec<_> = process.groups.lock().iter().rev().filter_map(Weak::upgrade).collect();
    for group in groups {
        group.close(Closing::Exit);
    }
    process.watchdog.stop();
    finish_callbacks(&process.notifier);
    process.notifier.stop(EXIT_GRACE);
    rsccl_gpu::finish_teardowns(EXIT_GRACE);
}

/// There is no going on beside a callback: it would crash when its runtime unloads.
fn finish_callbacks(notifier: &Notifier) {
    let mut drained = notifier.drain(QUIET_EXIT, &interrupted);
    if drained == Ok(false) {
        tracing::warn!("the process cannot exit until a callback has returned; Ctrl-C ends it");
        drained = notifier.drain(Duration::MAX, &interrupted);
    }
    if drained.is_err() {
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(128 + libc::SIGINT) }
    }
}
