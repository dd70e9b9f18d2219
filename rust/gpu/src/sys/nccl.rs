//! What rsccl asks of NCCL.

use super::cuda::Stream;
use super::nccl_config::NcclConfig;
use rsccl_core::{DType, Factor, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::UniqueId;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm(pub usize);

/// How elements combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Combine {
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub factor: Factor,
}

/// One NCCL call, which is also what every link executes. Reductions count elements, and the rest
/// count bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AllReduce {
        from: usize,
        to: usize,
        count: usize,
        combine: Combine,
    },
    Reduce {
        from: usize,
        to: usize,
        count: usize,
        combine: Combine,
        root: Rank,
    },
    ReduceScatter {
        from: usize,
        to: usize,
        count: usize,
        combine: Combine,
    },
    Broadcast {
        from: usize,
        to: usize,
        bytes: usize,
        root: Rank,
    },
    AllGather {
        from: usize,
        to: usize,
        bytes: usize,
    },
    AllToAll {
        from: usize,
        to: usize,
        bytes: usize,
        ranks: usize,
    },
    /// NCCL has no tags, but other links check them.
    Send {
        from: usize,
        bytes: usize,
        peer: Rank,
        tag: i32,
    },
    Recv {
        to: usize,
        bytes: usize,
        peer: Rank,
        tag: i32,
    },
}

impl Step {
    /// An all-to-all as sends and receives, and any other step as it is.
    pub fn unfold(self) -> Vec<Self> {
        let Self::AllToAll { from, to, bytes, ranks } = self else { return vec![self] };
        let with = |peer| {
            let (from, to, tag) = (from + peer * bytes, to + peer * bytes, 0);
            [Self::Send { from, bytes, peer, tag }, Self::Recv { to, bytes, peer, tag }]
        };
        (0..ranks).flat_map(with).collect()
    }
}

/// A buffer that is registered with a communicator.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub handle: usize,
    pub symmetric: bool,
}

/// NCCL. One thread at a time may use a communicator, but for `async_error` and `abort_in_use`.
pub trait Nccl: Send + Sync {
    fn unique_id(&self) -> Result<UniqueId>;
    /// As NCCL numbers it, such as 22809.
    fn version(&self) -> Result<i32>;
    /// Blocks until all `size` ranks have called it. The makers of the `ids` share the meeting's work.
    fn connect(
        &self,
        ids: &[UniqueId],
        rank: Rank,
        size: usize,
        config: &NcclConfig,
    ) -> Result<Comm>;
    /// Blocks until all of `parent`'s ranks have called it. Those that give the same colour get a
    /// communicator, in which each has the rank that it gives.
    fn split(&self, parent: Comm, place: Option<(i32, Rank)>, config: &NcclConfig) -> Result<Comm>;
    /// Enqueues `steps` as one group.
    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()>;
    fn async_error(&self, comm: Comm) -> Option<Symptom>;
    fn abort(&self, comm: Comm) -> Result<()>;
    /// Makes other threads' calls give up, and frees nothing until `wait_for_them` has returned.
    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()>;
    fn destroy(&self, comm: Comm) -> Result<()>;

    /// How long NCCL expects `step` to take, if it can say. Nothing is enqueued.
    fn simulate(&self, _comm: Comm, _stream: Stream, _step: Step) -> Result<Option<Duration>> {
        Ok(None)
    }
    /// Frees the buffers that this NCCL can free, or takes them again. All ranks call it together.
    fn set_suspended(&self, _comm: Comm, _is_suspended: bool) -> Result<()> {
        Ok(())
    }
    /// The GPU memory that suspending frees and the memory that it leaves, if this NCCL counts them.
    fn memory(&self, _comm: Comm) -> Result<Option<[usize; 2]>> {
        Ok(None)
    }

    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn free(&self, addr: usize) -> Result<()>;
    fn register(
        &self,
        comm: Comm,
        addr: usize,
        bytes: usize,
        symmetric: bool,
    ) -> Result<Registration>;
    fn deregister(&self, comm: Comm, registration: Registration) -> Result<()>;
}
