//! How a driver passes the time until there is something to do.

use crate::poll::{Effort, Turn};
use crate::shm::{Doorbell, Topics};
use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The longest sleep while work is pending, and so the precision of deadlines.
pub const SLICE: Duration = Duration::from_millis(20);
/// Polls in a row before the clock is first read: most short waits end within them.
const BLIND_SPINS: u32 = 16;
const SHORT_SPIN: Duration = Duration::from_micros(50);
/// A yield that takes longer than this gave the core to another thread.
const LONE_YIELD: Duration = Duration::from_micros(3);
/// One that takes longer than this gave it to a thread that computes for a whole time slice.
const COSTLY_YIELD: Duration = Duration::from_millis(1);
/// For how many times its length a costly yield is not risked again.
const CAUTION: u32 = 50;

/// Who else wants this thread's core, to judge by its last yield.
#[derive(Clone, Copy)]
enum Contention {
    /// Spinning costs nobody anything.
    Free,
    /// Threads that soon give the core back, such as more ranks than cores. Spinning delays them.
    Brief,
    /// Threads that keep the core. A sleeper gets it back when woken; a yielder does not.
    Heavy { until: Instant },
}

thread_local! {
    static CONTENTION: Cell<Contention> = const { Cell::new(Contention::Free) };
}

/// Whether this process has been in a group with more ranks on this machine than it has cores.
static OVERSUBSCRIBED: AtomicBool = AtomicBool::new(false);

/// Where ranks outnumber cores, the one that is awaited is probably not running.
pub fn note_local_ranks(ranks: usize) {
    if rustix::thread::sched_getaffinity(None).is_ok_and(|cores| ranks > cores.count() as usize) {
        OVERSUBSCRIBED.store(true, Relaxed);
    }
}

pub struct Backoff {
    spins: u32,
    idle_since: Option<Instant>,
    /// How long to spin, and how long to stay awake in all, with nothing to do.
    spin: Duration,
    awake: Duration,
    asleep: bool,
}

impl Backoff {
    /// For a thread that has nothing else to do. Waking costs more than most waits last, and
    /// a peer's one write to a socket can take hundreds of microseconds.
    pub const fn of_caller() -> Self {
        Self::new(Duration::from_micros(500), Duration::from_millis(1))
    }

    /// For a thread that competes with the program's own.
    pub const fn of_worker() -> Self {
        Self::new(SHORT_SPIN, Duration::from_micros(100))
    }

    const fn new(spin: Duration, awake: Duration) -> Self {
        Self { spins: 0, idle_since: None, spin, awake, asleep: false }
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
        doorbell: &Doorbell,
        limit: Duration,
        topics: impl Fn() -> Topics,
        mut poll: impl FnMut(Effort) -> Turn,
    ) -> bool {
        let mut start = None;
        loop {
            let mut turn = poll(Effort::Quick);
            match turn {
                Turn::Finished => return true,
                Turn::Blocked if self.spins_blindly() => continue,
                _ => {}
            }
            let now = Instant::now();
            let left = limit.saturating_sub(now - *start.get_or_insert(now));
            if left.is_zero() || (turn == Turn::Blocked && !self.stays_awake(now)) {
                let listening = doorbell.listen(topics());
                turn = turn.max(poll(Effort::BeforeSleep));
                if turn == Turn::Blocked && !left.is_zero() {
                    listening.sleep(left.min(SLICE));
                }
            }
            if turn == Turn::Moved {
                *self = Self::new(self.spin, self.awake);
            }
            if turn == Turn::Finished || left.is_zero() {
                return turn == Turn::Finished;
            }
        }
    }

    #[inline]
    fn spins_blindly(&mut self) -> bool {
        let spins = self.spins < BLIND_SPINS && !matches!(CONTENTION.get(), Contention::Brief);
        if spins {
            self.spins += 1;
            std::hint::spin_loop();
        }
        spins
    }

    /// Lets a moment pass, unless it is time to sleep.
    fn stays_awake(&mut self, now: Instant) -> bool {
        let idle = now - *self.idle_since.get_or_insert(now);
        let contention = CONTENTION.get();
        // On a contested core, the peer itself may be among those who are waiting for it.
        let spin = match (contention, OVERSUBSCRIBED.load(Relaxed)) {
            (Contention::Free, false) => self.spin,
            (Contention::Free, true) | (Contention::Heavy { .. }, false) => SHORT_SPIN,
            _ => Duration::ZERO,
        };
        match contention {
            _ if self.asleep || idle >= self.awake => self.asleep = true,
            _ if idle < spin => std::hint::spin_loop(),
            Contention::Heavy { until } if now < until => self.asleep = true,
            _ => {
                std::thread::yield_now();
                CONTENTION.set(match now.elapsed() {
                    away if away < LONE_YIELD => Contention::Free,
                    away if away < COSTLY_YIELD => Contention::Brief,
                    away => Contention::Heavy { until: now + away.min(SLICE) * CAUTION },
                });
            }
        }
        !self.asleep
    }
}
