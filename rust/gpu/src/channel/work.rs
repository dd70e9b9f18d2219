//! The handle of an asynchronous call.

use super::context::ChannelStream;
use crate::device::{Device, Pooled, poll_for, poll_until};
use crate::sys::{Event, Stream};
use rsccl_core::{Completion, Done, Error, Interrupt, Outcome, Result};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::Duration;

/// The event behind a sub-work.
pub(crate) enum EndEvent {
    Own(Pooled<Event>),
    SharedWithGraph(Arc<Pooled<Event>>),
}

impl EndEvent {
    /// An event for `stream`'s capture, which stays out of the pool while the graph lives. The
    /// driver crashes if another thread records it just as the capture ends.
    #[cold]
    pub fn captured(device: &'static Device, stream: Stream) -> Result<Self> {
        let event = Arc::new(device.event(false)?);
        device.cuda.tie_to_graph(stream, Box::new(event.clone()))?;
        Ok(Self::SharedWithGraph(event))
    }

    #[inline]
    pub fn get(&self) -> Event {
        match self {
            Self::Own(event) => event.get(),
            Self::SharedWithGraph(event) => event.get(),
        }
    }
}

/// The share of a call that runs on one channel. Only a batch of sends and receives has several.
pub(crate) struct SubWork {
    pub channel: Arc<ChannelStream>,
    pub stream: Stream,
    pub start: Option<Pooled<Event>>,
    pub end: EndEvent,
    /// How many launches the channel had made with this one.
    pub launch: AtomicU64,
}

/// A call on a GPU that may still be running.
pub struct Work {
    pub(crate) parts: SmallVec<[SubWork; 1]>,
    parts_left: AtomicUsize,
    /// The capture that the work is part of. It then counts as finished, although it has not run.
    capture: Option<u64>,
    /// A stream of the caller's is set to read the results.
    promised: AtomicBool,
    completion: Completion,
}

impl Work {
    pub(crate) fn new(parts: SmallVec<[SubWork; 1]>, capture: Option<u64>, promised: bool) -> Self {
        let completion = Completion::default();
        if capture.is_some() {
            completion.finish(Ok(Done::default()));
        }
        let (parts_left, promised) = (parts.len().into(), promised.into());
        Self { parts, parts_left, capture, promised, completion }
    }

    /// Where the outcome appears.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Whether the call is part of a CUDA graph.
    pub fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Asks the GPU, without waiting for the watchdog to do so.
    pub fn poll(&self) -> Option<&Outcome> {
        let is_reached = |part: &SubWork| {
            let device = part.channel.device;
            let query =
                || device.enter().and_then(|_entered| device.cuda.is_reached(part.end.get()));
            query() == Ok(true)
        };
        if self.completion.outcome().is_none() && self.parts.iter().all(is_reached) {
            self.settle();
        }
        self.completion.outcome()
    }

    /// Blocks this thread until the work finishes, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        poll_for(limit, || self.poll().is_some());
    }

    /// Notes that a stream of the caller's will read the results, and says whether it has anything
    /// to wait for. This thread waits only for failed work to let go of its buffers.
    #[inline]
    fn promise(&self, interrupt: Interrupt) -> Result<bool> {
        let is_sound = || self.failure().is_none();
        poll_until(Duration::MAX, interrupt, || is_sound() || self.completion.outcome().is_some())?;
        self.promised.store(true, Relaxed);
        match self.completion.outcome() {
            Some(outcome) if !self.is_captured() => outcome.clone().map(|_| false),
            _ => Ok(true),
        }
    }

    /// Makes `stream` wait for the work.
    #[inline]
    pub fn order_before(&self, stream: Stream, interrupt: Interrupt) -> Result<()> {
        if !self.promise(interrupt)? {
            return Ok(());
        }
        let device = self.parts[0].channel.device;
        let _entered = device.enter()?;
        // Once the capture has ended its events mean nothing, and the graph's own stream orders it.
        if self.is_captured() && device.cuda.capture(self.parts[0].stream)? != self.capture {
            return Ok(());
        }
        if stream == Stream::DEFAULT {
            device.marker.flush()?;
        }
        let mut elsewhere = self.parts.iter().filter(|part| part.stream != stream);
        elsewhere.try_for_each(|part| device.cuda.wait(stream, part.end.get()))
    }

    /// The stream that runs the work, if the work is the last thing queued there.
    pub fn own_stream(&self, interrupt: Interrupt) -> Result<Option<Stream>> {
        self.promise(interrupt)?;
        // The caller is about to make some stream wait for this one.
        let device = self.parts[0].channel.device;
        device.enter().and_then(|_entered| device.marker.flush())?;
        Ok(match &self.parts[..] {
            [part] if part.launch.load(Acquire) == part.channel.launches() => Some(part.stream),
            _ => None,
        })
    }

    /// The streams that run the work.
    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        self.parts.iter().map(|part| part.stream)
    }

    /// The time on the GPU of finished work that was submitted with timing on.
    pub fn duration(&self) -> Option<Duration> {
        self.poll().filter(|outcome| outcome.is_ok() && !self.is_captured())?;
        let device = self.parts[0].channel.device;
        let _entered = device.enter().ok()?;
        self.parts.iter().try_fold(Duration::ZERO, |longest, part| {
            let start = part.start.as_ref()?.get();
            let elapsed = device.cuda.milliseconds_between(start, part.end.get()).ok()?;
            Some(longest.max(Duration::from_secs_f32(elapsed.max(0.0) / 1e3)))
        })
    }

    pub(crate) fn is_promised(&self) -> bool {
        self.promised.load(Relaxed)
    }

    /// The GPU is done with one sub-work, whether it ran or was aborted.
    pub(crate) fn part_ended(&self) {
        if self.parts_left.fetch_sub(1, AcqRel) == 1 {
            self.settle();
        }
    }

    /// An aborted kernel ends like any other, so the failure is read after the events were.
    fn settle(&self) {
        self.completion.finish(self.failure().map_or(Ok(Done::default()), |e| Err(e.clone())));
    }

    fn failure(&self) -> Option<&Error> {
        self.parts[0].channel.group.failure.get()
    }
}
