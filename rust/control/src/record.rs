//! What a group's callers, the control thread and the trace writer share; and all of them in a
//! process.

use crate::clock;
use crate::inbox::Inbox;
use crate::verdicts::Verdicts;
use parking_lot::Mutex;
use rsccl_core::watch::{
    Elsewhere, FINDING_LASTS, Journal, Naming, STUCK_AFTER, SharedJournal, Timestamp,
};
use rsccl_core::{Completion, Error, Rank};
use rsccl_os::PerProcess;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub static REGISTRY: PerProcess<Registry> = PerProcess::new();

#[derive(Default)]
pub struct Registry {
    pub groups: Mutex<Vec<Arc<Record>>>,
    /// The latest first.
    pub failures: Mutex<Vec<(Arc<Record>, Timestamp)>>,
    pub set_ups: Mutex<Vec<Arc<SetUp>>>,
}

/// A group that has not formed yet.
pub struct SetUp {
    pub naming: Arc<Naming>,
    /// On the clock that leaves out pauses.
    pub began: Instant,
    pub missing: Mutex<Option<Rank>>,
}

pub type OnFailure = Box<dyn Fn(&Error) + Send + Sync>;

pub struct Record {
    pub id: u128,
    pub naming: Arc<Naming>,
    pub journal: SharedJournal,
    pub inbox: Inbox,
    pub verdicts: Verdicts,
    /// Finishes only by failing.
    pub end: Completion,
    pub failed_at: OnceLock<Timestamp>,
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
            inbox: Inbox::default(),
            verdicts: Verdicts::default(),
            naming,
            end: Completion::default(),
            failed_at: OnceLock::new(),
            on_failure: Mutex::new(None),
            finding: Mutex::new(None),
            is_asked: AtomicBool::new(false),
        });
        REGISTRY.get().groups.lock().push(record.clone());
        record
    }

    pub fn unregister(self: &Arc<Self>) {
        REGISTRY.get().groups.lock().retain(|other| !Arc::ptr_eq(other, self));
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.end.outcome()?.as_ref().err()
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
        let (registry, now) = (REGISTRY.get(), clock::now());
        let groups = registry.groups.lock().clone();
        let sound = groups.iter().filter(|it| it.failure().is_none());
        let activities: Vec<_> = sound.map(|it| (it, it.journal.lock().activity(now))).collect();
        let others = activities.iter().filter(|(record, _)| !Arc::ptr_eq(record, self));

        // The call made last is the likeliest to be the one that holds up the caller.
        let waits = others.flat_map(|(it, activity)| activity.awaited().map(move |w| (it, w)));
        let stuck = waits.filter(|(_, wait)| wait.age >= STUCK_AFTER);
        if let Some((record, wait)) = stuck.min_by_key(|(_, wait)| wait.age) {
            record.is_asked.store(true, Ordering::Relaxed);
            let finding = record.finding.lock().clone();
            let lasts = FINDING_LASTS.min(wait.age);
            return Some(Elsewhere::Waiting {
                group: record.naming.label(),
                call: record.naming.translate(wait.call),
                age: wait.age,
                cause: finding.filter(|(_, found)| found.elapsed() < lasts).map(|(text, _)| text),
            });
        }

        let calls = activities.iter().filter_map(|(it, activity)| Some((it, activity.last?)));
        let latest = calls.min_by_key(|(_, last)| last.age);
        let failure = registry.failures.lock().first().cloned();
        if let Some((record, failed)) = failure
            && latest.is_none_or(|(_, last)| now.since(failed) < last.age)
        {
            let error = record.failure().filter(|_| !Arc::ptr_eq(&record, self))?;
            return Some(Elsewhere::Failed(error.clone().with_lost_ranks([]).message));
        }
        latest.filter(|(record, _)| !Arc::ptr_eq(record, self)).map(|(record, last)| {
            let (group, call) = (record.naming.label(), record.naming.translate(last.call));
            Elsewhere::Active { group, call, age: last.age }
        })
    }
}
