//! The seam round the CUDA driver and NCCL, narrow enough for tests to stand in for both.

mod cuda;
mod nccl;
mod nvrtc;

use crate::kernels::Kernel;
use rsccl_core::{DType, Error, Factor, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::UniqueId;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::sync::atomic::AtomicU32;

pub use cuda::Driver;
pub use nccl::{Library, nccl_reduction, nccl_version};
pub use nvrtc::compile;

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm(pub usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuInfo {
    pub name: String,
    pub uuid: u128,
    pub multiprocessors: usize,
    pub under_mps: bool,
}

/// One GPU. Every method but the first two needs [`Cuda::enter`] on the calling thread.
pub trait Cuda: Send + Sync {
    /// Makes the device current, and says whether [`Cuda::leave`] must undo that.
    fn enter(&self) -> Result<bool>;
    fn leave(&self);
    /// Keeps this thread's calls from breaking a graph capture on another.
    fn ignore_captures(&self);
    fn reduces_fp8(&self) -> bool;
    fn info(&self) -> Result<GpuInfo>;

    fn create_stream(&self, high_priority: bool) -> Result<Stream>;
    fn create_event(&self, timed: bool) -> Result<Event>;
    fn record(&self, event: Event, stream: Stream) -> Result<()>;
    fn wait(&self, stream: Stream, event: Event) -> Result<()>;
    fn is_reached(&self, event: Event) -> Result<bool>;
    fn milliseconds_between(&self, start: Event, end: Event) -> Result<f32>;

    /// The capture that `stream` is part of.
    fn capture(&self, stream: Stream) -> Result<Option<u64>>;
    /// Drops `token` when the graph that `stream` is capturing is gone.
    fn tie_to_graph(&self, stream: Stream, token: Box<dyn Any + Send>) -> Result<()>;

    /// Zeroed host memory that streams can write. It is never freed.
    fn shared_words(&self) -> Result<&'static [AtomicU32]>;
    fn write_word(&self, stream: Stream, addr: usize, value: u32) -> Result<()>;
    /// Holds `stream` until the word at `addr` is `least` or more.
    fn wait_for_word(&self, stream: Stream, addr: usize, least: i32) -> Result<()>;
    fn copy(&self, stream: Stream, from: usize, to: usize, bytes: usize) -> Result<()>;
    /// Loads a kernel now. The driver may wait for the whole device to do that.
    fn load(&self, kernel: Kernel) -> Result<()>;
    /// `argument` points to the struct that the kernel takes.
    fn run(&self, stream: Stream, kernel: Kernel, argument: *const ()) -> Result<()>;

    /// Zeroed memory that other processes can map.
    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn free(&self, addr: usize) -> Result<()>;
    fn export(&self, addr: usize) -> Result<Vec<u8>>;
    fn import(&self, handle: &[u8]) -> Result<usize>;
    fn unmap(&self, addr: usize) -> Result<()>;
}

/// How elements combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Combine {
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub factor: Factor,
}

/// One NCCL call. Reductions count elements, and the rest count bytes.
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

/// The fields of `ncclConfig_t` that a group may set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NcclConfig {
    integers: Vec<(usize, i32)>,
    net_name: Option<std::ffi::CString>,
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

fn missing(library: &str, cause: impl std::fmt::Display) -> Error {
    Error::unsupported(format_args!("CUDA tensors need {library}, which did not load: {cause}"))
}
