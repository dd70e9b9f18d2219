//! What rsccl asks of the CUDA driver.

use rsccl_core::Result;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

impl Stream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);
    /// `cudaStreamPerThread`, which is another stream on each thread.
    pub const PER_THREAD: Self = Self(2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct LoadedModule(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Function(pub usize);

/// A node that records an event whenever its graph runs, and the nodes that it comes after.
pub struct GraphRecord {
    pub node: usize,
    pub after: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuInfo {
    pub name: String,
    pub uuid: u128,
    pub multiprocessors: usize,
    pub under_mps: bool,
    pub place: GpuPlace,
}

/// Where a GPU is in its machine, as far as that can be seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuPlace {
    /// As CUDA numbers it, such as 12080.
    pub driver: i32,
    pub numa_node: Option<u8>,
    /// The devices on the way to it, from the host's bridge.
    pub pci_path: Vec<String>,
    /// The UUIDs of the GPUs in sight to which it has NVLink.
    pub nvlink_peers: Vec<u128>,
}

/// One GPU. Every method but the first two needs [`Cuda::enter`] on the calling thread.
pub trait Cuda: Send + Sync {
    /// Makes the device current, and says whether [`Cuda::leave`] must undo that.
    fn enter(&self) -> Result<bool>;
    fn leave(&self);
    /// Keeps this thread's calls from breaking a graph capture on another.
    fn ignore_captures(&self);
    /// The compute capability, such as 90.
    fn capability(&self) -> i32;
    fn info(&self) -> Result<GpuInfo>;
    /// How many GPUs the process could use.
    fn gpus_in_sight(&self) -> usize;

    fn create_stream(&self, high_priority: bool) -> Result<Stream>;
    fn create_event(&self, timed: bool) -> Result<Event>;
    fn record(&self, event: Event, stream: Stream) -> Result<()>;
    fn wait(&self, stream: Stream, event: Event) -> Result<()>;
    fn is_reached(&self, event: Event) -> Result<bool>;
    fn milliseconds_between(&self, start: Event, end: Event) -> Result<f32>;

    /// The capture that `stream` is part of.
    fn capture(&self, stream: Stream) -> Result<Option<u64>>;
    /// Whether `stream` can take work of its own now. The default stream cannot while a stream that
    /// synchronises with it is capturing.
    fn is_outside_capture(&self, stream: Stream) -> bool;
    /// Makes each replay of what `stream` captures from now on wait for `event`, as it then stands.
    fn wait_in_graph(&self, stream: Stream, event: Event) -> Result<()>;
    /// Makes each replay record `event` behind what `stream` has captured, and no longer at `earlier`.
    fn record_in_graph(
        &self,
        event: Event,
        stream: Stream,
        earlier: Option<GraphRecord>,
    ) -> Result<GraphRecord>;
    /// Drops `token` when the graph that `stream` is capturing is gone.
    fn tie_to_graph(&self, stream: Stream, token: Box<dyn Any + Send>) -> Result<()>;

    /// Zeroed host memory that streams can write. It is never freed.
    fn shared_words(&self) -> Result<&'static [AtomicU32]>;
    fn write_word(&self, stream: Stream, addr: usize, value: u32) -> Result<()>;
    /// Holds `stream` until the word at `addr` is `least` or more.
    fn wait_for_word(&self, stream: Stream, addr: usize, least: i32) -> Result<()>;
    fn copy(&self, stream: Stream, from: usize, to: usize, bytes: usize) -> Result<()>;

    /// The driver may wait for the whole device to load code, here and in [`Cuda::function`].
    fn load_module(&self, image: &[u8]) -> Result<LoadedModule>;
    fn function(&self, module: LoadedModule, entry: &CStr) -> Result<Function>;
    /// `argument` points to the struct that the kernel takes.
    fn run(
        &self,
        stream: Stream,
        function: Function,
        grid: Grid,
        argument: *const (),
    ) -> Result<()>;

    /// Zeroed memory, and the descriptor by which other processes can map it. It is mapped `at` a
    /// range that [`Cuda::unmap`] has emptied, or else at a new one.
    fn allocate(&self, bytes: usize, at: Option<usize>) -> Result<(usize, OwnedFd)>;
    fn import(&self, descriptor: BorrowedFd, bytes: usize, at: Option<usize>) -> Result<usize>;
    /// Waits for the device first. Memory is freed once no process has it mapped, but the ranges
    /// stay reserved.
    fn unmap(&self, addresses: &[usize], bytes: usize) -> Result<()>;
    fn free_range(&self, addr: usize, bytes: usize) -> Result<()>;

    /// Lets the GPU reach host memory at the host's own address.
    fn pin(&self, addr: usize, bytes: usize) -> Result<()>;
    /// Waits for the device first.
    fn unpin(&self, addr: usize) -> Result<()>;
}

/// What [`Cuda::allocate`] takes for `bytes`.
pub fn whole_pages(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(2 << 20)
}
