//! What the kernels that wait for peers share with the watchdog. Their side is `kernels/waiting.cuh`.

use crate::device::{Device, Pooled};
use parking_lot::Mutex;
use rsccl_core::{Rank, Result};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// In each block of those kernels.
pub const THREADS: usize = 512;

/// The ranks compare their calls on the host too, and that shows both sides. So it gets a head start.
const MISMATCH_GRACE: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 1000 });

/// Where a captured call shows that it is running, and what it writes there.
#[derive(Clone, Copy, Default)]
pub struct Beacon {
    pub word: usize,
    /// Zero outside graphs.
    pub number: u32,
}

/// As `Watch` in `kernels/waiting.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Watch {
    pub abort: usize,
    pub stalled: usize,
    pub mismatched: usize,
    pub call: u32,
}

/// One link's words of host memory.
pub struct Words {
    abort: Pooled<&'static AtomicU32>,
    mismatched: Pooled<&'static AtomicU32>,
    mismatch_seen: Mutex<Option<Instant>>,
}

impl Words {
    pub fn new(device: &'static Device) -> Result<Self> {
        let zero = || device.word().inspect(|word| word.get().store(0, Relaxed));
        Ok(Self { abort: zero()?, mismatched: zero()?, mismatch_seen: Mutex::default() })
    }

    pub fn watch(&self, beacon: Beacon) -> Watch {
        let [abort, mismatched] =
            [&self.abort, &self.mismatched].map(|it| it.get().as_ptr().addr());
        Watch { abort, stalled: beacon.word, mismatched, call: beacon.number }
    }

    /// Ends every wait, now and later.
    pub fn abort(&self) {
        self.abort.get().store(1, Relaxed);
    }

    /// A rank whose flag a kernel has refused.
    pub fn mismatched(&self) -> Option<Rank> {
        let peer = self.mismatched.get().load(Relaxed).checked_sub(1)?;
        let waited = self.mismatch_seen.lock().get_or_insert_with(Instant::now).elapsed();
        (waited >= MISMATCH_GRACE).then_some(peer as Rank)
    }
}
