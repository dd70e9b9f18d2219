//! rsccl's own link between hosts. Kernels write frames into rings in pinned memory, and pumps carry
//! those over TCP. The ranks of one host meet over a link of their own.

pub mod job;
mod lanes;
mod link;
mod pipes;
mod reports;

pub use link::TcpLink;
