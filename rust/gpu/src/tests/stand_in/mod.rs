//! A stand-in for the driver, NCCL and the kernels. Streams are queues that run in a seeded random
//! order, and only when someone looks. Memory holds real values, and every access is checked.
//!
//! The peer link's queues and the TCP link run their real kernels, compiled for the host. The other
//! kernels are models that follow the real ones' use of memory. All but the TCP link's take only float32.

mod driver;
mod emulator;
mod kernels;
mod memory;
mod nccl;
mod side_channel;
mod tcp_kernels;
mod world;

pub use driver::Process;
pub use side_channel::ControlLinks;
pub use tcp_kernels::run_block;
pub use world::{Graph, Planted, StandIn};
