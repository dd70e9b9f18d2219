//! The CPU collectives, written against a [`Fabric`] that moves the bytes.
//!
//! Ranks that share memory form a shared-memory *domain*. They advance in rounds, and at the end of
//! each round every pair swaps two *staging slots* (see [`Layout`]). Domains exchange messages over
//! ordered streams. Every round and every message carries the call's signature, and every call
//! opens with the same pattern of rounds and messages, so ranks that disagree find out whatever
//! they went on to choose.
//!
//! A schedule is a future only so that it can pause. It registers no waker: its driver polls it.
//!
//! [`direct`] has the collectives of CUDA tensors between hosts, on the same topology.

mod collective;
pub mod direct;
mod dispatch;
mod domain_moves;
mod domain_reductions;
mod fabric;
mod fault;
mod layout;
mod mismatch;
mod network_moves;
mod network_reductions;
mod openings;
mod quantized;
#[cfg(test)]
mod simulator;
mod span;
#[cfg(test)]
mod tests;
mod topology;

pub use dispatch::Schedule;
pub use fabric::{Fabric, Form, Reduction, RoundHeader, Term};
pub use fault::{Fault, Step};
pub use layout::{Layout, Sizes};
pub use mismatch::{Envelope, PackedSignature, calls_differ};
pub use span::{Span, any_overlap};
pub use topology::Topology;
