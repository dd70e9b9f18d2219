//! Groups of ranks that run collectives on CPU and GPU memory.
//!
//! It needs neither Python nor torch. [`Group::from_env`] joins a job that `torchrun --no-python`
//! started, and the group's safe methods work on slices:
//!
//! ```
//! use rsccl_engine::{Group, Options, ReduceOp};
//! use std::time::Duration;
//!
//! let group = Group::from_env(Duration::from_secs(60), Options::default())?;
//! let mut ranks = [1_u64];
//! group.all_reduce(&mut ranks, ReduceOp::Sum)?;
//! assert_eq!(ranks, [group.size() as u64]);
//! # Ok::<(), rsccl_engine::Error>(())
//! ```
//!
//! Beneath those, [`Group::join`] meets the other ranks through any [`Store`], and
//! [`Group::enqueue`] takes a batch of [`Operation`]s on host or GPU memory, blocking or not. The
//! CUDA driver and NCCL are loaded when a call first names a GPU.
//!
//! An [`Error`] names the rank at fault. Its [`ErrorKind`] says whether the group is still usable.

#![warn(missing_docs)]

mod callbacks;
mod comparison;
mod config;
mod ending;
mod epoch;
mod estimates;
mod group;
mod idleness;
mod launcher;
mod lent;
#[cfg(feature = "logging")]
mod logging;
mod method;
mod notifier;
mod process;
mod reforming;
mod released;
mod settings;
mod slices;
mod submit;
mod suspending;
mod tcp_store;
mod timeouts;
mod unanimity;
mod watchdog;
mod work;

pub use callbacks::{Latch, is_in_callback};
pub use config::{Config, Membership};
pub use group::Group;
#[cfg(feature = "logging")]
pub use logging::start_logging;
pub use method::Method;
pub use process::{operation_counts, prepare_exit, set_interrupt};
pub use reforming::Reform;
pub use released::{Algorithm, Op, Options};
pub use rsccl_control::{Handle, dump_trace};
pub use rsccl_core::{
    AlgorithmName, Buffer, Codec, Compression, DType, Done, Error, ErrorKind, Factor, Kind,
    LocalTransport, NetworkTransport, Op as Operation, Outcome, Parts, Rank, ReduceOp, Result,
    Store,
};
#[doc(hidden)]
pub use rsccl_gpu::network_objection;
#[doc(hidden)]
pub use rsccl_gpu::{Gpu, Scaling};
pub use rsccl_gpu::{
    MemoryUse, NcclConfig, Region, Stream, allocate, compile_kernels, free, nccl_version,
    tunable_algorithms, tuning_file,
};
pub use rsccl_gpu::{nvshmem, raw};
pub use rsccl_net::hint_master;
pub use settings::log_level;
pub use slices::Element;
pub use submit::{Call, Place};
pub use tcp_store::TcpStore;
pub use work::Work;
