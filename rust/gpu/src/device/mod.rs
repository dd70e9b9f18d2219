//! One GPU as all groups share it.

mod cache;
mod context;
mod devices;
mod kernels;
mod marker;
mod polling;
mod pool;

pub use cache::user_cache;
pub use context::{Device, Entered};
pub use devices::Devices;
pub use kernels::{Kernel, KernelFactor, Module, Source, is_arithmetic, is_float};
pub use marker::Unmarked;
pub use polling::{poll_for, poll_until};
pub use pool::Pooled;
#[cfg(test)]
pub use {cache::DiskCache, kernels::Kernels};
