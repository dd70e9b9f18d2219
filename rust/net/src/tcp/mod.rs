//! Links that carry tensor data over TCP, for any kind of device.
//!
//! Whoever drives an operation reads and writes its sockets. One thread per group does the rest: it
//! makes connections, and wakes drivers that have gone to sleep on a socket.

mod manager;
mod messages;
mod network;
mod reactor;
mod socket;

pub use manager::{ConnectionManager, Link};
pub use messages::Messages;
pub use network::Network;
pub use socket::{Socket, Traffic};
