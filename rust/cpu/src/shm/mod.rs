//! Shared memory: how it is made and handed round, and the protocols that run on it.

mod bell;
mod cursors;
mod handover;
mod mapping;
mod ring;
mod rounds;
mod sync;

pub use bell::{Bell, Topics};
pub use handover::Offer;
pub use mapping::Mapping;
pub use ring::Ring;
pub use rounds::{Flag, Rounds};

use rsccl_core::schedule::Layout;
use std::ops::Deref;
use std::sync::Arc;

/// An island's segments as this rank maps them. Whoever uses their addresses holds on to this.
pub struct Island {
    pub layout: Layout,
    pub me: usize,
    pub _mappings: Vec<Mapping>,
}

impl Rounds for Island {
    fn members(&self) -> usize {
        self.layout.segments.len()
    }

    #[inline]
    fn flag(&self, member: usize, round: u64) -> &Flag {
        // SAFETY: the layout keeps an aligned place for it in memory that `self` keeps mapped.
        unsafe { &*(self.layout.note(member, round) as *const Flag) }
    }

    #[inline]
    fn bell(&self, member: usize) -> &Bell {
        // SAFETY: as above.
        unsafe { &*(self.layout.bell(member) as *const Bell) }
    }
}

/// This rank's bell, in a mapping of its own that can outlast the island's.
#[derive(Clone)]
pub struct OwnBell(Arc<Mapping>);

impl OwnBell {
    /// `mapping` starts with the bell.
    pub fn new(mapping: Mapping) -> Self {
        Self(Arc::new(mapping))
    }

    /// Lets go of the shared memory. From now on only this process can ring.
    pub fn detach(&self) {
        self.0.make_private();
    }
}

impl Deref for OwnBell {
    type Target = Bell;

    fn deref(&self) -> &Bell {
        // SAFETY: the mapping is aligned, lives as long as `self`, and any bits make a bell.
        unsafe { &*(self.0.addr() as *const Bell) }
    }
}
