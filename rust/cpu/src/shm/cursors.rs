//! The bookkeeping of a ring buffer with one writer and one reader.

use super::sync::AtomicU64;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A count of bytes, on cache lines of its own.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Counter(AtomicU64);

/// The writer's or the reader's position. Each end advances its own counter and watches the other.
pub struct Cursor {
    capacity: usize,
    /// How far this end may be ahead of the other: the capacity for the writer, else nothing.
    lead: u64,
    position: u64,
    limit: u64,
}

impl Cursor {
    pub fn writer(capacity: usize) -> Self {
        Self { capacity, lead: capacity as u64, position: 0, limit: capacity as u64 }
    }

    pub fn reader(capacity: usize) -> Self {
        Self { capacity, lead: 0, position: 0, limit: 0 }
    }

    /// Takes the next stretch of the buffer, of at most `wanted` bytes. It is empty if the other
    /// end has to move first.
    #[inline]
    pub fn take(&mut self, other: &Counter, wanted: usize) -> Range<usize> {
        if self.limit.wrapping_sub(self.position) < wanted as u64 {
            self.limit = other.0.load(Acquire).wrapping_add(self.lead);
        }
        let start = (self.position % self.capacity as u64) as usize;
        let ready = self.limit.wrapping_sub(self.position).min((self.capacity - start) as u64);
        let len = wanted.min(ready as usize);
        self.position += len as u64;
        start..start + len
    }

    /// Hands all that was taken to the other end.
    #[inline]
    pub fn commit(&self, own: &Counter) {
        own.0.store(self.position, Release);
    }
}
