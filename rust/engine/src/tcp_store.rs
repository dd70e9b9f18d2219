//! The part of torch's `TCPStore` protocol that a [`Store`] needs, as client and as server.
//!
//! A request is one byte and its arguments. Integers have the host's byte order, and a string is
//! its length in 64 bits and then its bytes.

use crate::process::interrupted;
use parking_lot::Mutex;
use rsccl_core::{Error, ErrorKind, Result, Store};
use rsccl_os::{descriptor, thread};
use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const DELETE: u8 = 8;
const MAGIC: [u8; 4] = 0x3C85_F7CE_u32.to_ne_bytes();
const PRESENT: u8 = 0;
const ABSENT: u8 = 1;

const LONGEST_STRING: u64 = 8 << 20;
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
        // After a panic the connection closes, which its client reports.
        let accept = move || {
            let entries = Arc::default();
            for client in listener.incoming() {
                let entries = Arc::clone(&entries);
                let serve = |it| thread::spawn("store", move || _ = answer(&it, &entries), drop);
                if !client.is_ok_and(|client| serve(client).is_ok()) {
                    std::thread::sleep(REDIAL);
                }
            }
        };
        thread::spawn("store", accept, drop).map(drop)
    }

    /// Sends `head`, the key and `value`, and reads the answer with `read`.
    fn ask<T>(
        &self,
        head: &[u8],
        key: &str,
        value: Option<&[u8]>,
        read: impl FnOnce(&mut TcpStream) -> io::Result<T>,
    ) -> Result<T> {
        let key = string(format!("/{}{key}", self.prefix).as_bytes());
        let request = [head, &key, &value.map(string).unwrap_or_default()].concat();
        let mut connection = self.connection.lock();
        connection.write_all(&request).and_then(|()| read(&mut connection)).map_err(|cause| {
            // A late answer would be taken for that of the next request.
            let _ = connection.shutdown(Shutdown::Both);
            Error::new(
                ErrorKind::Store,
                format_args!("the store at {} failed: {cause}", self.address),
            )
        })
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(&[SET], key, Some(value), |_| Ok(()))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let check_one = [&[CHECK][..], &1_u64.to_ne_bytes()].concat();
        let is_present = self.ask(&check_one, key, None, read_array)? == [PRESENT];
        is_present.then(|| self.ask(&[GET], key, None, read_string)).transpose()
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.ask(&[DELETE], key, None, read_array::<8>).map(drop)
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

/// Answers a client until it leaves or breaks the protocol.
fn answer(mut client: &TcpStream, entries: &Mutex<HashMap<Vec<u8>, Vec<u8>>>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let requests = &mut BufReader::new(client);
    if read_array(requests)? != [VALIDATE] || read_array(requests)? != MAGIC {
        return Ok(());
    }
    loop {
        let [request] = read_array(requests)?;
        if request == CHECK && u64::from_ne_bytes(read_array(requests)?) != 1 {
            return Ok(());
        }
        let key = read_string(requests)?;
        let reply = match request {
            SET => {
                let value = read_string(requests)?;
                entries.lock().insert(key, value);
                continue;
            }
            GET => string(entries.lock().get(&key).map_or(&[], Vec::as_slice)),
            CHECK => vec![if entries.lock().contains_key(&key) { PRESENT } else { ABSENT }],
            DELETE => u64::from(entries.lock().remove(&key).is_some()).to_ne_bytes().into(),
            _ => return Ok(()),
        };
        client.write_all(&reply)?;
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn read_string(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u64::from_ne_bytes(read_array(from)?);
    if length > LONGEST_STRING {
        return Err(io::Error::other("it does not speak the store's protocol"));
    }
    let mut bytes = vec![0; length as usize];
    from.read_exact(&mut bytes).map(|()| bytes)
}
