//! rsccl's own collectives, for ranks of one host that can map each other's GPU memory.

mod all_reduce;
mod mailbox;
mod neighbours;
mod region;
mod tuning;

pub use all_reduce::Arena;
pub use mailbox::Mailboxes;
pub use neighbours::Neighbours;
pub use region::{Region, Regions};
pub use tuning::tuning_file;
