//! The handle of a call that may still be running.

use crate::epoch::Epoch;
use crate::notifier::Notifier;
use crate::process::interrupted;
use rsccl_core::{
    Completion, DeviceKind, Done, Error, Outcome, Result, Signature, Supervisor, Symptom,
};
use rsccl_gpu::Stream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const INTERRUPT_PERIOD: Duration = Duration::from_millis(20);

pub(crate) enum Progress {
    Host { completion: Arc<Completion>, duration: Option<Arc<OnceLock<Duration>>> },
    Gpu(Arc<rsccl_gpu::Work>),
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
            Progress::Gpu(work) => work.completion(),
        }
    }

    fn on_gpu(&self) -> Option<&rsccl_gpu::Work> {
        match &self.progress {
            Progress::Host { .. } => None,
            Progress::Gpu(work) => Some(work),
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
    pub fn wait(&self, limit: Option<Duration>) -> Result<Done> {
        if let Some(outcome) = self.poll() {
            return outcome.clone();
        }
        self.epoch.check_process()?;
        let start = Instant::now();
        let error = loop {
            let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
            if let Some(outcome) = self.wait_briefly(left.min(INTERRUPT_PERIOD)) {
                return outcome.clone();
            }
            if interrupted() {
                break self.epoch.give_up(Error::interrupted());
            }
            if let Some(limit) = limit.filter(|limit| start.elapsed() >= *limit) {
                let device = if self.is_on_host() { DeviceKind::Cpu } else { DeviceKind::Gpu };
                break self.epoch.member.diagnose(Symptom::stalled(device, self.call, limit));
            }
        };
        while self.wait_briefly(INTERRUPT_PERIOD).is_none() {}
        Err(error)
    }

    fn wait_briefly(&self, limit: Duration) -> Option<&Outcome> {
        match &self.progress {
            Progress::Host { completion, .. } => self.epoch.cpu.wait(completion, limit),
            Progress::Gpu(work) => work.wait(limit),
        }
        self.completion().outcome()
    }

    /// Makes `stream` wait for GPU work, and this thread for any other.
    #[inline]
    pub fn order_before(&self, stream: Stream) -> Result<()> {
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

    /// The streams that run GPU work, once it is on all of them.
    pub fn streams(&self) -> Option<impl Iterator<Item = Stream>> {
        self.on_gpu()?.streams()
    }

    /// How long finished work took, if its group was [timed](crate::Group::enable_timing).
    pub fn duration(&self) -> Option<Duration> {
        match &self.progress {
            Progress::Host { duration, .. } => duration.as_ref()?.get().copied(),
            Progress::Gpu(work) => work.duration(),
        }
    }

    /// Runs `callback` on one of the engine's threads once the work has finished. It may block.
    /// After [`prepare_exit`](crate::prepare_exit), and in a forked child, it is leaked instead.
    pub fn on_finish(&self, callback: impl FnOnce() + Send + 'static) {
        let process = self.epoch.process;
        if !process.is_current() {
            return std::mem::forget(callback);
        }
        let hand_over = if Notifier::is_in_job() { Notifier::run_apart } else { Notifier::post };
        self.completion().on_finish(move |_| hand_over(&process.notifier, Box::new(callback)));
    }
}
