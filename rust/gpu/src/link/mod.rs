//! What moves bytes between GPUs.

mod interface;
mod levels;
pub mod mailbox;
mod nccl;
mod one_step;
pub mod outbox;
pub mod peer;
pub mod program;
pub mod queues;
mod schedules;
pub mod tcp;
mod watch;

pub use interface::Link;
pub use levels::Links;
pub use nccl::NcclLink;
pub use peer::PeerLink;
pub use program::{Program, Writer};
pub use watch::{Beacon, THREADS, Watch};
