//! How a rank sleeps and is woken. Ringing costs no system call unless someone is asleep.

use super::sync::{AtomicU32, fence, futex_wait, futex_wake};
use std::num::NonZeroU32;
use std::ops::BitOr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

/// What a sleeper wants to hear about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topics(pub NonZeroU32);

impl Topics {
    pub const COLLECTIVES: Self = Self(NonZeroU32::new(1).unwrap());
    pub const TRANSFERS: Self = Self(NonZeroU32::new(2).unwrap());
    /// Another thread of this rank has added, finished or failed work.
    pub const LOCAL: Self = Self(NonZeroU32::new(4).unwrap());
}

impl BitOr for Topics {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    rings: AtomicU32,
    wanted: AtomicU32,
}

/// The right to sleep, if a last look finds nothing to do.
pub struct Listening<'a> {
    doorbell: &'a Doorbell,
    topics: Topics,
    rings: u32,
}

impl Doorbell {
    /// Whatever changes too late for the caller's next look will end its sleep.
    pub fn listen(&self, topics: Topics) -> Listening<'_> {
        let rings = self.rings.load(Acquire);
        self.wanted.fetch_or(topics.0.get(), Release);
        fence(SeqCst);
        Listening { doorbell: self, topics, rings }
    }

    /// Announces a change that the caller has made or seen.
    #[inline]
    pub fn ring(&self, topics: Topics) {
        Self::ring_all([self], topics);
    }

    #[inline]
    pub fn ring_all<'a>(doorbells: impl IntoIterator<Item = &'a Self>, topics: Topics) {
        fence(SeqCst);
        for doorbell in doorbells {
            if doorbell.wanted.load(Relaxed) & topics.0.get() != 0 {
                doorbell.wake(topics);
            }
        }
    }

    #[cold]
    fn wake(&self, topics: Topics) {
        if self.wanted.fetch_and(!topics.0.get(), Acquire) & topics.0.get() != 0 {
            self.rings.fetch_add(1, Release);
            futex_wake(&self.rings, topics.0);
        }
    }
}

impl Listening<'_> {
    pub fn sleep(self, limit: Duration) {
        futex_wait(&self.doorbell.rings, self.rings, self.topics.0, limit);
    }
}
