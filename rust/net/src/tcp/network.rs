use super::reactor::Reactor;
use super::{ConnectionManager, Traffic};
use crate::{Endpoint, Listener};
use rsccl_core::Roster;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// One rank's links in one group, and the thread that makes them.
pub struct Network {
    connections: Arc<ConnectionManager>,
    reactor: JoinHandle<()>,
}

impl Network {
    /// The thread calls `wake` when a watched socket is ready, or a link has been made or refused.
    pub fn start(
        listener: Listener,
        peers: Vec<Endpoint>,
        roster: &Roster,
        wake: impl Fn(Traffic) + Send + 'static,
    ) -> io::Result<Self> {
        let connections = Arc::new(ConnectionManager::new()?);
        let reactor = Reactor::new(connections.clone(), listener, peers, roster, Box::new(wake))?;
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
