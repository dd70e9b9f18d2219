//! Everything that crosses between the engine and the shim.

// The generated glue has no safety comments of its own.
#![allow(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]

use crate::callbacks::{Latch, is_in_callback, new_latch};
use crate::group::{
    Group, algorithm_code, check_options, dtype_code, join, operation_name, unformed,
};
use crate::memory::Region;
use crate::shim::set_interrupt;
use crate::tensors::{extent, overlaps_itself, split_rows};
use crate::work::Work;

pub use bridge::*;

#[cxx::bridge(namespace = "rsccl::ffi")]
mod bridge {
    /// In the order of the engine's own.
    enum Kind {
        AllReduce,
        Reduce,
        Broadcast,
        AllGather,
        Gather,
        Scatter,
        ReduceScatter,
        AllToAll,
        Barrier,
        Send,
        Recv,
    }

    /// How something stands, or which exception it becomes. The values are ASCII letters.
    enum Category {
        Pending = 80,
        Fine = 70,
        Argument = 65,
        Store = 83,
        Timeout = 84,
        Remote = 82,
        Other = 79,
    }

    struct Span {
        addr: usize,
        count: usize,
    }

    /// A run of a batch's spans.
    struct Side {
        first: usize,
        length: usize,
        per_rank: bool,
    }

    struct Descriptor {
        kind: Kind,
        /// From `dtype_code`.
        dtype: u8,
        /// As `c10d::ReduceOp` numbers them.
        reduce: u8,
        /// From `algorithm_code`.
        algorithm: u8,
        keeps_loss: bool,
        /// The two spans after the output's are a norm's residual and weight, and `factor` is its
        /// epsilon.
        has_norm: bool,
        has_peer: bool,
        tag: i32,
        peer: i64,
        factor: f64,
        /// In place of `factor`, unless zero.
        factor_addr: usize,
        input: Side,
        output: Side,
    }

    struct Call {
        /// Negative for the CPU.
        device: i32,
        stream: usize,
        is_async: bool,
        wants_work: bool,
        /// The group's own, unless positive.
        timeout_ms: i64,
    }

    struct Setting {
        name: String,
        value: String,
    }

    struct Options {
        /// Empty for the default.
        algorithm: String,
        deterministic: bool,
        high_priority_stream: bool,
        /// Negative for the default.
        shared_memory_bytes: i64,
        nccl: Vec<Setting>,
        /// These three are empty for the default.
        local_transport: String,
        network_transport: String,
        compression: String,
    }

    struct Membership {
        name: String,
        rank: usize,
        global_ranks: Vec<usize>,
    }

    struct Reform {
        id: i64,
        handles: Vec<String>,
        /// Otherwise the engine gives out the ranks.
        is_ordered: bool,
        is_world: bool,
        /// The group's own, unless positive.
        timeout_ms: i64,
    }

    struct Statistic {
        name: String,
        value: u64,
    }

    unsafe extern "C++" {
        include!("services.h");

        type Store;
        fn set(self: &Store, key: &str, value: &[u8]) -> Result<()>;
        fn get(self: &Store, key: &str, value: &mut Vec<u8>) -> Result<bool>;
        fn remove(self: &Store, key: &str) -> Result<()>;

        type Scratch;
        fn allocate(self: &Scratch, bytes: usize) -> Result<usize>;

        type Callback;
        fn run(self: &Callback) -> Result<()>;

        type Interrupt;
        #[cxx_name = "isRequested"]
        fn is_requested(self: &Interrupt) -> bool;
    }

    extern "Rust" {
        fn set_interrupt(interrupt: UniquePtr<Interrupt>);
        fn dtype_code(name: &str, size: usize) -> Result<u8>;
        fn algorithm_code(name: &str) -> Result<u8>;
        fn operation_name(kind: Kind) -> &'static str;
        fn check_options(options: &Options) -> Result<()>;
        fn join(
            store: UniquePtr<Store>,
            membership: Membership,
            timeout_ms: i64,
            options: &Options,
        ) -> Result<Box<Group>>;
        /// Meets nobody.
        fn unformed(
            store: UniquePtr<Store>,
            membership: Membership,
            timeout_ms: i64,
            options: &Options,
        ) -> Result<Box<Group>>;
    }

    extern "Rust" {
        /// The number of elements from a strided tensor's first to its last.
        fn extent(sizes: &[i64], strides: &[i64]) -> usize;
        fn overlaps_itself(sizes: &[i64], strides: &[i64]) -> bool;
        /// Fills in a part for each of `splits`.
        fn split_rows(
            kind: Kind,
            whole: Span,
            element_bytes: usize,
            rows: usize,
            splits: &[i64],
            parts: &mut [Span],
        ) -> Result<()>;
    }

