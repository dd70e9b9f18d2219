use parking_lot::{Condvar, Mutex};
use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The comparisons that have found no difference, until their waiters have seen that.
#[derive(Default)]
pub struct Verdicts {
    next: AtomicU64,
    passed: Mutex<HashSet<u64>>,
    changed: Condvar,
}

impl Verdicts {
    pub fn next_id(&self) -> u64 {
        self.next.fetch_add(1, Relaxed)
    }

    pub fn pass(&self, id: u64) {
        self.passed.lock().insert(id);
        self.changed.notify_all();
    }

    pub fn take(&self, id: u64, limit: Duration) -> bool {
        let mut passed = self.passed.lock();
        self.changed.wait_while_for(&mut passed, |it| !it.contains(&id), limit);
        passed.remove(&id)
    }
}
