//! `ncclConfig_t`.

use std::ffi::{c_char, c_int, c_uint};

/// `ncclConfig_t` as of NCCL 2.28. Other releases read it by its size and version.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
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
}

impl Config {
    pub const UNSET: c_int = c_int::MIN;
}

impl Default for Config {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 22800,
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
        }
    }
}
