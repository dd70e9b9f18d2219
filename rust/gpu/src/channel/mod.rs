//! A channel is a set of links, a stream, and the calls in flight on them.

mod completion;
pub mod connect;
mod context;
mod in_flight;
mod launch;
mod peer_order;
mod replays;
mod state;
pub mod teardown;
mod work;

pub use context::{Config, GroupContext, Journal};
pub use in_flight::Receipts;
pub use launch::Request;
pub use state::{Channel, Origin};
pub use teardown::{Ending, finish_teardowns};
pub use work::Work;
pub(crate) use work::{EndEvent, SubWork};
