//! Where drivers ask for connections and the reactor leaves them.

use super::Socket;
use crate::Private;
use parking_lot::Mutex;
use rsccl_core::Rank;
use rustix::event::{EventfdFlags, epoll, eventfd};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A connection, by its use and its peer. Each use has its own, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// The lower rank dials.
    Collectives(Rank),
    /// This rank's sends, and the answers to them. The sender dials.
    SendsTo(Rank),
    SendsFrom(Rank),
    /// One lane of a device's bytes. The sender dials.
    PipeTo(Rank, u8),
    PipeFrom(Rank, u8),
}

impl Link {
    pub(super) fn peer(self) -> Rank {
        use Link::*;
        let (Collectives(peer)
        | SendsTo(peer)
        | SendsFrom(peer)
        | PipeTo(peer, _)
        | PipeFrom(peer, _)) = self;
        peer
    }
}

pub struct ConnectionManager {
    pub(super) epoll: Arc<Private<OwnedFd>>,
    /// Wakes the reactor.
    pub(super) waker: Private<OwnedFd>,
    state: Mutex<State>,
    has_new_senders: AtomicBool,
}

#[derive(Default)]
struct State {
    /// A link that is still being made has no outcome.
    links: HashMap<Link, Option<Result<Socket, String>>>,
    to_dial: Vec<Link>,
    new_senders: Vec<(Rank, Socket)>,
    stopped: bool,
}

impl ConnectionManager {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = Private::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self {
            epoll: Arc::new(epoll),
            waker: Private::open(|| Ok(eventfd(0, flags)?))?,
            state: Mutex::default(),
            has_new_senders: AtomicBool::new(false),
        })
    }

    /// The connection, once it is made, or why it cannot be. The driver is woken when that changes.
    pub fn link(&self, link: Link, dial: bool) -> Result<Option<Socket>, String> {
        let mut state = self.state.lock();
        if dial && !state.links.contains_key(&link) {
            state.links.insert(link, None);
            state.to_dial.push(link);
            self.wake_reactor();
        }
        state.links.get(&link).cloned().flatten().transpose()
    }

    /// The ranks that have connected in order to send, since the last call.
    pub fn new_senders(&self) -> Vec<(Rank, Socket)> {
        if !self.has_new_senders.load(Acquire) {
            return Vec::new();
        }
        let mut state = self.state.lock();
        self.has_new_senders.store(false, Release);
        std::mem::take(&mut state.new_senders)
    }

    /// The first outcome stands.
    pub(super) fn settle(&self, link: Link, outcome: Result<Socket, String>) {
        let state = &mut *self.state.lock();
        if let entry @ None = state.links.entry(link).or_default() {
            if let (Link::SendsFrom(peer), Ok(socket)) = (link, &outcome) {
                state.new_senders.push((peer, socket.clone()));
                self.has_new_senders.store(true, Release);
            }
            *entry = Some(outcome);
        }
    }

    /// What to dial, or `None` once the reactor is to stop.
    pub(super) fn take_requests(&self) -> Option<Vec<Link>> {
        let _ = rustix::io::read(&self.waker, &mut [0; 8]);
        let mut state = self.state.lock();
        (!state.stopped).then(|| std::mem::take(&mut state.to_dial))
    }

    pub(super) fn stop(&self) {
        self.state.lock().stopped = true;
        self.wake_reactor();
    }

    pub(super) fn take_sockets(&self) -> Vec<Socket> {
        let links = std::mem::take(&mut self.state.lock().links);
        links.into_values().flatten().flatten().collect()
    }

    fn wake_reactor(&self) {
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }
}
