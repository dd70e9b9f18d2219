//! GPU memory that all ranks allocate together, and map from each other.
//!
//! It comes from the driver's virtual-memory calls, and lives until the last rank has unmapped it. So
//! ranks may let go of it in any order.

use super::courier::{Courier, all_mapped};
use super::host;
use super::mappings::{Addresses, Mappings, Ranges};
use crate::bootstrap::{Bootstrap, Holding, MemoryKind};
use rsccl_core::{Rank, Result};
use std::sync::Arc;

/// GPU memory of which each rank has a part and sees all. It is zeroed at first. Dropping it waits
/// for the device.
pub struct Region {
    rank: Rank,
    pub(super) bytes: usize,
    pub(crate) addresses: Addresses,
    _memory: Arc<dyn Send + Sync>,
}

impl Region {
    /// Memory for a link. A suspended group gives it back, and has it again zeroed, at the same
    /// addresses.
    ///
    /// The outer error is the bootstrap's. The inner one is the same on all ranks.
    pub(crate) fn share(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        Ok(map_all(bootstrap, bytes)?.map(|mappings| {
            let addresses = mappings.ranges.lock().addresses;
            let mappings = Arc::new(mappings);
            bootstrap.holdings.add(&mappings);
            Self { rank: bootstrap.member.rank, bytes, addresses, _memory: mappings }
        }))
    }

    /// The same on the GPUs, or pinned on the host.
    pub(crate) fn share_in(
        bootstrap: &Bootstrap,
        kind: MemoryKind,
        bytes: usize,
    ) -> Result<Result<Self>> {
        if kind == MemoryKind::Gpu {
            return Self::share(bootstrap, bytes);
        }
        Ok(host::map_all(bootstrap, bytes)?.map(|parts| {
            let addresses = std::array::from_fn(|rank| parts.get(rank).map_or(0, |it| it.addr()));
            Self { rank: bootstrap.member.rank, bytes, addresses, _memory: Arc::new(parts) }
        }))
    }

    /// The same for the caller's tensors, which keep their memory and their values.
    pub(crate) fn share_for_tensors(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        Ok(map_all(bootstrap, bytes)?.map(|mappings| {
            let (rank, ranges) = (bootstrap.member.rank, mappings.ranges.into_inner());
            Self { rank, bytes, addresses: ranges.addresses, _memory: Arc::new(ranges) }
        }))
    }

    /// This rank's own part.
    pub fn addr(&self) -> usize {
        self.addresses[self.rank]
    }
}

fn map_all(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Mappings>> {
    let mut ranges = Ranges::new(bootstrap.member, bytes);
    let courier = match Courier::start(bootstrap, bytes, ranges.allocate())? {
        Ok(courier) => courier,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mappings = Mappings { ranges: ranges.into(), courier };
    Ok(all_mapped(bootstrap, mappings.map_peers())?.map(|()| mappings))
}
