//! What a group is told when it is made.

use crate::method::Method;
use crate::settings::{default_method, or_variable};
use rsccl_core::{
    AlgorithmName, Compression, Error, LocalTransport, NetworkTransport, Paths, Rank, Result,
};
use rsccl_gpu::{NcclConfig, nccl_version};

/// A group's settings. It may gain fields, so start from the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// For the GPU all-reduces that it can serve and that name none. By default, `RSCCL_ALGO`.
    pub method: Option<Method>,
    /// Keeps a reduction's bits from depending on its size or on how tensors are bucketed.
    pub deterministic: bool,
    /// Whether the GPU schedules the group's own streams ahead of others.
    pub high_priority_stream: bool,
    /// This rank's shared memory for the group. Zero means TCP only.
    pub shared_memory_bytes: Option<usize>,
    /// For each of the group's NCCL communicators.
    pub nccl: NcclConfig,
    /// Leaves the GPU work of a failed group waiting until the group is aborted or closed, as NCCL
    /// does, whatever torch's variables say.
    pub leaves_stuck_work: bool,
    /// By default, `RSCCL_LOCAL_TRANSPORT`.
    pub local_transport: Option<LocalTransport>,
    /// By default, `RSCCL_NETWORK_TRANSPORT`.
    pub network_transport: Option<NetworkTransport>,
    /// By default, `RSCCL_COMPRESSION`.
    pub compression: Option<Compression>,
}

impl Config {
    /// The group's algorithm, if the settings agree with each other.
    pub fn check(&self) -> Result<AlgorithmName> {
        self.nccl.check(nccl_version)?;
        self.paths()?;
        let method = self.method.map_or_else(default_method, Ok)?;
        let objection = match method {
            _ if method.codec.is_lossy() => "is lossy, so it must be asked for call by call",
            _ if self.deterministic && !method.is_deterministic() => "is not deterministic",
            _ => return Ok(method.algorithm),
        };
        Err(Error::invalid(format_args!("the algorithm \"{method}\" {objection}")))
    }

    /// The transports and the compression, from the environment where they are not given.
    pub fn paths(&self) -> Result<Paths> {
        Ok(Paths {
            local: or_variable(self.local_transport, "RSCCL_LOCAL_TRANSPORT")?,
            network: or_variable(self.network_transport, "RSCCL_NETWORK_TRANSPORT")?,
            compression: or_variable(self.compression, "RSCCL_COMPRESSION")?,
        })
    }
}

/// Who is in a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// What messages and traces call the group. It is equal on all its ranks.
    pub name: String,
    /// This process's rank in the group.
    pub rank: Rank,
    /// For each rank of the group, its rank in the whole job.
    pub global_ranks: Vec<Rank>,
}
