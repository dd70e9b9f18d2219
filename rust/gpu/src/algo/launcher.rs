//! What an algorithm may enqueue, and where.

use crate::bootstrap::Member;
use crate::device::Kernel;
use crate::link::{Beacon, Links, PeerLink, Watch};
use crate::memory::Regions;
use crate::sys::{Step, Stream};
use rsccl_core::{Result, Signature};
use smallvec::SmallVec;

pub type Steps = SmallVec<[Step; 2]>;

#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub member: Member,
    pub stream: Stream,
    pub links: &'a Links,
    /// The operation that is being enqueued.
    pub call: &'a Signature,
    /// Whether NCCL may take the caller's buffers as registered.
    pub may_register: bool,
    /// Present if one of the batch's algorithms uses peer memory.
    pub peer: Option<PeerAccess<'a>>,
}

#[derive(Clone, Copy)]
pub struct PeerAccess<'a> {
    pub link: &'a PeerLink,
    pub regions: &'a Regions,
    /// Where a replayed kernel shows the watchdog that it waits.
    pub beacon: Beacon,
}

impl PeerAccess<'_> {
    pub fn watch(&self) -> Watch {
        self.link.watch(self.beacon)
    }
}

impl Launcher<'_> {
    pub fn peer(&self) -> &PeerAccess<'_> {
        self.peer.as_ref().expect("the batch uses peer memory")
    }

    /// Enqueues `steps` on the link that reaches every rank.
    #[inline]
    pub fn run(&self, steps: &[Step]) -> Result<()> {
        self.links.outermost().launch(self.stream, steps, self.call)
    }

    pub fn run_kernel<T>(&self, kernel: Kernel, argument: &T) -> Result<()> {
        self.member.device.kernels.run(self.stream, kernel, argument)
    }

    pub fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.member.device.cuda.copy(self.stream, from, to, bytes)
    }
}
