//! How a group ends: by failing, by being aborted, or by being closed.

use crate::group::{Group, State};
use crate::process::interrupted;
use crate::settings::StuckWork;
use parking_lot::Mutex;
use rsccl_core::{Error, ErrorKind, Supervisor, Symptom};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

/// How long closing waits for work that nobody has waited for.
const CLOSING_GRACE: Duration = Duration::from_secs(1);
/// How long kernels get to finish by themselves, and the other ranks to hear of the failure,
/// before the process ends.
const LAST_WORDS: Duration = Duration::from_millis(250);
const REPLAY_POLL: Duration = Duration::from_millis(50);

pub(crate) type AbortHooks = Mutex<BTreeMap<i64, Arc<dyn Fn() + Send + Sync>>>;

/// Those who must let go of the group's NCCL communicators before these are freed.
#[derive(Default)]
pub(crate) struct Borrowers(Mutex<Vec<Box<dyn FnOnce() + Send>>>);

impl Borrowers {
    /// The lock is held throughout, so a second caller returns only once all have let go.
    fn recall(&self) {
        self.0.lock().drain(..).for_each(|let_go| let_go());
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closing {
    /// GPU work that a stream already relies on runs to its end: a program may finish with a
    /// collective that a slower rank has yet to reach.
    Destroy,
    /// The operating system frees the rest, and sooner.
    Exit,
}

impl Group {
    /// Leaves the group and frees what it holds. Work that is still pending a second later fails.
    pub fn close(&self) {
        if self.state.process.is_current() {
            self.state.close(Closing::Destroy);
        }
    }

    /// Fails the group on every rank, without waiting for pending work.
    pub fn abort(&self) {
        let state = &self.state;
        // A closing group is not spared: another thread may be waiting in `close`.
        if state.process.is_current() && self.failure().is_none() {
            let rank = state.membership.rank;
            state.give_up(Error::new(ErrorKind::Aborted, format!("rank {rank} aborted the group")));
        }
        self.close();
    }

    /// Calls `hook` on another thread when the group fails, before its GPU work is stopped.
    pub fn add_abort_hook(&self, id: i64, hook: impl Fn() + Send + Sync + 'static) {
        self.state.abort_hooks.lock().insert(id, Arc::new(hook));
    }

    pub fn remove_abort_hook(&self, id: i64) {
        self.state.abort_hooks.lock().remove(&id);
    }

    /// Calls `hook` once, however the group ends, before the communicators that
    /// [`connect_gpu`](Self::connect_gpu) gave out are freed. It must not call into the group.
    pub fn before_gpu_release(&self, hook: impl FnOnce() + Send + 'static) {
        self.state.borrowers.0.lock().push(Box::new(hook));
        if !self.is_usable() {
            self.state.borrowers.recall();
        }
    }
}

impl State {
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
            let hooks: Vec<_> = self.abort_hooks.lock().values().cloned().collect();
            hooks.iter().for_each(|hook| hook());
            if self.gpu.device().is_some() {
                // GPU calls return before they run, so there may be no later one to raise it.
                tracing::error!("{error}");
            }
        }
        self.gpu.fail(error);
        self.borrowers.recall();
        match self.policy.stuck_work {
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

    fn end_process_if_stuck(&self, error: &Error) {
        let is_stuck = || self.gpu.fail(error) && !self.is_given_up.load(Acquire);
        if self.policy.stuck_work == StuckWork::EndProcess && is_stuck() {
            std::thread::sleep(LAST_WORDS);
            if is_stuck() {
                end_process(error);
            }
        }
    }

    pub fn close(&self, closing: Closing) {
        if self.is_closed.swap(true, AcqRel) {
            return;
        }
        let is_patient = closing == Closing::Destroy;
        let is_sound = || self.member.failure().is_none();
        let is_settled = is_sound() && self.gpu.settle(CLOSING_GRACE, is_patient, &interrupted);
        self.cpu.close(CLOSING_GRACE);
        self.member.leave();
        self.abort_hooks.lock().clear();
        self.borrowers.recall();
        if !(is_settled && is_sound()) {
            if let Some(failure) = self.member.failure() {
                self.end_process_if_stuck(failure);
            }
            let pending =
                || Error::new(ErrorKind::Aborted, "the group was destroyed with work pending");
            self.is_given_up.store(true, Release);
            self.gpu.fail(&self.member.failure().cloned().unwrap_or_else(pending));
            self.gpu.abort();
        } else if closing != Closing::Exit {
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
