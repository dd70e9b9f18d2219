//! Watches calls that CUDA graphs replay, which never pass through rsccl again.
//!
//! A captured call writes its number to a word of host memory when it starts, and zero when it ends.
//! The watchdog marks the number that it sees. Any later write clears the mark, so a mark that
//! survives means that one and the same replay is still running. rsccl's own kernels make the
//! two writes themselves, and only when they have waited long.

use crate::device::{Device, Pooled};
use crate::sys::Stream;
use parking_lot::Mutex;
use rsccl_core::{DeviceKind, Result, Signature, Symptom};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

const SEEN: u32 = 1 << 31;

#[derive(Default)]
struct Watch {
    /// The distinct captured calls, numbered from one.
    calls: Vec<(Signature, Duration)>,
    seen_at: Option<Instant>,
}

pub struct Replays {
    device: &'static Device,
    word: Pooled<&'static AtomicU32>,
    watch: Mutex<Watch>,
    /// Each graph holds a clone.
    graphs: Arc<()>,
}

impl Replays {
    pub fn new(device: &'static Device) -> Result<Self> {
        let word = device.word()?;
        word.get().store(0, Relaxed);
        Ok(Self { device, word, watch: Mutex::default(), graphs: Arc::default() })
    }

    /// Notes that `stream`'s graph holds `call`, and returns the call's number.
    pub fn enrol(&self, stream: Stream, call: (Signature, Duration)) -> Result<u32> {
        self.device.cuda.tie_to_graph(stream, Box::new(self.graphs.clone()))?;
        let calls = &mut self.watch.lock().calls;
        let index = calls.iter().position(|known| *known == call).unwrap_or_else(|| {
            calls.push(call);
            calls.len() - 1
        });
        Ok(index as u32 + 1)
    }

    /// Captures `launch` between the two writes.
    pub fn bracket(
        &self,
        stream: Stream,
        number: u32,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.device.cuda.write_word(stream, self.word_addr(), number)?;
        launch()?;
        self.device.cuda.write_word(stream, self.word_addr(), 0)
    }

    pub fn word_addr(&self) -> usize {
        self.word.get().as_ptr() as usize
    }

    pub fn any_graph_lives(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    pub fn is_running(&self) -> bool {
        self.word.get().load(Relaxed) != 0
    }

    pub fn overdue(&self, now: Instant) -> Option<Symptom> {
        let word = self.word.get();
        let value = word.load(Relaxed);
        if value == 0 {
            return None;
        }
        let mut watch = self.watch.lock();
        if value & SEEN == 0 {
            let _ = word.compare_exchange(value, value | SEEN, Relaxed, Relaxed);
            watch.seen_at = Some(now);
        }
        let &(call, timeout) = watch.calls.get((value & !SEEN) as usize - 1)?;
        (now.saturating_duration_since(watch.seen_at?) >= timeout)
            .then(|| Symptom::stalled(DeviceKind::Gpu, call, timeout))
    }
}
