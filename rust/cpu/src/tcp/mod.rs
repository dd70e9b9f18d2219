//! TCP between islands.
//!
//! Whoever drives an operation reads and writes its sockets. One thread per group does the rest: it
//! makes connections, and rings the bell for drivers that have gone to sleep on a socket.

mod messages;
mod reactor;
mod socket;
mod switchboard;

pub use messages::Messages;
pub use socket::Socket;
pub use switchboard::{Link, Switchboard};

use crate::shm::OwnBell;
use reactor::Reactor;
use rsccl_core::Roster;
use rsccl_net::{Endpoint, Listener};
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub struct Network {
    switchboard: Arc<Switchboard>,
    reactor: JoinHandle<()>,
}

impl Network {
    pub fn start(
        listener: Listener,
        peers: Vec<Endpoint>,
        roster: &Roster,
        bell: OwnBell,
    ) -> io::Result<Self> {
        let switchboard = Arc::new(Switchboard::new()?);
        let reactor = Reactor::new(switchboard.clone(), listener, peers, roster, bell)?;
        let reactor = thread::Builder::new().name("rsccl-tcp".into()).spawn(|| reactor.run())?;
        Ok(Self { switchboard, reactor })
    }

    pub fn switchboard(&self) -> Arc<Switchboard> {
        self.switchboard.clone()
    }

    /// Stops the thread, and gives peers up to `linger` to acknowledge what was sent. The kernel
    /// goes on sending after that, as long as the peer stays silent.
    pub fn close(self, linger: Duration) {
        self.switchboard.stop();
        let _ = self.reactor.join();
        let start = Instant::now();
        for socket in self.switchboard.take_sockets() {
            while !socket.is_settled() && start.elapsed() < linger {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
