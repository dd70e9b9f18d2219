//! rsccl is a guest in someone else's process. This crate is how it takes threads, cores,
//! descriptors and paths there, and writes to standard error, without depending on what the host
//! does with them.

pub mod cores;
pub mod descriptor;
pub mod path;
mod per_process;
pub mod stderr;
pub mod thread;

pub use per_process::PerProcess;
