//! A stand-in for the driver, NCCL and the kernels. Streams are queues that run in a seeded random
//! order, and only when someone looks. Memory holds real values, and every access is checked.
//!
//! The kernels are models for float32 that follow the real ones' use of memory. They test what the
//! host passes and in which order, not the CUDA sources.

mod driver;
mod kernels;
mod memory;
mod nccl;
mod side_channel;
mod world;

pub use driver::Process;
pub use side_channel::ControlLinks;
pub use world::{Graph, Planted, StandIn};
