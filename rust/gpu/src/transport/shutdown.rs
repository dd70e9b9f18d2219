//! How a group's GPU work is watched and ended.

use super::routing::Transport;
use crate::channel::teardown::{self, TEARDOWN_LIMIT};
use crate::channel::{Channel, Ending};
use crate::device::{poll_for, poll_until};
use rsccl_core::{Error, ErrorKind, Interrupt, Symptom};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const MARKER_GRACE: Duration = Duration::from_millis(20);
/// How long the other ranks get to hear of a failure.
const NEWS_GRACE: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 100 });

impl Transport {
    /// The watchdog's look at the group. It also ends the work that nobody polls.
    pub fn check(&self, now: Instant) -> Option<Symptom> {
        let channels = self.channels.all();
        let symptom = channels.iter().find_map(|channel| channel.check(now));
        symptom.filter(|_| self.group.failure.get().is_none())
    }

    /// Waits for the work in flight: for as long as it takes where `patient` and a stream of the
    /// caller's relies on it, else for `grace`. Says whether all of it finished.
    pub fn settle(&self, grace: Duration, patient: bool, interrupt: Interrupt) -> bool {
        self.pairs.leave();
        let channels = self.channels.all();
        let has_failed = || self.group.failure.get().is_some();
        let all = |is_done: &dyn Fn(&Channel) -> bool| {
            has_failed() || channels.iter().all(|c| c.retire().is_err() || is_done(c))
        };
        let is_idle = |channel: &Channel| channel.in_flight.is_empty();
        let kept_promises = || !patient || all(&|channel| !channel.in_flight.any_promised());
        poll_until(Duration::MAX, interrupt, kept_promises).is_ok()
            && poll_for(grace, || all(&is_idle))
            && channels.iter().all(|channel| is_idle(channel))
    }

    /// Frees the communicators of a group that has [settled](Self::settle). Those that a CUDA graph
    /// captured go when the graph does.
    pub fn destroy(&self) {
        teardown::wait_for(&self.begin_to_destroy(), TEARDOWN_LIMIT);
    }

    /// The same without waiting. Gives the threads that will end by themselves.
    pub fn begin_to_destroy(&self) -> Vec<JoinHandle<()>> {
        let mut threads = Vec::new();
        for channel in self.channels.take_all() {
            let thread = teardown::spawn(&channel, Ending::Destroy);
            threads.extend(thread.filter(|_| !channel.replays.any_graph_lives()));
        }
        threads
    }

    /// Whether no call is in flight and no replay is running, once the marker has had its time.
    pub fn is_idle(&self) -> bool {
        let is_idle =
            |c: &Arc<Channel>| c.retire().is_ok() && c.in_flight.is_empty() && !c.is_busy();
        poll_for(MARKER_GRACE, || self.channels.all().iter().all(is_idle))
    }

    /// Whether a CUDA graph holds one of the group's calls.
    pub fn any_graph_lives(&self) -> bool {
        self.channels.all().iter().any(|channel| channel.replays.any_graph_lives())
    }

    /// Refuses calls from now on. Says whether the GPU holds unfinished work, whose results
    /// [`Self::abort`] would leave undefined.
    pub fn fail(&self, error: &Error) -> bool {
        let retire = || {
            for channel in self.channels.all() {
                let entered = channel.member.device.enter_in_background();
                let _ = entered.and_then(|_entered| channel.retire());
            }
        };
        // What has finished by now is good, unless the ranks disagreed about it.
        if error.kind != ErrorKind::Mismatch {
            // The marker's event must first reach the GPU, even behind calls that are long over.
            poll_for(MARKER_GRACE, || {
                retire();
                self.channels.all().iter().all(|channel| !channel.is_busy())
            });
        }
        self.group.failure.get_or_init(|| error.clone());
        retire();
        self.channels.all().iter().any(|channel| channel.is_busy())
    }

    /// Stops a [failed](Self::fail) group's kernels, then gives its work the error.
    pub fn abort(&self) {
        let channels = self.channels.all();
        // A call that is cut short passes undefined values on, and a rank that has not failed yet
        // would take them for its result.
        poll_for(NEWS_GRACE, || channels.iter().all(|channel| !channel.is_busy()));
        let spawn = |channel| teardown::spawn(channel, Ending::Abort);
        // Nobody waits for the threads: NCCL frees only once the caller's graphs are gone.
        drop(channels.iter().map(spawn).collect::<Vec<_>>());
        let have_ended = || channels.iter().all(|c| c.retire().is_err() || !c.is_busy());
        if !poll_for(TEARDOWN_LIMIT, have_ended) {
            tracing::error!(
                "a failed group's GPU work has not ended {TEARDOWN_LIMIT:?} after it was aborted, \
                 so later work on that GPU may hang"
            );
        }
        self.abandon();
    }

    /// Gives a [failed](Self::fail) group's work the error, whatever its kernels are doing.
    pub fn abandon(&self) {
        for channel in self.channels.all() {
            channel.complete(channel.in_flight.take_all());
        }
    }
}
