//! The control plane: ranks meet through a store, then keep a few links to each other over which
//! they learn of deaths, stalls and mismatches. No tensor data passes through here.
//!
//! The protocol is in [`rsccl_core::watch`]. This crate gives it sockets, a clock and a thread.

mod attempt;
mod clock;
mod comparison;
mod connection;
mod control_thread;
mod failed_attempts;
mod failure;
mod handle;
mod hints;
mod inbox;
mod join;
mod joiner;
mod manager;
mod member;
mod peer_info;
mod process;
mod record;
mod rejoin;
mod report;
mod reserve;
mod runner;
mod settings;
mod status_socket;
mod trace;
mod verdicts;

pub use handle::{Handle, Presence};
pub use hints::{BackendOf, GroupHints, describe_group, hint_next_group};
pub use join::{Joining, join, join_with};
pub use member::Member;
pub use rejoin::{Rejoining, rejoin};
pub use rsccl_core::watch::Ticket;
pub use rsccl_stacks::attach as attach_to_python;
pub use settings::Settings;
pub use trace::{dump_trace, set_trace_suffix, trace_directory};
