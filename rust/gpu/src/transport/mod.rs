//! The entry: routes a batch to channels, and ends a group.

mod channels;
mod estimates;
mod notices;
mod pair_state;
mod pairs;
mod peer_memory;
mod registration;
mod roll_call;
mod routing;
mod selection;
mod shutdown;
mod splitting;
mod submission;
mod suspending;

pub use registration::{allocate, free};
pub use routing::Transport;
pub use submission::{Mode, Submission};
pub use suspending::MemoryUse;
