//! The primitives under the shared-memory protocols. `tests/loom.rs` puts a model in their place.

use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};
use std::num::NonZeroU32;
use std::time::Duration;

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// Sleeps if `word` holds `expected`, until a wake that shares one of `bits`, or for `limit`.
pub fn futex_wait(word: &AtomicU32, expected: u32, bits: NonZeroU32, limit: Duration) {
    let deadline = Timespec::try_from(limit).ok().map(|t| clock_gettime(ClockId::Monotonic) + t);
    // Whatever ends the wait, the caller looks again.
    let _ = futex::wait_bitset(word, futex::Flags::empty(), expected, deadline.as_ref(), bits);
}

pub fn futex_wake(word: &AtomicU32, bits: NonZeroU32) {
    let _ = futex::wake_bitset(word, futex::Flags::empty(), i32::MAX as u32, bits);
}
