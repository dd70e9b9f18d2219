//! What the ranks of one host know of each other's GPUs.

use super::crowding;
use super::exchange::Bootstrap;
use super::hardware;
use crate::device::Device;
use crate::sys::GpuInfo;
use rsccl_core::Result;
use serde::{Deserialize, Serialize};

/// The first release that has `NCCL_MULTI_RANK_GPU_ENABLE`.
const NCCL_WITH_SHARING: i32 = 23003;

#[derive(Clone, Serialize, Deserialize)]
pub struct PeerInfo {
    pub gpu: GpuInfo,
    /// NCCL takes ranks with different values for different hosts, whatever GPU they use.
    pub nccl_host: String,
    /// Its NCCL is able, and told, to let ranks share a GPU.
    pub nccl_allows_sharing: bool,
    /// As many of the job's ranks as it knows to be on this host, in this group or not.
    pub ranks_on_host: usize,
}

impl PeerInfo {
    pub fn of(device: &Device, ranks_on_host: usize) -> Result<Self> {
        let is_asked = std::env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|it| it == "1");
        Ok(Self {
            gpu: device.cuda.info()?,
            nccl_host: std::env::var("NCCL_HOSTID").unwrap_or_default(),
            nccl_allows_sharing: is_asked && device.nccl.version()? >= NCCL_WITH_SHARING,
            ranks_on_host,
        })
    }
}

/// Equal on every rank.
pub struct LocalTopology {
    /// Ranks share a GPU, and do not hide that from NCCL.
    pub shares_openly: bool,
    /// And NCCL does not allow it.
    pub nccl_refuses: bool,
    /// Whether a kernel that waits for a peer leaves that peer free to run.
    pub kernels_overlap: bool,
    /// Ranks share a GPU, and their kernels run side by side on it.
    pub shares_multiprocessors: bool,
    /// Ranks of the job that are not in this group may share it too.
    pub has_outsiders: bool,
    /// How many blocks a kernel that waits for peers may have.
    pub waiting_blocks: usize,
    /// What a tuning table must have been measured on.
    pub hardware: String,
    /// The name in tables of version 1, which holds only for the GPUs that were measured.
    pub very_gpus: String,
}

impl LocalTopology {
    pub fn discover(bootstrap: &Bootstrap, ranks_on_host: usize) -> Result<Self> {
        let own = PeerInfo::of(bootstrap.member.device, ranks_on_host)?;
        let peers = bootstrap.gather("gpu", &own)?;
        let gpus: Vec<_> = peers.iter().map(|peer| peer.gpu.uuid).collect();
        crowding::warn_once(bootstrap.member, &gpus);
        Ok(Self::of(&peers))
    }

    pub fn of(peers: &[PeerInfo]) -> Self {
        let sharers = |of: &PeerInfo| peers.iter().filter(|p| p.gpu.uuid == of.gpu.uuid).count();
        let are_twins =
            |a: &PeerInfo, b: &PeerInfo| a.gpu.uuid == b.gpu.uuid && a.nccl_host == b.nccl_host;
        let shares_openly =
            peers.iter().any(|peer| peers.iter().filter(|p| are_twins(p, peer)).count() > 1);
        let nccl_refuses = shares_openly && !peers.iter().all(|peer| peer.nccl_allows_sharing);
        let kernels_overlap = peers.iter().all(|peer| peer.gpu.under_mps || sharers(peer) == 1);
        let shares_multiprocessors = kernels_overlap && peers.iter().any(|peer| sharers(peer) > 1);
        let on_host = peers.iter().map(|peer| peer.ranks_on_host).max().unwrap_or(0);
        let outsiders = on_host.saturating_sub(peers.len()) * usize::from(shares_multiprocessors);
        let blocks =
            peers.iter().map(|p| waiting_blocks(p.gpu.multiprocessors, sharers(p) + outsiders));

        let name = |peer: &PeerInfo| format!("{} {:08x}", peer.gpu.name, peer.gpu.uuid >> 96);
        let mut gpus: Vec<_> = peers.iter().map(name).collect();
        gpus.sort();
        gpus.dedup();
        let on = |gpus: String| {
            let slices = if kernels_overlap { "" } else { ", in time slices" };
            let nccl = if nccl_refuses { ", without NCCL" } else { "" };
            format!("{} ranks on {gpus}{slices}{nccl}", peers.len())
        };
        let hardware =
            on(hardware::describe(&peers.iter().map(|peer| &peer.gpu).collect::<Vec<_>>()));
        Self {
            shares_openly,
            nccl_refuses,
            kernels_overlap,
            shares_multiprocessors,
            has_outsiders: outsiders > 0,
            waiting_blocks: blocks.min().unwrap_or(1),
            hardware,
            very_gpus: on(gpus.join(", ")),
        }
    }
}

/// A late rank may have a kernel to run first that can share no multiprocessor with a waiting
/// block. So the other ranks' blocks leave a quarter of them empty, which has room for a cluster.
fn waiting_blocks(multiprocessors: usize, sharers: usize) -> usize {
    (multiprocessors * 3 / 4 / (sharers - 1).max(1)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_ranks_leave_a_late_one_empty_multiprocessors() {
        assert_eq!([1, 2, 3, 4, 8].map(|ranks| waiting_blocks(132, ranks)), [99, 99, 49, 33, 14]);
        assert_eq!(waiting_blocks(4, 8), 1);
    }
}
