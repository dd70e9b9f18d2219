//! What rsccl asks of NCCL.

use super::cuda::Stream;
use super::nccl_config::NcclConfig;
use rsccl_core::{DType, Factor, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::UniqueId;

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
    AllReduce { from: usize, to: usize, count: usize, combine: Combine },
    Reduce { from: usize, to: usize, count: usize, combine: Combine, root: Rank },
    ReduceScatter { from: usize, to: usize, count: usize, combine: Combine },
    Broadcast { from: usize, to: usize, bytes: usize, root: Rank },
    AllGather { from: usize, to: usize, bytes: usize },
    Send { from: usize, bytes: usize, peer: Rank },
    Recv { to: usize, bytes: usize, peer: Rank },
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
    /// Blocks until all `size` ranks have called it.
    fn connect(&self, id: UniqueId, rank: Rank, size: usize, config: &NcclConfig) -> Result<Comm>;
    /// Enqueues `steps` as one group.
    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()>;
    fn async_error(&self, comm: Comm) -> Option<Symptom>;
    fn abort(&self, comm: Comm) -> Result<()>;
    /// Makes other threads' calls give up, and frees nothing until `wait_for_them` has returned.
    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()>;
    fn destroy(&self, comm: Comm) -> Result<()>;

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
