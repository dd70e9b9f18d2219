//! One direction of a byte stream between two devices: a ring in memory at each end, and a
//! connection between the rings. The device fills or drains its ring, and a pump does the rest.

use super::{ConnectionManager, Link, Socket};
use rsccl_core::Rank;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Out,
    In,
}

/// Two counts of all bytes so far, then the bytes. An empty ring may be zeroed at any position.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub addr: usize,
}

impl Ring {
    /// The offsets of what has been written, what has been read, the flusher, and the bytes.
    const HEAD: usize = 0;
    const TAIL: usize = 128;
    const FLUSHER: usize = 136;
    const DATA: usize = 256;
    const CAPACITY: usize = 256 << 10;
    pub const BYTES: usize = Self::DATA + Self::CAPACITY;
    /// The pump sets it in its own count, which will grow no more.
    const CLOSED: u64 = 1 << 63;

    /// # Safety
    /// The ring's memory is mapped.
    pub unsafe fn is_empty(self) -> bool {
        // SAFETY: the caller vouches for it.
        let [head, tail] = unsafe { self.counts() };
        head.load(Acquire) == tail.load(Acquire)
    }

    /// Shows the device which of its kernels will wait until the ring is empty, or zero for each.
    ///
    /// # Safety
    /// The ring's memory is mapped.
    pub unsafe fn set_flusher(self, ticket: u32) {
        // SAFETY: the caller vouches for the memory, and the word is aligned.
        unsafe { AtomicU32::from_ptr((self.addr + Self::FLUSHER) as _) }.store(ticket, Release);
    }

    unsafe fn counts<'a>(self) -> [&'a AtomicU64; 2] {
        // SAFETY: the caller vouches for the memory, which is aligned and used only atomically here.
        [Self::HEAD, Self::TAIL].map(|at| unsafe { AtomicU64::from_ptr((self.addr + at) as _) })
    }
}

pub(super) struct Pipe {
    pub peer: Rank,
    /// Tells it from the others between the two.
    number: u8,
    pub lane: usize,
    pub direction: Direction,
    ring: Ring,
    socket: Option<Socket>,
    /// The socket was not ready for the last call, and no poll has said otherwise since.
    pub is_blocked: bool,
    /// Why it has ended.
    pub end: Option<String>,
}

impl Pipe {
    /// # Safety
    /// The ring outlives the pipe, and nothing else acts as its pump.
    pub unsafe fn new(
        peer: Rank,
        number: u8,
        lane: usize,
        direction: Direction,
        ring: Ring,
    ) -> Self {
        Self { peer, number, lane, direction, ring, socket: None, is_blocked: false, end: None }
    }

    /// The socket, if the pipe has something to do once that is ready.
    pub fn awaited(&self) -> Option<&Socket> {
        self.socket.as_ref().filter(|_| self.is_blocked && self.end.is_none())
    }

    /// Moves what can be moved in one system call, and says whether that was anything.
    pub fn advance(&mut self, connections: &ConnectionManager) -> bool {
        if self.is_blocked || self.end.is_some() {
            return false;
        }
        // SAFETY: the pipe's maker vouches for the ring.
        let [head, tail] = unsafe { self.ring.counts() };
        let (own, limit) = match self.direction {
            Direction::Out => (tail, head.load(Acquire)),
            Direction::In => (head, tail.load(Acquire) + Ring::CAPACITY as u64),
        };
        let position = own.load(Relaxed);
        let at = position as usize % Ring::CAPACITY;
        let length = (limit.wrapping_sub(position) as usize).min(Ring::CAPACITY - at);
        match self.transfer(connections, self.ring.addr + Ring::DATA + at, length) {
            Ok(0) => return false,
            Ok(moved) => {
                // A short count means that the next call would find the socket full or empty.
                self.is_blocked = moved < length;
                own.store(position + moved as u64, Release);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.is_blocked = true;
                return false;
            }
            Err(error) => {
                self.end = Some(error.to_string());
                own.store(position | Ring::CLOSED, Release);
            }
        }
        true
    }

    fn transfer(
        &mut self,
        from: &ConnectionManager,
        addr: usize,
        length: usize,
    ) -> io::Result<usize> {
        if self.socket.is_none() {
            let dials = self.direction == Direction::Out;
            let link = if dials { Link::PipeTo } else { Link::PipeFrom }(self.peer, self.number);
            self.socket = from.link(link, dials).map_err(io::Error::other)?;
        }
        let Some(mut stream) = self.socket.as_ref().filter(|_| length > 0).map(Socket::stream)
        else {
            return Ok(0);
        };
        // SAFETY: the range is in the ring, and the counts keep the device out of it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, length) };
        match self.direction {
            Direction::Out => stream.write(bytes),
            Direction::In => match stream.read(bytes)? {
                0 => Err(io::Error::other("it closed the connection")),
                read => Ok(read),
            },
        }
    }
}
