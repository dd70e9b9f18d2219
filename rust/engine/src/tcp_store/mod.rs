//! The part of torch's `TCPStore` protocol that a [`Store`] needs, as client and as server.

mod server;
mod wire;

use crate::process::interrupted;
use parking_lot::Mutex;
use rsccl_core::{Error, ErrorKind, Result, Store};
use rsccl_os::{descriptor, thread};
use server::Server;
use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use wire::*;

/// What a read gives for a key that is missing.
const NONE: &[u8] = b"\0none";
const DIAL_LIMIT: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);

/// A client of the store that `torchrun` keeps, or of one that [`TcpStore::serve`] does.
pub struct TcpStore {
    connection: Mutex<TcpStream>,
    address: SocketAddr,
    prefix: String,
}

impl TcpStore {
    /// Waits up to `timeout` for the server to appear, and as long for each answer. Every key gets
    /// `prefix`, which sets one use of the store apart from the others.
    pub fn connect(host: &str, port: u16, prefix: &str, timeout: Duration) -> Result<Self> {
        let start = Instant::now();
        loop {
            match dial(host, port, timeout) {
                Ok((stream, address)) => {
                    return Ok(Self { connection: stream.into(), address, prefix: prefix.into() });
                }
                Err(cause) if start.elapsed() >= timeout => {
                    let what = format!("no store answered at {host}:{port} in {timeout:.1?}");
                    return Err(Error::new(ErrorKind::Store, format_args!("{what}: {cause}")));
                }
                Err(_) if interrupted() => return Err(Error::interrupted()),
                Err(_) => std::thread::sleep(REDIAL),
            }
        }
    }

    /// Serves a store to whoever reaches `listener`, until the process ends.
    pub fn serve(listener: TcpListener) -> Result<()> {
        let server = descriptor::open(mio::Poll::new).and_then(|poll| Server::new(poll, listener));
        let server = server.map_err(|cause| Error::system("serving a store", cause))?;
        // After a panic the connections close, which their clients report.
        thread::spawn("store", move || server.run(), drop).map(drop)
    }

    /// Sends a request about `key`, and reads the answer with `read`.
    fn ask<T>(
        &self,
        request: u8,
        key: &str,
        values: &[&[u8]],
        read: impl FnOnce(&mut TcpStream) -> io::Result<T>,
    ) -> Result<T> {
        let key = string(format!("/{}{key}", self.prefix).as_bytes());
        let values = values.iter().flat_map(|value| string(value));
        let request: Vec<_> = [request].into_iter().chain(key).chain(values).collect();
        let mut connection = self.connection.lock();
        connection.write_all(&request).and_then(|()| read(&mut connection)).map_err(|cause| {
            // A late answer would be taken for that of the next request.
            let _ = connection.shutdown(Shutdown::Both);
            let cause = match cause.kind() {
                io::ErrorKind::UnexpectedEof => "its server has ended, or is an older rsccl".into(),
                _ => cause.to_string(),
            };
            Error::new(
                ErrorKind::Store,
                format_args!("the store at {} failed: {cause}", self.address),
            )
        })
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(SET, key, &[value], |_| Ok(()))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        // Torch's server may hang up on a plain read of a key that was removed just after a check.
        let value = self.ask(COMPARE_SET, key, &[NONE, NONE], read_string)?;
        Ok(Some(value).filter(|value| value != NONE))
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.ask(DELETE, key, &[], read_array::<8>).map(drop)
    }
}

fn dial(host: &str, port: u16, timeout: Duration) -> io::Result<(TcpStream, SocketAddr)> {
    let mut failure = io::Error::other("the host has no address");
    for address in (host, port).to_socket_addrs()? {
        match descriptor::open(|| TcpStream::connect_timeout(&address, DIAL_LIMIT)) {
            Ok(mut stream) => {
                let limit = Some(timeout.max(DIAL_LIMIT));
                stream.set_nodelay(true)?;
                stream.set_read_timeout(limit)?;
                stream.set_write_timeout(limit)?;
                stream.write_all(&[&[VALIDATE][..], &MAGIC].concat())?;
                return Ok((stream, address));
            }
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}
