//! What moves bytes between GPUs.

mod interface;
mod levels;
pub mod mailbox;
mod nccl;
pub mod peer;

pub use levels::Links;
pub use nccl::NcclLink;
pub use peer::PeerLink;
