use super::reactor::Reactor;
use super::{ConnectionManager, Traffic};
use crate::{Endpoint, Listener};
use rsccl_core::{Error, Result, Roster, Supervisor, Symptom};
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
    /// It fails the group through `supervisor` if this process cannot make links any more.
    pub fn start(
        listener: Listener,
        peers: Vec<Endpoint>,
        roster: &Roster,
        supervisor: Arc<dyn Supervisor>,
        wake: impl Fn(Traffic) + Send + 'static,
    ) -> Result<Self> {
        let failed = |cause| Error::system("starting the TCP transport", cause);
        let connections = Arc::new(ConnectionManager::new().map_err(failed)?);
        let fail = move |error| drop(supervisor.diagnose(Symptom::Known(error)));
        let reactor = Reactor::new(connections.clone(), listener, peers, roster, Box::new(wake));
        let (reactor, on_panic) = (reactor.map_err(failed)?, fail.clone());
        let reactor = rsccl_os::thread::spawn("tcp", || reactor.run(fail), on_panic)?;
        Ok(Self { connections, reactor })
    }

    pub fn connections(&self) -> Arc<ConnectionManager> {
        self.connections.clone()
    }

    /// Stops the thread, and gives peers up to `linger` to acknowledge what was sent. The kernel
    /// goes on sending after that, as long as the peer stays silent.
    pub fn close(self, linger: Duration) {
        self.connections.stop();
        rsccl_os::thread::join(self.reactor);
        let start = Instant::now();
        for socket in self.connections.take_sockets() {
            while !socket.is_settled() && start.elapsed() < linger {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
