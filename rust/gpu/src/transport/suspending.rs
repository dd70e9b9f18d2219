//! Gives a group's memory back, and takes it again. The caller has all ranks finish each step before
//! any begins the next.

use super::routing::Transport;
use crate::bootstrap::MemoryKind;
use crate::channel::Channel;
use rsccl_core::{Interrupt, Op, Result};
use std::sync::Arc;
use std::time::Duration;

/// What a group holds on one rank while it is not suspended, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// GPU memory of rsccl's own links.
    pub links: usize,
    /// Their pinned host memory.
    pub pinned: usize,
    /// GPU memory that the caller has allocated through the group. Suspending leaves it.
    pub tensors: usize,
    /// NCCL's GPU memory that suspending frees. It is zero with a release that does not count it.
    pub nccl_freed: usize,
    /// The same for what suspending leaves.
    pub nccl_kept: usize,
}

impl Transport {
    /// Waits until no channel is connecting or has work in flight.
    pub fn wait_until_idle(&self, timeout: Duration, interrupt: Interrupt) -> Result<()> {
        let is_idle = |channel: &Arc<Channel>| {
            let retire = |_entered| channel.retire();
            !channel.is_connecting()
                && channel.member.device.enter().and_then(retire).is_ok()
                && channel.in_flight.is_empty()
        };
        let all_idle = || self.channels.all().iter().all(is_idle);
        self.channels.wait_until(&Op::barrier(), timeout, interrupt, all_idle)
    }

    /// This rank's sends less its receives. None once a graph has held one, since replays cannot be
    /// counted.
    pub fn send_surplus(&self) -> Option<i64> {
        *self.send_surplus.lock()
    }

    /// Frees the links' memory, and keeps its addresses.
    pub fn release_memory(&self) -> Result<()> {
        for channel in self.channels.all() {
            // A graph's replay may be running, and must stay cancellable until it ends.
            let _entered = channel.member.device.enter()?;
            channel.member.device.cuda.unmap(&[], 0)?;
        }
        *self.group.regions.holdings.are_released.write() = true;
        self.undo_restore()?;
        self.suspend_nccl(true)
    }

    /// The first step of taking it again.
    pub fn restore_memory(&self) -> Result<()> {
        self.group.regions.holdings.all().iter().try_for_each(|it| it.restore())
    }

    /// Gives back what the first step took, for when some rank could not take it all.
    pub fn undo_restore(&self) -> Result<()> {
        self.group.regions.holdings.all().iter().try_for_each(|it| it.release())
    }

    /// The second step.
    pub fn reconnect_memory(&self) -> Result<()> {
        self.group.regions.holdings.all().iter().try_for_each(|it| it.map_peers())?;
        *self.group.regions.holdings.are_released.write() = false;
        self.suspend_nccl(false)
    }

    /// What the group holds.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let mut total = MemoryUse { tensors: self.group.regions.bytes(), ..MemoryUse::default() };
        for holding in self.group.regions.holdings.all() {
            match holding.size() {
                (MemoryKind::Gpu, bytes) => total.links += bytes,
                (MemoryKind::Pinned, bytes) => total.pinned += bytes,
            }
        }
        for channel in self.open_channels() {
            let nccl = channel.member.device.nccl;
            for [freed, kept] in channel.with_each_comm(|it| nccl.memory(it))?.into_iter().flatten()
            {
                total.nccl_freed += freed;
                total.nccl_kept += kept;
            }
        }
        Ok(total)
    }

    fn suspend_nccl(&self, is_suspended: bool) -> Result<()> {
        self.open_channels().iter().try_for_each(|channel| {
            let nccl = channel.member.device.nccl;
            channel.with_each_comm(|comm| nccl.set_suspended(comm, is_suspended)).map(drop)
        })
    }

    /// In one order on all ranks, since NCCL waits for a communicator's other ranks.
    fn open_channels(&self) -> Vec<Arc<Channel>> {
        let mut channels = self.channels.all();
        channels.retain(|channel| !channel.is_connecting() && channel.links.read().is_some());
        channels.sort_by_key(|channel| channel.peer);
        channels
    }
}
