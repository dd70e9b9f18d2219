//! A rank's mappings of all parts of a region.

use super::courier::Courier;
use crate::bootstrap::{Holding, Member, MemoryKind};
use crate::sys::whole_pages;
use parking_lot::Mutex;
use rsccl_core::{MOST_PEERS, Rank, Result};
use std::os::fd::{AsFd, OwnedFd};

/// Each rank's address of the same thing, as this rank sees it.
pub type Addresses = [usize; MOST_PEERS];

/// The address ranges of a region's parts. Dropping it waits for the device.
pub struct Ranges {
    member: Member,
    bytes: usize,
    /// Zero until a part is first mapped.
    pub addresses: Addresses,
    is_mapped: [bool; MOST_PEERS],
}

/// What the ranks of a region need to hand each other its parts, at first and after each release.
pub struct Mappings {
    pub ranges: Mutex<Ranges>,
    pub courier: Courier,
}

impl Ranges {
    pub fn new(member: Member, bytes: usize) -> Self {
        Self { member, bytes, addresses: [0; MOST_PEERS], is_mapped: [false; MOST_PEERS] }
    }

    /// Makes this rank's part.
    pub fn allocate(&mut self) -> Result<OwnedFd> {
        let Member { device, rank, .. } = self.member;
        let (addr, descriptor) = device.cuda.allocate(self.bytes, self.reserved(rank))?;
        (self.addresses[rank], self.is_mapped[rank]) = (addr, true);
        Ok(descriptor)
    }

    fn import(&mut self, peer: Rank, descriptor: OwnedFd) -> Result<()> {
        let cuda = self.member.device.cuda;
        self.addresses[peer] = cuda.import(descriptor.as_fd(), self.bytes, self.reserved(peer))?;
        self.is_mapped[peer] = true;
        Ok(())
    }

    fn reserved(&self, rank: Rank) -> Option<usize> {
        Some(self.addresses[rank]).filter(|addr| *addr != 0)
    }

    fn unmap(&mut self) -> Result<()> {
        let is_mapped = std::mem::take(&mut self.is_mapped);
        let ranks = (0..MOST_PEERS).filter(|rank| is_mapped[*rank]);
        let mapped: Vec<_> = ranks.map(|rank| self.addresses[rank]).collect();
        self.member.device.cuda.unmap(&mapped, self.bytes)
    }
}

impl Drop for Ranges {
    fn drop(&mut self) {
        // These fail only once the driver is shutting down or the device is lost.
        let Ok(_entered) = self.member.device.enter() else { return };
        let _ = self.unmap();
        for addr in (0..MOST_PEERS).filter_map(|rank| self.reserved(rank)) {
            let _ = self.member.device.cuda.free_range(addr, self.bytes);
        }
    }
}

impl Mappings {
    fn member(&self) -> Member {
        self.ranges.lock().member
    }
}

impl Holding for Mappings {
    fn size(&self) -> (MemoryKind, usize) {
        (MemoryKind::Gpu, whole_pages(self.ranges.lock().bytes))
    }

    fn release(&self) -> Result<()> {
        let _entered = self.member().device.enter()?;
        // What peers sent for a resumption that failed would keep their memory, and be mapped next.
        self.courier.discard()?;
        self.ranges.lock().unmap()
    }

    fn restore(&self) -> Result<()> {
        let _entered = self.member().device.enter()?;
        let descriptor = self.ranges.lock().allocate()?;
        self.courier.send(descriptor)
    }

    fn map_peers(&self) -> Result<()> {
        let _entered = self.member().device.enter()?;
        let mut ranges = self.ranges.lock();
        self.courier.receive(|peer, descriptor| ranges.import(peer, descriptor))
    }
}
