//! Links that carry tensor data over TCP, for any kind of device.
//!
//! Whoever drives an operation reads and writes its sockets. One thread per group does the rest: it
//! makes connections, and wakes drivers that have gone to sleep on a socket. A GPU cannot drive a
//! socket, so it has [`Pumps`] do that.

pub mod compression;
mod manager;
mod messages;
mod network;
mod pipe;
mod pump;
mod reactor;
mod round_trip;
mod socket;

pub use manager::{ConnectionManager, Link};
pub use messages::Messages;
pub use network::Network;
pub use pipe::{Direction, Ring};
pub use pump::{Client, Demand, Pumps};
pub use socket::{Socket, Traffic};
