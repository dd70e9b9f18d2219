//! What a group's callers, the control thread and the trace writer share; and all of them in a
//! process.

use crate::control_thread::ControlThread;
use crate::{clock, trace};
use parking_lot::Mutex;
use rsccl_core::watch::{
    Elsewhere, FINDING_LASTS, Journal, Naming, STUCK_AFTER, SharedJournal, Timestamp,
};
use rsccl_core::{Completion, Error};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

/// How many failed groups stay in the trace after they are destroyed.
const KEPT_FAILURES: usize = 4;

pub type OnFailure = Box<dyn Fn(&Error) + Send + Sync>;

pub struct Record {
    pub id: u128,
    pub naming: Arc<Naming>,
    pub journal: SharedJournal,
    /// Finishes only by failing.
    pub end: Completion,
    pub on_failure: Mutex<Option<OnFailure>>,
    pub finding: Mutex<Option<(String, Instant)>>,
    /// Set when another group wants to know why this one is waiting.
    pub is_asked: AtomicBool,
}

impl Record {
    pub fn register(id: u128, naming: Arc<Naming>) -> Arc<Self> {
        // Starts the clock off the path of the first call.
        clock::stamp();
        let record = Arc::new(Self {
            id,
            journal: SharedJournal::new(Journal::new(naming.rank, naming.size())),
            naming,
            end: Completion::default(),
            on_failure: Mutex::new(None),
            finding: Mutex::new(None),
            is_asked: AtomicBool::new(false),
        });
        Globals::get().groups.lock().push(record.clone());
        record
    }

    pub fn unregister(self: &Arc<Self>) {
        Globals::get().groups.lock().retain(|other| !Arc::ptr_eq(other, self));
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.end.outcome()?.as_ref().err()
    }

    /// The first failure stands. The caller holds no lock.
    pub fn fail(self: &Arc<Self>, error: Error) {
        let globals = Globals::get();
        {
            // Held until the trace is on its way, so that a waiter who wakes cannot exit without
            // it.
            let mut writer = globals.writer.lock();
            if self.failure().is_some() {
                return;
            }
            if error.kind != rsccl_core::ErrorKind::Aborted {
                let mut failures = globals.failures.lock();
                failures.insert(0, (self.clone(), clock::stamp()));
                failures.truncate(KEPT_FAILURES);
                writer.request();
            }
            self.end.finish(Err(error));
        }
        self.announce();
    }

    /// Runs the callback if there is one and the group has failed.
    pub fn announce(&self) {
        let Some(error) = self.failure() else { return };
        let callback = self.on_failure.lock().take();
        if let Some(callback) = callback {
            callback(error);
        }
    }

    /// What the process is doing in its other groups, if that may explain its absence from this
    /// one.
    pub fn elsewhere(self: &Arc<Self>) -> Option<Elsewhere> {
        let (globals, now) = (Globals::get(), clock::now());
        let groups = globals.groups.lock().clone();
        let sound = groups.iter().filter(|it| it.failure().is_none());
        let activities: Vec<_> = sound.map(|it| (it, it.journal.lock().activity(now))).collect();
        let others = activities.iter().filter(|(record, _)| !Arc::ptr_eq(record, self));

        // The call made last is the likeliest to be the one that holds up the caller.
        let waits = others.flat_map(|(it, activity)| activity.waiting.iter().map(move |w| (it, w)));
        let stuck = waits.filter(|(_, wait)| wait.age >= STUCK_AFTER);
        if let Some((record, wait)) = stuck.min_by_key(|(_, wait)| wait.age) {
            record.is_asked.store(true, Ordering::Relaxed);
            let finding = record.finding.lock().clone();
            let lasts = FINDING_LASTS.min(wait.age);
            return Some(Elsewhere::Waiting {
                group: record.naming.group.clone(),
                call: record.naming.translate(wait.call),
                age: wait.age,
                cause: finding.filter(|(_, found)| found.elapsed() < lasts).map(|(text, _)| text),
            });
        }

        let calls = activities.iter().filter_map(|(it, activity)| Some((it, activity.last?)));
        let latest = calls.min_by_key(|(_, last)| last.age);
        let failure = globals.failures.lock().first().cloned();
        if let Some((record, failed)) = failure
            && latest.is_none_or(|(_, last)| now.since(failed) < last.age)
        {
            let error = record.failure().filter(|_| !Arc::ptr_eq(&record, self))?;
            return Some(Elsewhere::Failed(error.message.clone()));
        }
        latest.filter(|(record, _)| !Arc::ptr_eq(record, self)).map(|(record, last)| {
            let (group, call) = (record.naming.group.clone(), record.naming.translate(last.call));
            Elsewhere::Active { group, call, age: last.age }
        })
    }
}

/// A forked child starts with a set of its own: the parent's thread is not there, and may have held
/// any of the locks.
#[derive(Default)]
pub struct Globals {
    pid: u32,
    pub control: Mutex<Weak<ControlThread>>,
    pub groups: Mutex<Vec<Arc<Record>>>,
    /// The latest first.
    pub failures: Mutex<Vec<(Arc<Record>, Timestamp)>>,
    pub writer: Mutex<trace::Writer>,
}

impl Globals {
    pub fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Globals> = AtomicPtr::new(std::ptr::null_mut());
        let pid = std::process::id();
        loop {
            let current = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some(globals) = unsafe { current.as_ref() }.filter(|it| it.pid == pid) {
                return globals;
            }
            let fresh = Box::into_raw(Box::new(Self { pid, ..Self::default() }));
            let _ = CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
