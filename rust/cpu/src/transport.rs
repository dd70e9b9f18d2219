use crate::progress::ProgressEngine;
use parking_lot::Mutex;
use rsccl_core::{Completion, Error, Interrupt, Op, Outcome, Rank, Result};
use rsccl_net::tcp::Network;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One rank's end of a group, for host memory. Any thread may use it.
///
/// Operations must have passed [`Op::validate`] and must not [clobber](Op::clobbers_input) their
/// input. The collectives of a batch run in order; its sends and receives all progress together.
/// The first failure goes to the supervisor, and every call from then on gets its error.
pub struct Transport {
    engine: Arc<ProgressEngine>,
    network: Mutex<Option<Network>>,
    description: String,
}

impl Transport {
    pub(crate) fn new(
        engine: Arc<ProgressEngine>,
        network: Option<Network>,
        description: String,
    ) -> Self {
        Self { engine, network: Mutex::new(network), description }
    }

    /// Runs `ops` to their end. Collectives with none queued ahead run on this thread and allocate
    /// nothing, unless they last until `interrupt` must be asked. While it is, the work goes on
    /// without this thread, so it may block or use the transport. An interrupt fails the group.
    ///
    /// # Safety
    /// The buffers are valid, and left alone by others, until this returns.
    #[inline]
    pub unsafe fn run(
        &self,
        ops: &[Op],
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Outcome {
        // SAFETY: the conditions are the same.
        unsafe { self.engine.run(ops, timeout, interrupt) }
    }

    /// Starts `ops` without waiting for any peer. They finish whether or not anyone waits. A
    /// collective's timeout starts when its turn comes, and that of a send or receive when the
    /// completion is [awaited](Completion::mark_awaited).
    ///
    /// # Safety
    /// The buffers are valid, and left alone by others, until the completion has an outcome.
    pub unsafe fn submit(&self, ops: Vec<Op>, timeout: Duration) -> Result<Arc<Completion>> {
        // SAFETY: the conditions are the same.
        unsafe { self.engine.submit(ops, timeout) }
    }

    /// Advances the submitted work on this thread, until `work` has finished or `limit` has passed.
    pub fn wait(&self, work: &Completion, limit: Duration) {
        self.engine.drive_until(limit, || work.outcome().is_some());
    }

    /// The ranks from which unfinished `work` needs something next, in order. They may be waiting
    /// for others in turn.
    pub fn waiting_for(&self, work: &Completion) -> Vec<Rank> {
        self.engine.waiting_for(work)
    }

    /// Fails pending work and later calls with `error`, unless the group has failed already.
    /// A completion's callback must not call this or [`Self::close`].
    pub fn abort(&self, error: Error) {
        self.engine.abort(error);
    }

    /// Gives pending work `grace` to finish, aborts the rest, and frees threads, descriptors and
    /// memory. What this rank has sent still reaches its peers.
    pub fn close(&self, grace: Duration) {
        let start = Instant::now();
        let was_well = self.engine.close(grace);
        if let Some(network) = self.network.lock().take() {
            let linger =
                if was_well { grace.saturating_sub(start.elapsed()) } else { Duration::ZERO };
            network.close(linger);
        }
        self.engine.detach();
    }

    /// Which peers are reached how, and why.
    pub fn describe(&self) -> String {
        self.description.clone()
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.close(Duration::ZERO);
    }
}
