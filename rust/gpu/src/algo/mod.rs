//! Who sends what to whom. Each algorithm is one file, and `registry` lists them.

mod algorithm;
mod batch;
mod launcher;
mod moves;
pub mod peer_sum;
mod registry;
mod selector;
mod tuning;

mod broadcast_sum;
mod gather_sum;
mod native;
mod quantized;
pub mod rank_order;
mod ring;
mod two_shot;

pub use batch::Batch;
pub use launcher::{Launcher, PeerAccess};
pub use registry::{algorithm_names, compile_kernels, is_deterministic, objection};
pub use selector::Selector;
pub use tuning::tuning_file;
