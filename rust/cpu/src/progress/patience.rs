//! How a driver passes the time until there is something to do.

use super::{Effort, Turn};
use crate::shm::{Bell, Topics};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The longest sleep while work is pending, and so the precision of deadlines.
pub const SLICE: Duration = Duration::from_millis(20);
/// Polls in a row without a system call: a few microseconds of them.
const SPINS: u32 = 100;
/// A yield that takes longer than this gave the core to another thread.
const LONE_YIELD: Duration = Duration::from_micros(3);

/// Whether this process has lately had to share its cores. Spinning then only delays the peer.
static CROWDED: AtomicBool = AtomicBool::new(false);

pub struct Patience {
    /// How long to stay awake with nothing to do.
    awake: Duration,
    spins: u32,
    idle_since: Option<Instant>,
    asleep: bool,
}

impl Patience {
    /// For a thread that has nothing else to do. Waking costs more than most waits last.
    pub const fn of_caller() -> Self {
        Self::new(Duration::from_millis(1))
    }

    /// For a thread that competes with the program's own.
    pub const fn of_worker() -> Self {
        Self::new(Duration::from_micros(100))
    }

    const fn new(awake: Duration) -> Self {
        Self { awake, spins: 0, idle_since: None, asleep: false }
    }

    /// Whether it has run out, and nothing has moved since.
    pub fn is_exhausted(&self) -> bool {
        self.asleep
    }

    pub fn exhausted(self, asleep: bool) -> Self {
        Self { asleep, ..self }
    }

    /// Polls until that is finished, which gives `true`, or for about `limit`.
    #[inline]
    pub fn drive(
        &mut self,
        bell: &Bell,
        limit: Duration,
        topics: impl Fn() -> Topics,
        mut poll: impl FnMut(Effort) -> Turn,
    ) -> bool {
        // The clock is not read unless the wait outlasts the spinning.
        let mut start = None;
        loop {
            let mut turn = poll(Effort::Glance);
            match turn {
                Turn::Finished => return true,
                Turn::Blocked if !self.asleep && self.spins < SPINS && !CROWDED.load(Relaxed) => {
                    self.spins += 1;
                    std::hint::spin_loop();
                    continue;
                }
                _ => {}
            }
            let now = Instant::now();
            let left = limit.saturating_sub(now - *start.get_or_insert(now));
            if turn == Turn::Blocked && !self.asleep {
                self.asleep = now - *self.idle_since.get_or_insert(now) >= self.awake;
            }
            if left.is_zero() || (turn == Turn::Blocked && self.asleep) {
                let listening = bell.listen(topics());
                turn = turn.max(poll(Effort::BeforeSleep));
                if turn == Turn::Blocked && !left.is_zero() {
                    listening.sleep(left.min(SLICE));
                }
            } else if turn == Turn::Blocked {
                std::thread::yield_now();
                let crowded = now.elapsed() > LONE_YIELD;
                if crowded != CROWDED.load(Relaxed) {
                    CROWDED.store(crowded, Relaxed);
                }
            }
            if turn == Turn::Moved {
                *self = Self::new(self.awake);
            }
            if turn == Turn::Finished || left.is_zero() {
                return turn == Turn::Finished;
            }
        }
    }
}
