//! The control plane: ranks meet through a store, then keep a few links to each other over which they
//! learn of deaths, stalls and mismatches. No tensor data passes through here.
//!
//! The protocol is in [`rsccl_core::watch`]. This crate gives it sockets, a clock and a thread.

mod card;
mod clock;
mod connection;
mod hub;
mod join;
mod member;
mod process;
mod record;
mod seat;
mod switchboard;
mod trace;

pub use join::{Joining, join};
pub use member::Member;
pub use rsccl_core::watch::Ticket;
pub use trace::{dump_trace, trace_directory};
