//! The handle of a call that may still be running.

use crate::epoch::Epoch;
use crate::notifier::Queue;
use crate::process::interrupted;
use rsccl_control::Ticket;
use rsccl_core::watch::Scope;
use rsccl_core::{
    Completion, DeviceKind, Done, Error, Outcome, Result, Signature, Supervisor, Symptom,
};
use rsccl_gpu::Stream;
use rsccl_net::clock;
use smallvec::SmallVec;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const INTERRUPT_PERIOD: Duration = Duration::from_millis(20);
/// How long before a wait runs out the other ranks are asked why, so that the error can say.
const ASK_AHEAD: Duration = Duration::from_millis(200);
/// What a comparison gets however short the wait, since running out fails the group.
const SHORTEST_COMPARISON: Duration = Duration::from_secs(1);

/// A call's entries in the control plane's record.
pub(crate) type Tickets = SmallVec<[Ticket; 4]>;

pub(crate) enum Progress {
    Host {
        completion: Arc<Completion>,
        stopwatch: Option<Arc<Stopwatch>>,
        /// Those of its sends and receives.
        transfers: Tickets,
    },
    /// With the stream that the call was given, and the calls that a wait for it compares.
    Gpu(Arc<rsccl_gpu::Work>, Stream, Scope),
}

/// A waiter may see the work finished before its callbacks have run, so either stops it.
pub(crate) struct Stopwatch(Instant, OnceLock<Duration>);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now(), OnceLock::new())
    }

    pub fn stop(&self) -> Duration {
        *self.1.get_or_init(|| self.0.elapsed())
    }
}

/// The work goes on, and finishes, whether or not this handle lives.
pub struct Work {
    epoch: Arc<Epoch>,
    progress: Progress,
    call: Signature,
    sequence: u64,
    timeout: Duration,
}

impl Work {
    pub(crate) fn new(
        epoch: Arc<Epoch>,
        progress: Progress,
        call: Signature,
        sequence: u64,
        timeout: Duration,
    ) -> Self {
        Self { epoch, progress, call, sequence, timeout }
    }

    pub(crate) fn completion(&self) -> &Completion {
        match &self.progress {
            Progress::Host { completion, .. } => completion,
            Progress::Gpu(work, ..) => work.completion(),
        }
    }

    fn on_gpu(&self) -> Option<&rsccl_gpu::Work> {
        match &self.progress {
            Progress::Host { .. } => None,
            Progress::Gpu(work, ..) => Some(work),
        }
    }

    /// Whether the work runs on the CPU.
    pub fn is_on_host(&self) -> bool {
        self.on_gpu().is_none()
    }

    /// The group's [sequence number](crate::Group::sequence_number) just after this call.
    pub fn sequence_number(&self) -> u64 {
        self.sequence
    }

    /// The timeout that the call was given.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The outcome, once the work has finished.
    pub fn poll(&self) -> Option<&Outcome> {
        match self.on_gpu() {
            Some(work) if self.epoch.process.is_current() => work.poll(),
            _ => self.completion().outcome(),
        }
    }

    /// Blocks this thread until the work has finished. Running out of `limit`, or an interrupt,
    /// fails the group, so that no error leaves work behind that could still write its buffers.
    ///
    /// GPU work that succeeds has also been compared with the other ranks' calls.
    pub fn wait(&self, limit: Option<Duration>) -> Result<Done> {
        let error =
            match self.wait_within(limit.unwrap_or(Duration::MAX), || self.start_timeout())? {
                Some(outcome) => return self.compared(outcome.clone()?, limit),
                None => {
                    let device = if self.is_on_host() { DeviceKind::Cpu } else { DeviceKind::Gpu };
                    let after = limit.unwrap_or_default();
                    self.epoch.member.diagnose(Symptom::stalled(device, self.call, after))
                }
            };
        Err(self.after_failure(error))
    }

    /// As [`wait`](Self::wait), except that running out of `limit` fails nothing. The work then goes
    /// on, and may still use its buffers.
    pub fn wait_for(&self, limit: Duration) -> Result<Done> {
        let (member, start) = (&self.epoch.member, clock::now());
        let now_and_then = || {
            self.record_wait(true);
            if limit >= ASK_AHEAD && limit.saturating_sub(clock::since(start)) < ASK_AHEAD {
                member.ask_why();
            }
        };
        let outcome = self.wait_within(limit, now_and_then)?;
        outcome.map(|it| self.compared(it.clone()?, None)).unwrap_or_else(|| {
            self.record_wait(self.completion().is_awaited());
            let late = self.is_on_host().then(|| self.epoch.cpu.waiting_for(self.completion()));
            Err(member.still_waiting(self.call, limit, &late.unwrap_or_default()))
        })
    }

    /// Starts the timeout of a send or receive on the CPU, as [`wait`](Self::wait) does. Until then it
    /// may stay posted for any time.
    pub fn start_timeout(&self) {
        if self.epoch.process.is_current() {
            self.completion().mark_awaited();
            self.record_wait(true);
        }
    }

    /// Gives `done` back unless the ranks turn out to have made different GPU calls.
    #[inline]
    fn compared(&self, done: Done, limit: Option<Duration>) -> Result<Done> {
        // A captured call has not run, and other ranks may capture theirs later.
        if let Progress::Gpu(work, _, scope) = &self.progress
            && !work.is_captured()
        {
            let limit = limit.map_or(self.timeout, |it| it.min(self.timeout));
            self.epoch.compare(*scope, self.call, limit.max(SHORTEST_COMPARISON))?;
        }
        Ok(done)
    }

