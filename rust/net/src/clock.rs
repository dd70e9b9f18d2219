//! The clock that timeouts run on. It stands still while the process is paused, as when a scheduler
//! suspends a whole job.
//!
//! Nothing tells a process that it was frozen, so a long gap between two readings, by any threads,
//! counts as a pause. Whoever waits on this clock must therefore read it many times a second.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(400);
/// Readings closer than this write nothing, so that threads share the clock's cache line.
const GRAIN: Duration = Duration::from_millis(10);

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
static CLOCK: Clock = Clock::new();

/// The time, less all pauses so far. Compare it only with other readings of this clock.
#[inline]
pub fn now() -> Instant {
    let origin = *ORIGIN;
    origin + CLOCK.read(|| origin.elapsed())
}

/// The time since an earlier [`now`].
#[inline]
pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

/// How long the process has been paused in all.
pub fn paused() -> Duration {
    now();
    Duration::from_nanos(CLOCK.paused.load(SeqCst))
}

/// In nanoseconds. It has no lock, which a paused thread or a forked child could be left holding.
struct Clock {
    paused: AtomicU64,
    latest: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { paused: AtomicU64::new(0), latest: AtomicU64::new(0) }
    }

    #[inline]
    fn read(&self, elapsed: impl Fn() -> Duration) -> Duration {
        loop {
            // In this order, a pause between any two steps is either seen or comes after the
            // reading.
            let paused = self.paused.load(SeqCst);
            let time = (elapsed().as_nanos() as u64).saturating_sub(paused);
            let gap = time.saturating_sub(self.latest.load(SeqCst));
            if gap >= SHORTEST_PAUSE.as_nanos() as u64 {
                let _ = self.paused.compare_exchange(paused, paused + gap, SeqCst, SeqCst);
            } else if self.paused.load(SeqCst) == paused {
                if gap >= GRAIN.as_nanos() as u64 {
                    self.latest.fetch_max(time, SeqCst);
                }
                return Duration::from_nanos(time);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_gaps_are_left_out_and_short_ones_count() {
        let clock = Clock::new();
        let read = |real| clock.read(|| Duration::from_millis(real)).as_millis();
        assert_eq!(
            [300, 600, 60_000, 60_050, 90_000, 90_001].map(read),
            [300, 600, 600, 650, 650, 651]
        );
    }

    #[test]
    fn two_threads_that_notice_one_pause_leave_it_out_once() {
        let (clock, real) = (Clock::new(), Duration::from_secs(60));
        let overtaken = || {
            clock.read(|| real);
            real
        };
        assert_eq!(clock.read(overtaken), Duration::ZERO);
        assert_eq!(clock.paused.load(SeqCst), real.as_nanos() as u64);
    }
}
