//! Where `rsccl status` asks. python/rsccl/_status is the other end.
//!
//! The socket is bound to a file that is opened and at once removed. It can then be reached only
//! as `/proc/PID/fd/N`, which works across namespaces, is closed to other users, and leaves nothing
//! behind when the process is killed.
//!
//! A client gets a line of JSON that says who this is. If it writes a byte, it gets a second line
//! with the job's status.

use rsccl_core::Rank;
use rsccl_core::watch::JobStatus;
use rsccl_net::{Private, random};
use rustix::fs::{Mode, OFlags};
use rustix::net::{SendFlags, sockopt};
use serde::Serialize;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

const PROTOCOL_VERSION: u32 = 1;
const MOST_CLIENTS: usize = 16;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Enough to tell the jobs of a host apart.
#[derive(Serialize)]
pub struct Identity {
    /// Absent until the first group has formed.
    pub job: Option<String>,
    pub size: usize,
    pub rank: Rank,
    /// The job's ranks among the processes that this one can see.
    pub pids: Vec<u32>,
}

/// Both may block, and give `None` if the process has no group any more.
pub trait StatusSource: Send + Sync + 'static {
    fn identity(&self) -> Option<Identity>;
    fn status(&self) -> Option<Arc<JobStatus>>;
}

pub struct StatusSocket {
    listener: Private<UnixListener>,
    _file: Private<OwnedFd>,
    /// Each client's thread holds a clone.
    clients: Arc<()>,
}

impl StatusSocket {
    pub fn bind() -> io::Result<Self> {
        Self::bind_in(Path::new("/dev/shm")).or_else(|_| Self::bind_in(&std::env::temp_dir()))
    }

    fn bind_in(directory: &Path) -> io::Result<Self> {
        let path = directory.join(format!("rsccl-status-{:016x}", u64::from_le_bytes(random())));
        let listener = Private::open(|| UnixListener::bind(&path))?;
        let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let file = Private::open(|| Ok(rustix::fs::open(&path, flags, Mode::empty())?));
        std::fs::remove_file(&path)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, _file: file?, clients: Arc::default() })
    }

    /// Serves each waiting client on a thread of its own, so that none can hold up the caller.
    pub fn accept(&self, source: &Arc<impl StatusSource>) {
        while let Ok(client) = Private::open(|| Ok(self.listener.accept()?.0)) {
            let user = sockopt::socket_peercred(&client).map(|peer| peer.uid);
            if user == Ok(rustix::process::geteuid())
                && Arc::strong_count(&self.clients) <= MOST_CLIENTS
            {
                let (source, place) = (source.clone(), self.clients.clone());
                let answer = move || drop((serve(&client, &*source), place));
                let _ = rsccl_os::thread::spawn("status", answer, drop);
            }
        }
    }
}

impl AsRawFd for StatusSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.listener.as_raw_fd()
    }
}

fn serve(mut client: &UnixStream, source: &impl StatusSource) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let Some(identity) = source.identity() else { return Ok(()) };
    send(client, &Greeting { version: PROTOCOL_VERSION, identity })?;
    client.read_exact(&mut [0])?;
    let Some(status) = source.status() else { return Ok(()) };
    send(client, &Reply { text: status.to_string(), status: &status })
}

#[derive(Serialize)]
struct Greeting {
    version: u32,
    identity: Identity,
}

#[derive(Serialize)]
struct Reply<'a> {
    text: String,
    status: &'a JobStatus,
}

/// A client that has gone must not raise SIGPIPE in the job.
fn send(client: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    let mut rest = &line[..];
    while !rest.is_empty() {
        let write = || rustix::net::send(client, rest, SendFlags::NOSIGNAL);
        rest = &rest[rustix::io::retry_on_intr(write)?..];
    }
    Ok(())
}
