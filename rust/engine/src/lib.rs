//! Groups of ranks that run collectives on CPU and GPU memory.
//!
//! [`Group::join`] meets the other ranks through a [`Store`]. [`Group::submit`] takes a batch of
//! [`Op`]s and routes it to the CPU or GPU transport.

mod ending;
mod group;
mod notifier;
mod process;
mod settings;
mod submit;
mod timeouts;
mod watchdog;
mod work;

pub use group::{Group, Membership, Options};
pub use process::{operation_counts, prepare_exit, set_interrupt};
pub use rsccl_control::dump_trace;
pub use rsccl_core::{
    Algorithm, Buffer, DType, Done, Error, ErrorKind, Factor, Kind, Op, Outcome, Parts, Rank,
    ReduceOp, Result, Store,
};
pub use rsccl_gpu::{
    NcclConfig, Region, Stream, allocate, compile_kernels, free, nccl_version, tuning_file,
};
pub use rsccl_gpu::{nvshmem, raw};
pub use rsccl_net::hint_master;
pub use settings::log_level;
pub use submit::{Call, Place};
pub use work::Work;
