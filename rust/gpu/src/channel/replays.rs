//! Watches calls that CUDA graphs replay, which never pass through rsccl again.
//!
//! A captured call writes its number to a word of host memory when it starts, and zero when it ends.
//! The watchdog marks the number that it sees. Any later write clears the mark, so a mark that
//! survives means that one and the same replay is still running. rsccl's own kernels make the
//! two writes themselves, and only when they have waited long.
//!
//! Each stream of each graph has its own word, because one call's end must not hide another's start.

use crate::device::{Device, Pooled};
use crate::link::Beacon;
use crate::sys::Stream;
use parking_lot::Mutex;
use rsccl_core::{DeviceKind, Result, Signature, Symptom};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A call with its timeout.
type Timed = (Signature, Duration);

const SEEN: u32 = 1 << 31;

/// The calls that one capture has put on one stream.
struct Branch {
    of: (u64, Stream),
    /// The graph holds a clone.
    word: Arc<Pooled<&'static AtomicU32>>,
    /// The distinct ones, numbered from one.
    calls: Vec<Timed>,
    seen_at: Option<Instant>,
}

impl Branch {
    fn overdue(&mut self, now: Instant) -> Option<Symptom> {
        let word = self.word.get();
        let value = Some(word.load(Relaxed)).filter(|value| *value != 0)?;
        if value & SEEN == 0 {
            let _ = word.compare_exchange(value, value | SEEN, Relaxed, Relaxed);
            self.seen_at = Some(now);
        }
        let &(call, timeout) = self.calls.get((value & !SEEN) as usize - 1)?;
        (now.saturating_duration_since(self.seen_at?) >= timeout)
            .then(|| Symptom::stalled(DeviceKind::Gpu, call, timeout))
    }
}

pub struct Replays {
    device: &'static Device,
    branches: Mutex<Vec<Branch>>,
    /// The call that is being captured, and when the watchdog first saw it.
    capturing: Mutex<Option<(Timed, Option<Instant>)>>,
    /// Each graph holds a clone.
    graphs: Arc<()>,
}

impl Replays {
    pub fn new(device: &'static Device) -> Self {
        Self {
            device,
            branches: Mutex::default(),
            capturing: Mutex::default(),
            graphs: Arc::default(),
        }
    }

    /// Notes that `stream`'s graph holds `call`.
    pub fn enrol(&self, capture: u64, stream: Stream, call: Timed) -> Result<Beacon> {
        let is_this = |branch: &Branch| branch.of == (capture, stream);
        // The watchdog must not wait for the lock behind a call to the driver.
        if !self.branches.lock().iter().any(is_this) {
            let word = Arc::new(self.device.word()?);
            word.get().store(0, Relaxed);
            self.device.cuda.tie_to_graph(stream, Box::new((word.clone(), self.graphs.clone())))?;
            let mut branches = self.branches.lock();
            branches.retain(|branch| Arc::strong_count(&branch.word) > 1);
            branches.push(Branch { of: (capture, stream), word, calls: Vec::new(), seen_at: None });
        }
        let mut branches = self.branches.lock();
        let Branch { word, calls, .. } = branches.iter_mut().find(|it| is_this(it)).expect("added");
        let index = calls.iter().position(|known| *known == call).unwrap_or_else(|| {
            calls.push(call);
            calls.len() - 1
        });
        Ok(Beacon { word: word.get().as_ptr() as usize, number: index as u32 + 1 })
    }

    /// Times `capture`, since NCCL blocks in a call that it must first connect for.
    pub fn while_capturing(&self, call: Timed, capture: impl FnOnce() -> Result<()>) -> Result<()> {
        *self.capturing.lock() = Some((call, None));
        let captured = capture();
        *self.capturing.lock() = None;
        captured
    }

    pub fn overdue_capture(&self, now: Instant) -> Option<Symptom> {
        let mut capturing = self.capturing.lock();
        let ((call, timeout), since) = capturing.as_mut()?;
        (now.saturating_duration_since(*since.get_or_insert(now)) >= *timeout)
            .then(|| Symptom::stalled(DeviceKind::Gpu, *call, *timeout))
    }

    /// Captures `launch` between the two writes.
    pub fn bracket(
        &self,
        stream: Stream,
        Beacon { word, number }: Beacon,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.device.cuda.write_word(stream, word, number)?;
        launch()?;
        self.device.cuda.write_word(stream, word, 0)
    }

    #[inline]
    pub fn any_graph_lives(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    pub fn is_running(&self) -> bool {
        self.branches.lock().iter().any(|branch| branch.word.get().load(Relaxed) != 0)
    }

    pub fn overdue(&self, now: Instant) -> Option<Symptom> {
        self.branches.lock().iter_mut().filter_map(|branch| branch.overdue(now)).next()
    }
}
