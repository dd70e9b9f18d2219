//! The state of one piece of asynchronous work: pending, then finished exactly once.

use crate::{Rank, Result};
use parking_lot::{Condvar, Mutex};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Asked about every 20 ms by a thread that has been waiting that long. `true` ends the wait.
pub type Interrupt<'a> = &'a dyn Fn() -> bool;

/// What finished work reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Done {
    /// The sender, for a receive.
    pub source: Option<Rank>,
}

/// How work ended.
pub type Outcome = Result<Done>;

type Callback = Box<dyn FnOnce(&Outcome) + Send>;

/// Shared by whoever does the work and whoever waits for it.
#[derive(Default)]
pub struct Completion {
    outcome: OnceLock<Outcome>,
    callbacks: Mutex<Vec<Callback>>,
    finished: Condvar,
    is_awaited: AtomicBool,
}

impl Completion {
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// Notes that someone relies on the work to end. The timeout of a send or receive on the CPU
    /// runs from then on.
    pub fn mark_awaited(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    /// Settles the outcome, unless it is settled already. The work's buffers are the caller's again
    /// from here on, so nothing may touch them afterwards.
    pub fn finish(&self, outcome: Outcome) {
        let outcome = self.outcome.get_or_init(|| outcome);
        let callbacks = std::mem::take(&mut *self.callbacks.lock());
        self.finished.notify_all();
        for callback in callbacks {
            callback(outcome);
        }
    }

    /// Runs `callback` on the thread that finishes the work, or now. It must not block.
    pub fn on_finish(&self, callback: impl FnOnce(&Outcome) + Send + 'static) {
        let mut callbacks = self.callbacks.lock();
        match self.outcome() {
            None => callbacks.push(Box::new(callback)),
            Some(outcome) => {
                drop(callbacks);
                callback(outcome);
            }
        }
    }

    /// Sleeps until the work finishes, for at most `limit`.
    pub fn sleep(&self, limit: Duration) -> Option<&Outcome> {
        let mut guard = self.callbacks.lock();
        self.finished.wait_while_for(&mut guard, |_| self.outcome().is_none(), limit);
        self.outcome()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use std::sync::mpsc;

    #[test]
    fn the_first_outcome_wins_and_reaches_early_and_late_callbacks() {
        let completion = Completion::default();
        let (early, heard) = mpsc::channel();
        let late = early.clone();
        completion.on_finish(move |outcome| early.send(outcome.clone()).unwrap());
        assert_eq!(completion.sleep(Duration::from_millis(1)), None);

        completion.finish(Err(Error::interrupted()));
        completion.finish(Ok(Done::default()));
        completion.on_finish(move |outcome| late.send(outcome.clone()).unwrap());

        assert_eq!(heard.iter().collect::<Vec<_>>(), vec![Err(Error::interrupted()); 2]);
    }
}
