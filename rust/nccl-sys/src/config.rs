//! `ncclConfig_t`.

use std::ffi::{c_char, c_int, c_uint};

/// `ncclConfig_t` as of NCCL 2.32.3. Fields are only ever added at its end. An older release reads
/// as much as it knows, and a newer one takes the size and version to mean that the rest is unset.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
    pub traffic_class: c_int,
    pub comm_name: *const c_char,
    pub collnet_enable: c_int,
    pub cta_policy: c_int,
    pub shrink_share: c_int,
    pub nvls_ctas: c_int,
    pub channels_per_net_peer: c_int,
    pub nvlink_centric_sched: c_int,
    pub graph_usage_mode: c_int,
    pub num_rma_ctx: c_int,
    pub max_p2p_peers: c_int,
    pub graph_stream_ordering: c_int,
    pub launch_order_implicit: c_int,
    pub num_rma_sig: c_int,
    pub rma_eager_init: c_int,
    pub host_cft_mode: c_int,
    pub nvls_host_mode: c_int,
}

impl Config {
    pub const UNSET: c_int = c_int::MIN;
    pub const VERSION: c_uint = 23203;
    const MAGIC: c_uint = 0xcafe_beef;

    /// A program's own, from a header of any release, unless it was not initialised.
    ///
    /// # Safety
    /// `given` points to an `ncclConfig_t`.
    pub unsafe fn read(given: *const Self) -> Option<Self> {
        let mut config = Self::default();
        // SAFETY: every release's starts with these two fields, and is as long as it says.
        unsafe {
            let bytes = ((*given).magic == Self::MAGIC).then(|| (*given).size.min(config.size))?;
            (&raw mut config).cast::<u8>().copy_from(given.cast(), bytes);
        }
        Some(config)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: Self::MAGIC,
            version: Self::VERSION,
            blocking: Self::UNSET,
            cga_cluster_size: Self::UNSET,
            min_ctas: Self::UNSET,
            max_ctas: Self::UNSET,
            net_name: std::ptr::null(),
            split_share: Self::UNSET,
            traffic_class: Self::UNSET,
            comm_name: std::ptr::null(),
            collnet_enable: Self::UNSET,
            cta_policy: Self::UNSET,
            shrink_share: Self::UNSET,
            nvls_ctas: Self::UNSET,
            channels_per_net_peer: Self::UNSET,
            nvlink_centric_sched: Self::UNSET,
            graph_usage_mode: Self::UNSET,
            num_rma_ctx: Self::UNSET,
            max_p2p_peers: Self::UNSET,
            graph_stream_ordering: Self::UNSET,
            launch_order_implicit: Self::UNSET,
            num_rma_sig: Self::UNSET,
            rma_eager_init: Self::UNSET,
            host_cft_mode: Self::UNSET,
            nvls_host_mode: Self::UNSET,
        }
    }
}
