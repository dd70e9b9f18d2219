//! Serves the store to any number of clients, on one thread.

use super::wire::*;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

const LISTENER: Token = Token(usize::MAX);
/// How soon to accept again after that failed, as it does for lack of descriptors.
const RETRY: Duration = Duration::from_millis(20);

type Entries = HashMap<Vec<u8>, Vec<u8>>;

pub struct Server {
    poll: Poll,
    listener: TcpListener,
    clients: Slab<Client>,
    entries: Entries,
}

struct Client {
    stream: TcpStream,
    is_validated: bool,
    requests: Vec<u8>,
    replies: Vec<u8>,
}

impl Server {
    pub fn new(poll: Poll, listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = TcpListener::from_std(listener);
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        Ok(Self { poll, listener, clients: Slab::new(), entries: Entries::new() })
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        loop {
            let is_behind = self.accept().is_err_and(|it| it.kind() != ErrorKind::WouldBlock);
            // Only a signal makes it fail, and then there are no events.
            let _ = self.poll.poll(&mut events, is_behind.then_some(RETRY));
            for Token(key) in events.iter().map(|event| event.token()) {
                let Some(client) = self.clients.get_mut(key) else { continue };
                if client.serve(&mut self.entries).is_err() {
                    self.clients.remove(key);
                }
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        loop {
            let (mut stream, _) = self.listener.accept()?;
            stream.set_nodelay(true)?;
            let (token, both) =
                (Token(self.clients.vacant_key()), Interest::READABLE | Interest::WRITABLE);
            self.poll.registry().register(&mut stream, token, both)?;
            let (requests, replies) = Default::default();
            self.clients.insert(Client { stream, is_validated: false, requests, replies });
        }
    }
}

impl Client {
    /// An error means that it has left, or has broken the protocol.
    fn serve(&mut self, entries: &mut Entries) -> io::Result<()> {
        let end = self.stream.read_to_end(&mut self.requests);
        let (requests, mut used) = (std::mem::take(&mut self.requests), 0);
        let mut rest = &requests[..];
        loop {
            match self.answer(&mut rest, entries) {
                Ok(reply) => self.replies.extend(reply),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(error) => return Err(error),
            }
            used = requests.len() - rest.len();
        }
        self.requests.extend(&requests[used..]);
        while !self.replies.is_empty() {
            match self.stream.write(&self.replies) {
                Ok(written) => drop(self.replies.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        match end {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => Err(ErrorKind::ConnectionAborted.into()),
        }
    }

    /// Changes nothing unless the whole request is there.
    fn answer(&mut self, from: &mut &[u8], entries: &mut Entries) -> io::Result<Vec<u8>> {
        let [request] = read_array(from)?;
        Ok(match request {
            VALIDATE if read_array(from)? == MAGIC => {
                self.is_validated = true;
                Vec::new()
            }
            _ if !self.is_validated => return Err(ErrorKind::InvalidData.into()),
            SET => {
                entries.insert(read_string(from)?, read_string(from)?);
                Vec::new()
            }
            COMPARE_SET => {
                let (key, expected, desired) =
                    (read_string(from)?, read_string(from)?, read_string(from)?);
                if entries.get(&key).map_or(&[][..], Vec::as_slice) == expected {
                    entries.insert(key.clone(), desired);
                }
                string(entries.get(&key).unwrap_or(&expected))
            }
            // Clients of release 0.1.0 use these two, and must get far enough to be told so.
            GET => string(entries.get(&read_string(from)?).map_or(&[], Vec::as_slice)),
            CHECK if u64::from_ne_bytes(read_array(from)?) == 1 => {
                vec![if entries.contains_key(&read_string(from)?) { PRESENT } else { ABSENT }]
            }
            DELETE => u64::from(entries.remove(&read_string(from)?).is_some()).to_ne_bytes().into(),
            _ => return Err(ErrorKind::InvalidData.into()),
        })
    }
}