    extern "Rust" {
        type Group;
        /// Null where the call needs no handle; else the caller owns it.
        unsafe fn submit(
            &self,
            descriptors: &[Descriptor],
            spans: &[Span],
            call: &Call,
            scratch: &Scratch,
        ) -> Result<*mut Work>;
        fn membership(&self) -> Membership;
        /// Without ranks if this one is not among them.
        fn subset(&self, name: &str, ranks: &[i64]) -> Result<Membership>;
        fn shrink(
            &self,
            excluded: &[i64],
            timeout_ms: i64,
            options: &Options,
        ) -> Result<Box<Group>>;
        fn handle(&self) -> Result<String>;
        /// `keep_waiting` ends the attempt by throwing.
        fn reform(&self, reform: &Reform, keep_waiting: &Callback) -> Result<()>;
        fn suspend(&self) -> Result<()>;
        fn resume(&self) -> Result<()>;
        fn memory_statistics(&self) -> Result<Vec<Statistic>>;
        /// In microseconds. Negative if there is no estimate.
        fn estimate(&self, descriptors: &[Descriptor], spans: &[Span], call: &Call) -> Result<f32>;
        /// Gives the group's failure, if it has one.
        fn check(&self) -> Result<()>;
        fn set_timeout(&self, milliseconds: i64);
        fn extend_timeout(&self, milliseconds: i64);
        fn enable_timing(&self);
        fn sequence_number(&self) -> u64;
        fn status(&self) -> Category;
        fn is_usable(&self) -> bool;
        fn monitored_barrier_phrase(&self, timeout_ms: i64, lists_all: bool) -> String;
        fn describe(&self) -> String;
        /// Negative if the group has used none.
        fn gpu(&self) -> i32;
        /// Whether all ranks ask this after the barrier that has just ended.
        fn is_unanimous(&self) -> Result<bool>;
        fn prepare_gpu(&self, device: i32) -> Result<()>;
        fn split_gpu(&self, child: &Group, device: i32) -> Result<()>;
        /// The same on a rank that is in none of the subgroups.
        fn pass_gpu_split(&self, device: i32) -> Result<()>;
        fn allocate_peer_memory(&self, device: i32, bytes: usize) -> Result<Box<Region>>;
        fn gpu_hardware(&self, device: i32) -> Result<String>;
        fn connect_gpu(&self, device: i32) -> Result<usize>;
        fn gpu_stream(&self, device: i32) -> Result<usize>;
        fn before_gpu_release(&self, hook: UniquePtr<Callback>);
        fn register_memory(
            &self,
            device: i32,
            addr: usize,
            bytes: usize,
            symmetric: bool,
        ) -> Result<()>;
        fn deregister_memory(&self, addr: usize) -> Result<()>;
        fn add_abort_hook(&self, id: i64, hook: UniquePtr<Callback>);
        fn remove_abort_hook(&self, id: i64);
        fn abort(&self) -> Result<()>;
        fn close(&self) -> Result<()>;
    }

    extern "Rust" {
        type Work;
        fn poll(&self) -> Category;
        /// Without a limit, unless it is positive. Running out of it fails only GPU work.
        fn wait(&self, limit_ms: i64) -> Result<()>;
        fn start_timeout(&self);
        /// Whether a callback that was added now would have no other ahead of it.
        fn is_next(&self) -> bool;
        unsafe fn order_stream(&self, stream: usize) -> Result<()>;
        fn own_stream(&self, stream: &mut usize) -> Result<bool>;
        /// Empty until the work is on all of them.
        fn streams(&self) -> Vec<usize>;
        /// Negative while it is not known.
        fn source(&self) -> i64;
        /// Negative while it is not known.
        fn duration_ms(&self) -> f32;
        fn timeout_ms(&self) -> i64;
        fn sequence_number(&self) -> u64;
        fn on_finish(&self, callback: UniquePtr<Callback>);
        /// For a job that needs no turn among the callbacks.
        fn on_finish_aside(&self, job: UniquePtr<Callback>);
    }

    extern "Rust" {
        type Latch;
        fn new_latch() -> Box<Latch>;
        fn open(&self);
        fn is_open(&self) -> bool;
        /// Without a limit, unless it is positive. False if that ran out.
        fn wait(&self, limit_ms: i64) -> Result<bool>;
        fn is_in_callback() -> bool;
    }

    extern "Rust" {
        type Region;
        fn addr(&self) -> usize;
    }

    impl Box<Work> {}
}

// SAFETY: torch's stores lock themselves.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}
// SAFETY: the shim's callbacks hold only reference-counted, thread-safe objects.
unsafe impl Send for Callback {}
// SAFETY: as above.
unsafe impl Sync for Callback {}
// SAFETY: it keeps its state for each thread.
unsafe impl Send for Interrupt {}
// SAFETY: as above.
unsafe impl Sync for Interrupt {}

impl Callback {
    /// Nobody is left to catch what a callback throws.
    pub fn run_or_log(&self) {
        if let Err(error) = self.run() {
            tracing::error!("a callback failed: {error}");
        }
    }
}
