//! Non-blocking TCP sockets, without Nagle's delay, that forked children do not keep open.

use crate::address::further_addresses;
use crate::{Private, local_address, machine_id};
use rsccl_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;
use std::{fmt, io};

pub type Stream = Private<TcpStream>;

/// What a rank publishes so that others can [`connect`] to its [`Listener`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    address: SocketAddr,
    machine: u64,
    everywhere: bool,
}

impl Endpoint {
    /// Whether it shares this process's loopback interface.
    pub fn is_local(&self) -> bool {
        self.machine == machine()
    }

    /// Where to dial it from here.
    fn route(&self) -> io::Result<SocketAddr> {
        let ip = match (self.is_local(), self.address.ip()) {
            (true, ip) if self.everywhere && !ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            // It is on the master, and does not know by which address other hosts reach that.
            (false, ip) if ip.is_loopback() => {
                let master = local_address().ok().and_then(|local| local.master);
                master.filter(|ip| self.everywhere && !ip.is_loopback()).ok_or_else(|| {
                    io::Error::other(
                        "it is on another host but listens on loopback; set MASTER_ADDR or \
                         RSCCL_SOCKET_IFNAME to something that all hosts can reach",
                    )
                })?
            }
            (_, ip) => ip,
        };
        Ok(SocketAddr::new(ip, self.address.port()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

#[derive(Debug)]
pub struct Listener {
    socket: Private<TcpListener>,
    endpoint: Endpoint,
}

impl Listener {
    /// Listens on a free port of the [`local_address`].
    pub fn bind() -> Result<Self> {
        let local = local_address()?;
        Self::bind_to(local.ip, local.everywhere)
    }

    /// The same, and on each further interface that `RSCCL_SOCKET_IFNAME` names.
    pub fn bind_each() -> Result<Vec<Self>> {
        let further = further_addresses(&local_address()?)?;
        let further = further.into_iter().map(|ip| Self::bind_to(ip, false));
        [Self::bind()].into_iter().chain(further).collect()
    }

    fn bind_to(ip: IpAddr, everywhere: bool) -> Result<Self> {
        let bound = match everywhere {
            true => listen(Ipv6Addr::UNSPECIFIED.into())
                .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into())),
            false => listen(ip),
        };
        let (port, socket) = bound
            .and_then(|socket| Ok((socket.local_addr()?.port(), socket)))
            .map_err(|cause| Error::system(format_args!("listening on {ip}"), cause))?;
        let address = SocketAddr::new(ip, port);
        let endpoint = Endpoint { address, machine: machine(), everywhere };
        Ok(Self { socket, endpoint })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// The next connection, or `None` if none is waiting.
    pub fn accept(&self) -> io::Result<Option<Stream>> {
        loop {
            match Private::open(|| tune(self.socket.accept()?.0)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // The kernel wants a free descriptor before it looks at the queue.
                Err(_) if !self.has_caller() => return Ok(None),
                accepted => return accepted.map(Some),
            }
        }
    }

    fn has_caller(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Starts to connect and returns at once. Reads and writes would block until the connection is
/// made, and report the error if it is not, so a [`Handshake`](crate::Handshake) can start now.
pub fn connect(endpoint: &Endpoint) -> io::Result<Stream> {
    let address = endpoint.route()?;
    let stream = Private::open(|| tune(tcp_socket(address)?.into()))?;
    match socket2::SockRef::from(&stream).connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(stream),
    }
}

fn listen(ip: IpAddr) -> io::Result<Private<TcpListener>> {
    let address = SocketAddr::new(ip, 0);
    Private::open(|| {
        let socket = tcp_socket(address)?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(libc::SOMAXCONN)?;
        Ok(socket.into())
    })
}

fn tcp_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM, None)
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    // Address translators and firewalls forget a connection after a few idle minutes. Probes give up
    // after about 15, as Linux does with unacknowledged data, so that a short outage ends no job.
    let minute = Duration::from_secs(60);
    let probes = TcpKeepalive::new().with_time(minute).with_interval(minute / 2).with_retries(30);
    socket2::SockRef::from(&stream).set_tcp_keepalive(&probes)?;
    Ok(stream)
}

fn machine() -> u64 {
    let digest = blake3::hash(machine_id().as_bytes());
    u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
}
