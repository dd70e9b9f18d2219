//! The one thread that looks after the GPU work of all groups: it ends what has finished, enforces
//! timeouts and sees NCCL's errors. It runs only while some group uses a GPU.

use parking_lot::Mutex;
use rsccl_core::{Error, Result};
use rsccl_os::thread;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);

/// A group that uses a GPU.
pub trait Watched: Send + Sync {
    /// It must not block. `now` leaves out pauses of the process.
    fn check(self: Arc<Self>, now: Instant);

    fn fail(&self, error: Error);
}

#[derive(Default)]
pub struct Watchdog {
    /// The thread lives while this is not empty.
    watched: Mutex<Vec<Weak<dyn Watched>>>,
    /// Held during a round.
    stopped: Mutex<bool>,
}

impl Watchdog {
    pub fn watch(&'static self, group: Weak<dyn Watched>) -> Result<()> {
        let mut watched = self.watched.lock();
        if watched.is_empty() {
            thread::spawn("watchdog", || while self.round() {}, |error| self.fail_all(&error))?;
        }
        watched.push(group);
        Ok(())
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
    }

    fn fail_all(&self, error: &Error) {
        let watched = std::mem::take(&mut *self.watched.lock());
        watched.iter().filter_map(Weak::upgrade).for_each(|group| group.fail(error.clone()));
    }

    /// Looks at every group once, and says whether to go on.
    fn round(&self) -> bool {
        std::thread::sleep(TICK);
        let stopped = self.stopped.lock();
        let groups: Vec<_> = {
            let mut watched = self.watched.lock();
            watched.retain(|group| group.strong_count() > 0);
            if watched.is_empty() || *stopped {
                return false;
            }
            watched.iter().filter_map(Weak::upgrade).collect()
        };
        let now = rsccl_net::clock::now();
        for group in groups {
            thread::contain_panic(|| group.clone().check(now)).unwrap_or_else(|it| group.fail(it));
        }
        true
    }
}
