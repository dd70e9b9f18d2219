//! TCP between domains.
//!
//! Whoever drives an operation reads and writes its sockets. One thread per group does the rest: it
//! makes connections, and rings the doorbell for drivers that have gone to sleep on a socket.

mod manager;
mod messages;
mod reactor;
mod socket;

pub use manager::{ConnectionManager, Link};
pub use messages::Messages;
pub use socket::Socket;

use crate::shm::OwnDoorbell;
use reactor::Reactor;
use rsccl_core::Roster;
use rsccl_net::{Endpoint, Listener};
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub struct Network {
    connections: Arc<ConnectionManager>,
    reactor: JoinHandle<()>,
}

impl Network {
    pub fn start(
        listener: Listener,
        peers: Vec<Endpoint>,
        roster: &Roster,
        doorbell: OwnDoorbell,
    ) -> io::Result<Self> {
        let connections = Arc::new(ConnectionManager::new()?);
        let reactor = Reactor::new(connections.clone(), listener, peers, roster, doorbell)?;
        let reactor = thread::Builder::new().name("rsccl-tcp".into()).spawn(|| reactor.run())?;
        Ok(Self { connections, reactor })
    }

    pub fn connections(&self) -> Arc<ConnectionManager> {
        self.connections.clone()
    }

    /// Stops the thread, and gives peers up to `linger` to acknowledge what was sent. The kernel
    /// goes on sending after that, as long as the peer stays silent.
    pub fn close(self, linger: Duration) {
        self.connections.stop();
        let _ = self.reactor.join();
        let start = Instant::now();
        for socket in self.connections.take_sockets() {
            while !socket.is_settled() && start.elapsed() < linger {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
