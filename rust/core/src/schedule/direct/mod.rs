//! The collectives of CUDA tensors between hosts, as stages that a stream runs one after another.
//!
//! They use the [`Topology`](super::Topology)'s rails as the CPU's do, but every value goes straight to the rank that
//! adds it up. A butterfly would send unrounded sums, which have twice the bytes of `bfloat16`. So a
//! call has two hops on the network however many hosts there are, and a rank talks to one of each.
//!
//! Every element is summed in `f32` along the same tree, and rounded once: the ranks of each host in
//! order, then the hosts in order.

mod host;
mod lossy;
mod pipeline;
mod plan;
mod stage;
#[cfg(test)]
mod tests;

pub use lossy::Lossy;
pub use plan::Plan;
pub use stage::{Exchange, Part, Stage, Transfer};
