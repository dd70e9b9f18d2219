//! What the control plane and the TCP transport share: which host this is, where to listen, and how
//! a connection proves that it belongs to the job.

mod address;
mod handshake;
mod host;
mod private;
mod socket;

pub use address::{LocalAddress, hint_master, local_address};
pub use handshake::{Claim, Handshake, Refusal, Secret};
pub use host::{host_id, host_name, machine_id};
pub use private::Private;
pub use socket::{Endpoint, Listener, Stream, connect};

/// Ranks work together only if this is equal.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// The first of `names` that is set and not empty, with its value.
fn setting(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| {
        std::env::var(name).ok().filter(|value| !value.is_empty()).map(|value| (name, value))
    })
}
