//! How a channel's ranks find out where they all are, and trade handles.

mod crowding;
mod exchange;
mod hardware;
mod holdings;
mod local;
mod network;
mod topology;

pub use exchange::{Bootstrap, Member};
pub use holdings::{Holding, Holdings, MemoryKind};
pub use local::{LocalTopology, PeerInfo};
pub use network::{MOST_HOSTS, NetworkTopology, network_objection};
pub use topology::{Level, LinkKind, Topology};
