//! A two-way stream of bytes that never blocks, whatever carries it.

use crate::shm::{Mapping, Ring, Rounds, ShmDomain, Topics};
use rsccl_core::schedule::Span;
use rsccl_net::tcp::Socket;
use std::io;
use std::sync::Arc;

/// The part of a channel that carries the receiver's answers.
const BACKWARD_BYTES: usize = Ring::HEADER + 768;

pub enum Pipe {
    Memory { outgoing: Ring, incoming: Ring, owner: Owner },
    Socket(Socket),
}

/// What keeps the rings of a pipe mapped.
#[derive(Clone)]
pub enum Owner {
    /// With the member at the other end.
    ShmDomain(Arc<ShmDomain>, usize),
    Process {
        _mapping: Arc<Mapping>,
    },
}

impl Pipe {
    /// One end of the channel between two members of a domain. Each end must be made only once.
    pub fn in_domain(domain: &Arc<ShmDomain>, peer: usize, sending: bool) -> Self {
        let (from, to) = if sending { (domain.me, peer) } else { (peer, domain.me) };
        let channel = Span { addr: domain.layout.channel(from, to), len: domain.layout.channel };
        Self::over(channel, sending, Owner::ShmDomain(domain.clone(), peer))
    }

    /// The sending and the receiving end of a channel within this process.
    pub fn pair(bytes: usize) -> io::Result<(Self, Self)> {
        let mapping = Mapping::private(bytes)?;
        let channel = Span { addr: mapping.addr(), len: bytes };
        let owner = Owner::Process { _mapping: Arc::new(mapping) };
        Ok((Self::over(channel, true, owner.clone()), Self::over(channel, false, owner)))
    }

    fn over(channel: Span, sending: bool, owner: Owner) -> Self {
        let backward = channel.window(0, BACKWARD_BYTES);
        let forward = channel.window(BACKWARD_BYTES, usize::MAX);
        let (outgoing, incoming) = if sending { (forward, backward) } else { (backward, forward) };
        // SAFETY: channels are aligned, start out zeroed and exceed both headers; `owner` keeps
        // this one mapped; and the other end takes the opposite roles.
        let (outgoing, incoming) =
            unsafe { (Ring::new(outgoing, true), Ring::new(incoming, false)) };
        Self::Memory { outgoing, incoming, owner }
    }

    pub fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Memory { .. } => None,
        }
    }

    /// Writes a prefix of `spans`, and returns its length.
    ///
    /// # Safety
    /// The spans are readable.
    pub unsafe fn write(&mut self, spans: &[Span]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the spans.
        unsafe {
            match self {
                Self::Memory { outgoing, owner, .. } => {
                    Ok(owner.announce(outgoing.transfer(spans)))
                }
                Self::Socket(socket) => socket.write(spans),
            }
        }
    }

    /// Fills a prefix of `span`, and returns its length. The end of the stream is an error.
    ///
    /// # Safety
    /// The span is writable.
    pub unsafe fn read(&mut self, span: Span) -> io::Result<usize> {
        // SAFETY: the caller vouches for the span.
        unsafe {
            match self {
                Self::Memory { incoming, owner, .. } => {
                    Ok(owner.announce(incoming.transfer(&[span])))
                }
                Self::Socket(socket) => socket.read(&[span]),
            }
        }
    }
}

impl Owner {
    /// The other end may be asleep, waiting for the data or for the room.
    #[inline]
    fn announce(&self, moved: usize) -> usize {
        if let (Self::ShmDomain(domain, peer), 1..) = (self, moved) {
            domain.doorbell(*peer).ring(Topics::TRANSFERS);
        }
        moved
    }
}
