//! Collectives on GPU memory. A group has one NCCL communicator and stream for its collectives,
//! and one for each peer that it sends to or receives from. Ranks that share a GPU get mailboxes
//! in place of a communicator.

mod channel;
mod choice;
mod connect;
mod device;
mod emulate;
mod exchange;
mod flights;
mod kernels;
mod landing;
mod launch;
mod marker;
mod memory;
pub mod nvshmem;
mod pace;
mod peer;
mod platform;
mod quantize;
pub mod raw;
mod replay;
mod shutdown;
mod teardown;
#[cfg(test)]
mod tests;
mod transport;
mod work;

pub use kernels::compile_all as compile_kernels;
pub use memory::{allocate, free};
pub use peer::{Region, tuning_file};
pub use platform::{NcclConfig, Stream, nccl_version};
pub use teardown::finish_teardowns;
pub use transport::{Call, Config, Journal, Mode, Transport};
pub use work::Work;
