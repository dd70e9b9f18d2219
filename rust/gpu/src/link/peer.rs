//! Peer memory as a link: the flags and staging space through which rsccl's own kernels meet. Their
//! side of it is `kernels/lanes.cuh`.

use crate::bootstrap::Bootstrap;
use crate::device::Pooled;
use crate::memory::{Addresses, Region};
use rsccl_core::Result;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub const THREADS: usize = 512;
/// The bytes that a block moves when each thread moves one 16-byte vector.
pub const ROW_BYTES: usize = 16 * THREADS;
/// The rows in one half of a lane's staging space.
pub const STAGING_ROWS: usize = 8;
const MOST_LANES: usize = 128;

/// The size of `Lane` in `kernels/lanes.cuh`.
pub const fn lane_bytes(ranks: usize) -> usize {
    256 + 2 * (STAGING_ROWS + ranks) * ROW_BYTES
}

pub struct PeerLink {
    arena: Region,
    /// Each block of a kernel has one, so this is also the largest grid.
    pub lanes: usize,
    abort: Pooled<&'static AtomicU32>,
}

impl PeerLink {
    /// The errors are those of [`Region::share`].
    pub fn share(bootstrap: &Bootstrap, waiting_blocks: usize) -> Result<Result<Self>> {
        let abort = bootstrap.member.device.word()?;
        abort.get().store(0, Relaxed);
        let lanes = waiting_blocks.min(MOST_LANES);
        let arena = Region::share(bootstrap, lanes * lane_bytes(bootstrap.member.size))?;
        Ok(arena.map(|arena| Self { arena, lanes, abort }))
    }

    /// Where each rank's lanes are.
    pub fn arenas(&self) -> Addresses {
        self.arena.addresses
    }

    /// The word of host memory that a waiting kernel looks at now and then.
    pub fn abort_word(&self) -> usize {
        self.abort.get().as_ptr() as usize
    }

    /// Ends every wait, now and later.
    pub fn cancel(&self) {
        self.abort.get().store(1, Relaxed);
    }
}
