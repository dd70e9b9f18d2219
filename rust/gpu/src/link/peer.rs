//! Peer memory as a link: the flags and staging space through which rsccl's own kernels meet. Their
//! side of it is `kernels/lanes.cuh`.

use crate::bootstrap::{Bootstrap, LocalTopology};
use crate::device::Pooled;
use crate::memory::{Addresses, Region};
use rsccl_core::Result;
use std::sync::Arc;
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
    /// Whether a large kernel must let one block wait for the peers first.
    pub is_crowded: bool,
    abort: Pooled<&'static AtomicU32>,
    _counted: Arc<()>,
}

impl PeerLink {
    /// The errors are those of [`Region::share`].
    pub fn share(bootstrap: &Bootstrap, local: &LocalTopology) -> Result<Result<Self>> {
        let abort = bootstrap.member.device.word()?;
        abort.get().store(0, Relaxed);
        // On a shared GPU, the waiting kernels of several groups could fill it between them and keep
        // out the ones that they wait for. So each link has half the lanes of the one before.
        let counted = bootstrap.member.device.peer_links.clone();
        let others = bootstrap.gather("others", &(Arc::strong_count(&counted) as u32 - 2))?;
        let others = others.into_iter().max().filter(|_| local.shares_multiprocessors).unwrap_or(0);
        let lanes = local.waiting_blocks.unbounded_shr(others).clamp(1, MOST_LANES);
        let is_crowded = others > 0 || local.has_outsiders;
        let arena = Region::share(bootstrap, lanes * lane_bytes(bootstrap.member.size))?;
        Ok(arena.map(|arena| Self { arena, lanes, is_crowded, abort, _counted: counted }))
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
