//! The calls of one channel that the GPU has not finished, oldest first.

use super::work::Work;
use crate::device::Pooled;
use crate::sys::{Cuda, Event, Stream};
use parking_lot::Mutex;
use rsccl_core::{DeviceKind, Result, Signature, Symptom};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

/// The journal's numbers for the operations of one call.
pub type Receipts = SmallVec<[u64; 2]>;

pub enum End {
    /// The device's marker has yet to record an event behind the call.
    Unmarked,
    Marked(Arc<Pooled<Event>>),
    /// A sub-work of this work.
    Work(Arc<Work>, usize),
}

impl End {
    pub fn event(&self) -> Option<Event> {
        match self {
            Self::Unmarked => None,
            Self::Marked(event) => Some(event.get()),
            Self::Work(work, index) => Some(work.parts[*index].end.get()),
        }
    }
}

pub struct Pending {
    pub end: End,
    pub stream: Stream,
    pub signature: Signature,
    pub timeout: Duration,
    pub receipts: Receipts,
}

#[derive(Default)]
struct Queue {
    calls: VecDeque<Pending>,
    removed: u64,
    /// When the watchdog first saw the oldest call at the front. Its timeout runs from then.
    front_since: Option<Instant>,
}

/// A call is added before it is launched, so that a launch that blocks times out too.
#[derive(Default)]
pub struct InFlight {
    queue: Mutex<Queue>,
    launched: AtomicU64,
    /// How many had been launched with the last unmarked one, and at the last marking.
    last_unmarked: AtomicU64,
    marked: AtomicU64,
    /// Keeps the front still while its events are queried, without holding up new calls.
    removing: Mutex<()>,
}

impl InFlight {
    #[inline]
    pub fn add(&self, call: Pending) {
        self.queue.lock().calls.push_back(call);
    }

    /// The oldest call that was not launched has been. One thread at a time calls this.
    #[inline]
    pub fn note_launch(&self, is_unmarked: bool) {
        let launched = self.launched.load(Relaxed) + 1;
        self.launched.store(launched, Release);
        if is_unmarked {
            self.last_unmarked.store(launched, Release);
        }
    }

    pub fn launched(&self) -> u64 {
        self.launched.load(Acquire)
    }

    /// How many calls have ended.
    pub fn removed(&self) -> u64 {
        self.queue.lock().removed
    }

    pub fn is_empty(&self) -> bool {
        self.queue.lock().calls.is_empty()
    }

    /// Whether a stream of the caller's waits for one of them.
    pub fn any_promised(&self) -> bool {
        self.queue.lock().calls.iter().any(|call| match &call.end {
            End::Work(work, _) => work.is_promised(),
            _ => true,
        })
    }

    pub fn any_unmarked(&self) -> bool {
        self.marked.load(Relaxed) < self.last_unmarked.load(Acquire)
    }

    /// Gives the launched calls that have no event the one that `record` puts behind them.
    pub fn mark(&self, record: impl FnOnce() -> Result<Pooled<Event>>) -> Result<()> {
        if !self.any_unmarked() {
            return Ok(());
        }
        let launched = self.launched();
        let event = Arc::new(record()?);
        let Queue { calls, removed, .. } = &mut *self.queue.lock();
        let place = |number: u64| number.saturating_sub(*removed) as usize;
        let first = place(self.marked.fetch_max(launched, Relaxed));
        for call in calls.iter_mut().take(place(launched)).skip(first) {
            if matches!(call.end, End::Unmarked) {
                call.end = End::Marked(event.clone());
            }
        }
        Ok(())
    }

    /// Removes the calls at the front that the GPU has finished.
    pub fn take_finished(&self, cuda: &dyn Cuda) -> Result<Vec<Pending>> {
        let _removing = self.removing.lock();
        let marks: Vec<_> = {
            let queue = self.queue.lock();
            let launched = self.launched().saturating_sub(queue.removed) as usize;
            let calls = queue.calls.iter().take(launched);
            calls.map_while(|call| Some((call.stream, call.end.event()?))).collect()
        };
        let mut finished = 0;
        // A stream finishes in order, so its newest event usually answers for thousands.
        for run in marks.chunk_by(|a, b| a.0 == b.0) {
            if !cuda.is_reached(run[run.len() - 1].1)? {
                finished += run.partition_point(|(_, end)| cuda.is_reached(*end) == Ok(true));
                break;
            }
            finished += run.len();
        }
        Ok(self.take(finished))
    }

    pub fn take_all(&self) -> Vec<Pending> {
        let _removing = self.removing.lock();
        self.take(usize::MAX)
    }

    fn take(&self, most: usize) -> Vec<Pending> {
        let mut queue = self.queue.lock();
        let count = most.min(queue.calls.len());
        if count > 0 {
            queue.removed += count as u64;
            queue.front_since = None;
        }
        queue.calls.drain(..count).collect()
    }

    pub fn overdue(&self, now: Instant) -> Option<Symptom> {
        let Queue { calls, front_since, .. } = &mut *self.queue.lock();
        let front = calls.front()?;
        let waited = now.saturating_duration_since(*front_since.get_or_insert(now));
        (waited >= front.timeout)
            .then(|| Symptom::stalled(DeviceKind::Gpu, front.signature, front.timeout))
    }
}
