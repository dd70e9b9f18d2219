//! Collectives, sends and receives on host memory: through shared memory among the ranks of a host,
//! and over TCP between hosts. The algorithms are in [`rsccl_core::schedule`].

mod endpoint;
mod fabric;
mod p2p;
mod peer_info;
mod pipe;
mod poll;
mod prefetch;
mod progress;
mod reduce;
mod shm;
mod streaming;
mod ticket;
mod transport;

pub use endpoint::{Config, Endpoint};
pub use transport::Transport;

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