    fn record_wait(&self, is_awaited: bool) {
        if let Progress::Host { transfers, .. } = &self.progress {
            transfers.iter().for_each(|ticket| self.epoch.member.set_awaited(*ticket, is_awaited));
        }
    }

    /// The outcome, unless `limit` passes first. A short wait never gets to `now_and_then`.
    #[inline]
    fn wait_within(&self, limit: Duration, now_and_then: impl Fn()) -> Result<Option<&Outcome>> {
        if let Some(outcome) = self.poll() {
            return Ok(Some(outcome));
        }
        self.epoch.check_process()?;
        let start = clock::now();
        loop {
            let left = limit.saturating_sub(clock::since(start));
            let outcome = self.wait_briefly(left.min(INTERRUPT_PERIOD));
            if outcome.is_some() || left.is_zero() {
                return Ok(outcome);
            }
            now_and_then();
            if interrupted() {
                return Err(self.after_failure(self.epoch.give_up(Error::interrupted())));
            }
        }
    }

    /// Gives `error` back once the failed work has let go of its buffers.
    fn after_failure(&self, error: Error) -> Error {
        while self.wait_briefly(INTERRUPT_PERIOD).is_none() {}
        error
    }

    fn wait_briefly(&self, limit: Duration) -> Option<&Outcome> {
        match &self.progress {
            Progress::Host { completion, .. } => self.epoch.cpu.wait(completion, limit),
            Progress::Gpu(work, ..) => work.wait(limit),
        }
        self.completion().outcome()
    }

    /// Puts what is queued on `stream` from now on after the work.
    ///
    /// Any number can pose as a stream. So only a default stream, or the one that the call was given,
    /// is made to wait. For another this thread waits; [`order_stream`](Self::order_stream) avoids that.
    pub fn order_before(&self, stream: Stream) -> Result<()> {
        // The driver's names for the default streams are 0, 1 and 2.
        match &self.progress {
            // SAFETY: the caller of `Group::enqueue` has vouched for the given stream.
            Progress::Gpu(_, given, _) if stream == *given || stream.0 <= 2 => unsafe {
                self.order_stream(stream)
            },
            Progress::Gpu(work, ..) if work.is_captured() => Err(Error::invalid(
                "only `order_stream` can make another stream wait for a captured call",
            )),
            _ => self.wait(None).map(drop),
        }
    }

    /// Makes `stream` wait for GPU work, and this thread for any other.
    ///
    /// # Safety
    /// For GPU work, `stream` is a live `CUstream`.
    #[inline]
    pub unsafe fn order_stream(&self, stream: Stream) -> Result<()> {
        let Some(work) = self.on_gpu() else { return self.wait(None).map(drop) };
        self.epoch.check_process()?;
        if self.epoch.lasting.policy.blocking_wait {
            self.wait(None)?;
        }
        work.order_before(stream, &interrupted).map_err(|error| self.epoch.note_interrupt(error))
    }

    /// The stream that runs GPU work, if the work is the last thing queued there.
    pub fn own_stream(&self) -> Result<Option<Stream>> {
        let Some(work) = self.on_gpu() else { return Ok(None) };
        self.epoch.check_process()?;
        work.own_stream(&interrupted).map_err(|error| self.epoch.note_interrupt(error))
    }

    /// The streams that run GPU work.
    pub fn streams(&self) -> Option<impl Iterator<Item = Stream>> {
        Some(self.on_gpu()?.streams())
    }

    /// How long finished work took, if its group was [timed](crate::Group::enable_timing).
    pub fn duration(&self) -> Option<Duration> {
        match &self.progress {
            Progress::Host { completion, stopwatch, .. } => {
                completion.outcome().and(stopwatch.as_deref()).map(Stopwatch::stop)
            }
            Progress::Gpu(work, ..) => work.duration(),
        }
    }

    /// Runs `callback` on one of the engine's threads once the work has finished. It may block.
    ///
    /// The callbacks of a group's CPU collectives run one at a time, in the order that the work
    /// finished, and so do those of its other work. One that waits for a later one must use a
    /// [`Latch`](crate::Latch). Those that a callback sets up may run beside it.
    ///
    /// After [`prepare_exit`](crate::prepare_exit), and in a forked child, it is leaked instead.
    pub fn on_finish(&self, callback: impl FnOnce() + Send + 'static) {
        let process = self.epoch.process;
        if !process.is_current() {
            return std::mem::forget(callback);
        }
        process.notifier.post_after(self.completion(), self.queue(), Box::new(callback));
    }

    /// As [`on_finish`](Self::on_finish), for a job that calls no collective. It holds up no callback.
    pub fn on_finish_aside(&self, job: impl FnOnce() + Send + 'static) {
        let (process, queue) = (self.epoch.process, self.epoch.queues.upkeep);
        if !process.is_current() {
            return std::mem::forget(job);
        }
        process.notifier.post_aside(self.completion(), queue, Box::new(job));
    }

    /// Whether a callback that was set up now, for finished work, would have no other ahead of it.
    pub fn is_next(&self) -> bool {
        let process = self.epoch.process;
        !process.is_current() || process.notifier.is_clear(self.queue())
    }

    fn queue(&self) -> Queue {
        let queues = &self.epoch.queues;
        let is_cpu_collective = self.is_on_host() && !self.call.kind.is_point_to_point();
        if is_cpu_collective { queues.cpu_collectives } else { queues.others }
    }
}
