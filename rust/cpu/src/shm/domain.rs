use super::{Doorbell, Flag, Mapping, Rounds};
use rsccl_core::schedule::Layout;
use std::ops::Deref;
use std::sync::Arc;

/// A domain's segments as this rank maps them. Whoever uses their addresses holds on to this.
pub struct ShmDomain {
    pub layout: Layout,
    pub me: usize,
    pub _mappings: Vec<Mapping>,
}

impl Rounds for ShmDomain {
    fn members(&self) -> usize {
        self.layout.segments.len()
    }

    #[inline]
    fn flag(&self, member: usize, round: u64) -> &Flag {
        // SAFETY: the layout keeps an aligned place for it in memory that `self` keeps mapped.
        unsafe { &*(self.layout.header(member, round) as *const Flag) }
    }

    #[inline]
    fn doorbell(&self, member: usize) -> &Doorbell {
        // SAFETY: as above.
        unsafe { &*(self.layout.doorbell(member) as *const Doorbell) }
    }
}

/// This rank's doorbell, in a mapping of its own that can outlast the domain's.
#[derive(Clone)]
pub struct OwnDoorbell(Arc<Mapping>);

impl OwnDoorbell {
    /// `mapping` starts with the doorbell.
    pub fn new(mapping: Mapping) -> Self {
        Self(Arc::new(mapping))
    }

    /// Lets go of the shared memory. From now on only this process can ring.
    pub fn detach(&self) {
        self.0.make_private();
    }
}

impl Deref for OwnDoorbell {
    type Target = Doorbell;

    fn deref(&self) -> &Doorbell {
        // SAFETY: the mapping is aligned, lives as long as `self`, and any bits make a doorbell.
        unsafe { &*(self.0.addr() as *const Doorbell) }
    }
}
