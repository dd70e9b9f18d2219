//! How an epoch ends: by failing, by being aborted, or by being closed.

use crate::epoch::Epoch;
use crate::process::{Closing, Open, interrupted};
use crate::settings::StuckWork;
use rsccl_core::{Error, ErrorKind, Supervisor, Symptom};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

/// How long closing waits for work that nobody has waited for.
const CLOSING_GRACE: Duration = Duration::from_secs(1);
/// How long kernels get to finish by themselves, and the other ranks to hear of the failure,
/// before the process ends.
const LAST_WORDS: Duration = Duration::from_millis(250);
const REPLAY_POLL: Duration = Duration::from_millis(50);

impl Epoch {
    /// Fails the group at the caller's own wish.
    pub fn give_up(&self, error: Error) -> Error {
        self.is_given_up.store(true, Release);
        self.member.diagnose(Symptom::Known(error))
    }

    /// Runs once, when the group has failed, on a thread that must not be held up.
    pub fn stop_transports(self: Arc<Self>, error: &Error) {
        self.cpu.abort(error.clone());
        let (notifier, error) = (&self.process.notifier, error.clone());
        notifier.run_apart(Box::new(move || self.stop_gpu(&error)));
    }

    fn stop_gpu(&self, error: &Error) {
        let is_expected = self.is_given_up.load(Acquire) || error.kind == ErrorKind::Interrupted;
        if !is_expected {
            let hooks: Vec<_> = self.lasting.abort_hooks.lock().values().cloned().collect();
            hooks.into_iter().for_each(|hook| self.process.notifier.call(move || hook()));
            if self.gpu.device().is_some() {
                // GPU calls return before they run, so there may be no later one to raise it.
                tracing::error!("{error}");
            }
        }
        self.gpu.fail(error);
        self.borrowers.recall();
        match self.stuck_work() {
            StuckWork::Leave if !self.is_given_up.load(Acquire) => return self.gpu.abandon(),
            // An aborted link would let a graph replay with its collectives left out, so it stays
            // until no graph can use it.
            StuckWork::EndProcess => loop {
                self.end_process_if_stuck(error);
                if self.is_given_up.load(Acquire) || !self.gpu.any_graph_lives() {
                    break;
                }
                self.gpu.abandon();
                std::thread::sleep(REPLAY_POLL);
            },
            _ => {}
        }
        self.gpu.abort();
    }

    fn stuck_work(&self) -> StuckWork {
        let is_recoverable = self.lasting.is_recoverable.load(Acquire);
        if is_recoverable { StuckWork::Abort } else { self.lasting.policy.stuck_work }
    }

    fn end_process_if_stuck(&self, error: &Error) {
        let is_stuck = || self.gpu.fail(error) && !self.is_given_up.load(Acquire);
        if self.stuck_work() == StuckWork::EndProcess && is_stuck() {
            std::thread::sleep(LAST_WORDS);
            if is_stuck() {
                end_process(error);
            }
        }
    }
}

impl Open for Epoch {
    fn close(&self, closing: Closing) {
        if !self.is_closed.swap(true, AcqRel) {
            self.free(closing);
        }
        if closing != Closing::Replace {
            self.lasting.is_destroyed.store(true, Release);
            self.lasting.abort_hooks.lock().clear();
            let presence = self.presence.lock().take();
            drop(presence);
        }
    }
}

impl Epoch {
    fn free(&self, closing: Closing) {
        let is_patient = closing != Closing::Exit;
        let is_sound = || self.member.failure().is_none();
        let is_settled = is_sound() && self.gpu.settle(CLOSING_GRACE, is_patient, &interrupted);
        self.cpu.close(CLOSING_GRACE);
        self.member.leave();
        self.borrowers.recall();
        if !(is_settled && is_sound()) || closing == Closing::Discard {
            if let Some(failure) = self.member.failure() {
                self.end_process_if_stuck(failure);
            }
            let pending =
                || Error::new(ErrorKind::Aborted, "the group was destroyed with work pending");
            self.is_given_up.store(true, Release);
            self.gpu.fail(&self.member.failure().cloned().unwrap_or_else(pending));
            self.gpu.abort();
        } else if closing == Closing::Replace {
            // NCCL takes most of a second, which the next epoch need not wait for.
            self.gpu.begin_to_destroy();
        } else if closing == Closing::Destroy {
            self.gpu.destroy();
        }
    }
}

fn end_process(error: &Error) -> ! {
    if error.kind == ErrorKind::Interrupted {
        tracing::error!("{error}");
    }
    tracing::error!(
        "ending the process, because GPU work is stuck and its results cannot be trusted; \
         set TORCH_NCCL_ASYNC_ERROR_HANDLING=2 to get an exception instead"
    );
    // SAFETY: `_exit` has no preconditions. Exit handlers would wait for the stuck GPU.
    unsafe { libc::_exit(1) }
}
