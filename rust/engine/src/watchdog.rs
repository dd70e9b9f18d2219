//! The one thread that looks after the GPU work of all groups: it ends what has finished, enforces
//! timeouts and sees NCCL's errors. It runs only while some group uses a GPU.

use crate::group::State;
use parking_lot::Mutex;
use rsccl_core::{Error, Result, Supervisor};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Watchdog {
    /// The thread lives while this is not empty.
    watched: Mutex<Vec<Weak<State>>>,
    /// Held during a round.
    stopped: Mutex<bool>,
}

impl Watchdog {
    pub fn watch(&'static self, group: &Arc<State>) -> Result<()> {
        let mut watched = self.watched.lock();
        if watched.is_empty() {
            let thread = std::thread::Builder::new().name("rsccl-watchdog".into());
            let run = move || while self.round() {};
            thread.spawn(run).map_err(|error| Error::system("starting the watchdog", error))?;
        }
        watched.push(Arc::downgrade(group));
        Ok(())
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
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
        let now = Instant::now();
        for group in groups {
            if let Some(symptom) = group.gpu.check(now)
                && !group.is_diagnosing.swap(true, Relaxed)
            {
                // Asking the other ranks takes a while, and the other groups should not wait.
                let notifier = &group.process.notifier;
                notifier.run_apart(Box::new(move || drop(group.member.diagnose(symptom))));
            }
        }
        true
    }
}
