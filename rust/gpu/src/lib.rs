//! Collectives on GPU memory. A group has one channel for its collectives, and one for each peer
//! that it sends to or receives from.
//!
//! Each folder uses only those below it in this list:
//!
//! | Folder | Job |
//! |---|---|
//! | `interop` | raw NCCL handles, NVSHMEM |
//! | `transport` | the entry: routes a batch to channels, and ends a group |
//! | `channel` | streams, calls in flight, completion, graph replays |
//! | `algo` | the registry, the selector, tuning, one file for each algorithm |
//! | `link` | what moves bytes: NCCL, peer memory, mailboxes |
//! | `memory` | memory that all ranks allocate together |
//! | `bootstrap` | the topology, and the exchange of handles |
//! | `device` | contexts, pools, compiled kernels and their cache |
//! | `sys` | the driver, NCCL and NVRTC, behind traits |

#![warn(missing_docs)]

mod algo;
mod bootstrap;
mod channel;
mod device;
mod interop;
mod link;
mod memory;
mod sys;
#[cfg(test)]
mod tests;
mod transport;

pub use algo::{
    Scaling, algorithm_names, compile_kernels, is_deterministic, objection, tunable_algorithms,
    tuning_file,
};
pub use bootstrap::network_objection;
pub use channel::{Config, Journal, Work, finish_teardowns};
pub use interop::streams::Gpu;
pub use interop::{nvshmem, raw};
pub use memory::Region;
pub use sys::{NcclConfig, Stream, nccl_version};
pub use transport::{MemoryUse, Mode, Submission, Transport, allocate, free};
