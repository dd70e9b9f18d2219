//! The entry: routes a batch to channels, and ends a group.

mod peer_memory;
mod registration;
mod routing;
mod selection;
mod shutdown;

pub use registration::{allocate, free};
pub use routing::{Mode, Submission, Transport};
