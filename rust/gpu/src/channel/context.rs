//! What a group's channels and their work have in common.

use crate::device::{Device, Devices, Pooled};
use crate::memory::Regions;
use crate::sys::{NcclConfig, Stream};
use rsccl_core::{Error, ErrorKind, Op, Paths, Rank, SideChannel, Supervisor, Symptom};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How a group uses its GPUs.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Reduces in rank order, which NCCL does not.
    pub deterministic: bool,
    /// Whether the GPU schedules the group's own streams ahead of others.
    pub high_priority_stream: bool,
    /// For each of the group's communicators.
    pub nccl: NcclConfig,
    /// Which links it uses.
    pub paths: Paths,
}

/// Is told when each operation begins, and when it ends well.
pub trait Journal: Supervisor {
    /// Returns the receipt that [`end`](Self::end) takes.
    fn begin(&self, op: &Op, timeout: Duration) -> u64;
    /// The operation has ended well.
    fn end(&self, receipt: u64);
}

pub struct GroupContext {
    pub rank: Rank,
    /// Each rank's host.
    pub hosts: Vec<u32>,
    pub secret: rsccl_net::Secret,
    pub regions: Regions,
    pub config: Config,
    pub devices: &'static Devices,
    pub side_channel: Arc<dyn SideChannel>,
    pub journal: Arc<dyn Journal>,
    pub failure: OnceLock<Error>,
}

impl GroupContext {
    /// Fails the group, because this rank cannot do what its peers expect of it.
    #[cold]
    pub fn report(&self, error: Error) -> Error {
        self.journal.diagnose(match error.kind {
            ErrorKind::PeerLost => Symptom::LinkLost { peer: None, detail: error.message },
            _ => Symptom::Known(error),
        })
    }
}

/// A channel's own stream. Work holds it, and so keeps it out of the pool.
pub struct ChannelStream {
    pub group: Arc<GroupContext>,
    pub device: &'static Device,
    stream: Pooled<Stream>,
    launches: AtomicU64,
}

impl ChannelStream {
    pub fn new(group: Arc<GroupContext>, device: &'static Device) -> rsccl_core::Result<Self> {
        let stream = device.stream(group.config.high_priority_stream)?;
        Ok(Self { group, device, stream, launches: AtomicU64::default() })
    }

    pub fn get(&self) -> Stream {
        self.stream.get()
    }

    /// How many calls the channel has launched, on any stream, captured ones among them.
    pub fn launches(&self) -> u64 {
        self.launches.load(Acquire)
    }

    /// Counts one more, and returns the count. One thread at a time calls this.
    #[inline]
    pub fn note_launch(&self) -> u64 {
        let launches = self.launches.load(Relaxed) + 1;
        self.launches.store(launches, Release);
        launches
    }
}
