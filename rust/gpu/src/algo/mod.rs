//! Who sends what to whom. Each algorithm is one file, and `registry` lists them.

mod algorithm;
mod batch;
mod launcher;
mod moves;
pub mod peer_sum;
mod registry;
mod scaling;
mod selector;
mod tuning;
mod untuned;

mod broadcast_sum;
mod copy_engines;
mod direct;
mod gather_sum;
mod native;
mod quantized;
pub mod rank_order;
mod relay;
mod ring;
mod rms_norm;
mod through_nccl;
mod two_shot;

pub use batch::Batch;
pub use launcher::{Launcher, PeerAccess};
pub use registry::{
    algorithm_names, compile_kernels, is_deterministic, objection, tunable_algorithms,
};
pub use scaling::Scaling;
pub use selector::Selector;
pub use tuning::tuning_file;
