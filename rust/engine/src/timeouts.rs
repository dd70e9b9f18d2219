//! A group's timeout, and the extensions that last until the next call has finished.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Callers use enormous timeouts to mean none, and a deadline must still fit in a clock.
pub const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

fn millis(duration: Duration) -> u64 {
    duration.min(LONGEST).as_millis() as u64
}

#[derive(Default)]
pub struct Timeouts {
    base: AtomicU64,
    extension: AtomicU64,
    /// The part of the extension that no call has claimed yet.
    unclaimed: AtomicU64,
}

/// An extension that ends with the call that holds it.
pub struct Claim(u64);

impl Timeouts {
    pub fn set(&self, timeout: Duration) {
        self.base.store(millis(timeout), Relaxed);
    }

    pub fn extend(&self, by: Duration) {
        self.extension.fetch_add(millis(by), Relaxed);
        self.unclaimed.fetch_add(millis(by), Relaxed);
    }

    #[inline]
    pub fn current(&self) -> Duration {
        Duration::from_millis(self.base.load(Relaxed) + self.extension.load(Relaxed))
    }

    #[inline]
    pub fn has_unclaimed(&self) -> bool {
        self.unclaimed.load(Relaxed) > 0
    }

    #[inline]
    pub fn claim(&self) -> Option<Claim> {
        self.has_unclaimed().then(|| Claim(self.unclaimed.swap(0, Relaxed)))
    }

    pub fn release(&self, claim: Claim) {
        self.extension.fetch_sub(claim.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extension_lasts_until_the_next_call_has_finished() {
        let (timeouts, seconds) = (Timeouts::default(), Duration::from_secs);
        timeouts.set(seconds(1));
        timeouts.extend(seconds(10));
        let first = timeouts.claim().unwrap();
        assert!(timeouts.claim().is_none());
        timeouts.extend(seconds(100));
        assert_eq!(timeouts.current(), seconds(111));
        timeouts.release(first);
        assert_eq!(timeouts.current(), seconds(101));
    }
}
