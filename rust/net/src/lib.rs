//! Which host this is, where to listen, how a connection proves that it belongs to the job, and the
//! [`tcp`] links that carry tensor data between hosts.

mod address;
pub mod clock;
mod descriptors;
mod handshake;
mod host;
mod interface_filter;
mod private;
mod random;
mod settings;
mod socket;
pub mod tcp;

pub use address::{
    LocalAddress, hint_master, ignore_master, interface_only_for_nccl, local_address,
};
pub use descriptors::DescriptorSocket;
pub use handshake::{Claim, Handshake, Refusal, Secret, VERSION, WIRE_VERSION};
pub use host::{boot_id, host_id, host_name, machine_id};
pub use private::Private;
pub use random::random;
pub use socket::{Endpoint, Listener, Stream, connect};
