//! The thread that dials, accepts and shakes hands, and that wakes the drivers of ready sockets.

use super::{ConnectionManager, Link, Socket, Traffic};
use crate::{Claim, Endpoint, Handshake, Listener, Refusal, Secret, Stream};
use rsccl_core::{Error, Rank, Roster};
use rsccl_os::descriptor;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Lower tokens are the [`Traffic`] that a socket is watched for.
const WAKER: u64 = 1 << 32;
const LISTENER: u64 = WAKER + 1;

/// How many callers may be waiting that have not yet named this group, and for how long. A member
/// that is dropped with them dials again.
const MAX_STRANGERS: usize = 64;
const STRANGER_LIFETIME: Duration = Duration::from_secs(10);
/// How long a connection may wait for a descriptor, which another thread may be about to close.
const SHORTAGE_GRACE: Duration = Duration::from_secs(1);
const DIALS: u32 = 5;
const HOUSEKEEPING: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Mixed into the group's id, these say what a connection is for.
const FOR_COLLECTIVES: u128 = 1;
const FOR_SENDS: u128 = 2;
/// With the lane in the low byte.
const FOR_PIPES: u128 = 0x100;

pub struct Reactor {
    connections: Arc<ConnectionManager>,
    listener: Listener,
    peers: Vec<Endpoint>,
    group: u128,
    secret: Secret,
    rank: Rank,
    wake: Box<dyn Fn(Traffic) + Send>,
    /// By token, so the oldest come first.
    pending: BTreeMap<u64, Handshaking>,
    next_token: u64,
    /// Since when a connection could not be made for lack of resources, and the latest cause.
    shortage: Option<(Instant, io::Error)>,
    /// The links to dial once that has passed, each with its attempt.
    postponed: Vec<(Link, u32)>,
}

/// A connection in its handshake.
struct Handshaking {
    stream: Stream,
    handshake: Handshake,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Dialer {
        link: Link,
        attempt: u32,
    },
    Stranger {
        since: Instant,
    },
    /// It has named the group, which only members can, so it may be as slow as it likes.
    Caller,
}

impl Reactor {
    pub fn new(
        connections: Arc<ConnectionManager>,
        listener: Listener,
        peers: Vec<Endpoint>,
        roster: &Roster,
        wake: Box<dyn Fn(Traffic) + Send>,
    ) -> io::Result<Self> {
        let poller = &*connections.epoll;
        epoll::add(poller, &connections.waker, EventData::new_u64(WAKER), EventFlags::IN)?;
        epoll::add(poller, &listener, EventData::new_u64(LISTENER), once(EventFlags::IN))?;
        Ok(Self {
            group: roster.id,
            secret: roster.secret,
            rank: roster.rank,
            pending: BTreeMap::new(),
            next_token: LISTENER + 1,
            shortage: None,
            postponed: Vec::new(),
            connections,
            listener,
            peers,
            wake,
        })
    }

    /// Calls `fail` if a shortage lasts.
    pub fn run(mut self, fail: impl FnOnce(Error)) {
        let mut events = Vec::with_capacity(64);
        loop {
            let has_timers = self.shortage.is_some() || self.strangers().next().is_some();
            let limit = has_timers.then_some(&HOUSEKEEPING);
            let _ = epoll::wait(&*self.connections.epoll, spare_capacity(&mut events), limit);
            if let Some(cause) = self.retry() {
                return fail(Error::system("connecting to other ranks", cause));
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    WAKER => match self.connections.take_requests() {
                        Some(links) => links.into_iter().for_each(|link| self.dial(link, 1)),
                        None => return,
                    },
                    LISTENER => self.accept(),
                    token @ WAKER.. => self.shake_hands(token),
                    token => Traffic::from_repr(token as usize).into_iter().for_each(&self.wake),
                }
            }
            self.drop_strangers();
        }
    }

    /// Tries again what a shortage held up, and returns its cause if it has lasted too long.
    fn retry(&mut self) -> Option<io::Error> {
        let (since, _) = self.shortage.take()?;
        std::mem::take(&mut self.postponed).into_iter().for_each(|(link, n)| self.dial(link, n));
        self.accept();
        self.shortage.as_mut()?.0 = since;
        self.shortage.take_if(|_| since.elapsed() > SHORTAGE_GRACE).map(|(_, cause)| cause)
    }

    fn note_shortage(&mut self, cause: io::Error) {
        let since = self.shortage.take().map_or_else(Instant::now, |(since, _)| since);
        self.shortage = Some((since, cause));
    }

    fn dial(&mut self, link: Link, attempt: u32) {
        let (purpose, to) = match link {
            Link::Collectives(peer) => (FOR_COLLECTIVES, peer),
            Link::SendsTo(peer) | Link::SendsFrom(peer) => (FOR_SENDS, peer),
            Link::PipeTo(peer, lane) | Link::PipeFrom(peer, lane) => {
                (FOR_PIPES | u128::from(lane), peer)
            }
        };
        let claim = Claim { group: self.group ^ purpose, from: self.rank, to };
        let (handshake, role) =
            (Handshake::dial(claim, &self.secret), Role::Dialer { link, attempt });
        let dialed = crate::connect(&self.peers[to]);
        match dialed.and_then(|stream| self.begin(Handshaking { stream, handshake, role })) {
            Ok(()) => {}
            Err(cause) if descriptor::is_at_limit(&cause) => {
                self.postponed.push((link, attempt));
                self.note_shortage(cause);
            }
            Err(cause) => self.give_up(link, cause.into()),
        }
    }

    fn accept(&mut self) {
        for _ in 0..MAX_STRANGERS / 2 {
            match self.listener.accept() {
                Ok(None) => break,
                Ok(Some(stream)) => {
                    let role = Role::Stranger { since: Instant::now() };
                    let _ =
                        self.begin(Handshaking { stream, handshake: Handshake::accept(), role });
                }
                Err(cause) => {
                    // Strangers must not be why a member is kept out.
                    self.pending.retain(|_, it| !matches!(it.role, Role::Stranger { .. }));
                    return self.note_shortage(cause);
                }
            }
        }
        let (poller, token) = (&*self.connections.epoll, EventData::new_u64(LISTENER));
        let _ = epoll::modify(poller, &self.listener, token, once(EventFlags::IN));
    }

    fn begin(&mut self, connection: Handshaking) -> io::Result<()> {
        let token = self.next_token;
        self.next_token += 1;
        let silent = once(EventFlags::empty());
        epoll::add(
            &*self.connections.epoll,
            &connection.stream,
            EventData::new_u64(token),
            silent,
        )?;
        self.pending.insert(token, connection);
        self.shake_hands(token);
        Ok(())
    }

    fn shake_hands(&mut self, token: u64) {
        let Some(mut connection) = self.pending.remove(&token) else { return };
        let role = Cell::new(connection.role);
        let secret_for = |claim: &Claim| {
            self.link_of(claim)?;
            role.set(Role::Caller);
            Some(self.secret)
        };
        match (connection.handshake.advance(&*connection.stream, secret_for), role.get()) {
            (Ok(None), role) => {
                let writes = connection.handshake.wants_write();
                let flags = once(if writes { EventFlags::OUT } else { EventFlags::IN });
                let poller = &*self.connections.epoll;
                let _ = epoll::modify(poller, &connection.stream, EventData::new_u64(token), flags);
                self.pending.insert(token, Handshaking { role, ..connection });
            }
            (Ok(Some(claim)), role) => {
                let link = match role {
                    Role::Dialer { link, .. } => link,
                    _ => self.link_of(&claim).expect("the claim was checked"),
                };
                let socket = Socket::new(connection.stream, self.connections.epoll.clone());
                self.settle(link, Ok(socket));
            }
            (Err(Refusal::Io(cause)), Role::Dialer { link, attempt })
                if attempt < DIALS && cause.kind() != io::ErrorKind::ConnectionRefused =>
            {
                self.dial(link, attempt + 1);
            }
            (Err(refusal), Role::Dialer { link, .. }) => self.give_up(link, refusal),
            (Err(refusal), _) => tracing::debug!("dropped an incoming connection: {refusal}"),
        }
    }

    fn link_of(&self, claim: &Claim) -> Option<Link> {
        match claim.group ^ self.group {
            _ if claim.to != self.rank || claim.from >= self.peers.len() => None,
            FOR_COLLECTIVES => Some(Link::Collectives(claim.from)),
            FOR_SENDS => Some(Link::SendsFrom(claim.from)),
            purpose if purpose & !0xff == FOR_PIPES => {
                Some(Link::PipeFrom(claim.from, purpose as u8))
            }
            _ => None,
        }
    }

    fn give_up(&self, link: Link, cause: Refusal) {
        let peer = link.peer();
        self.settle(link, Err(format!("connecting to {} failed: {cause}", self.peers[peer])));
    }

    fn settle(&self, link: Link, outcome: Result<Socket, String>) {
        self.connections.settle(link, outcome);
        (self.wake)(Traffic::Collectives);
        (self.wake)(Traffic::Transfers);
    }

    fn strangers(&self) -> impl DoubleEndedIterator<Item = (u64, Instant)> {
        self.pending.iter().filter_map(|(&token, connection)| match connection.role {
            Role::Stranger { since } => Some((token, since)),
            _ => None,
        })
    }

    fn drop_strangers(&mut self) {
        let unwelcome = self.strangers().rev().enumerate().filter_map(|(newer, (token, since))| {
            (newer >= MAX_STRANGERS || since.elapsed() > STRANGER_LIFETIME).then_some(token)
        });
        for token in unwelcome.collect::<Vec<_>>() {
            self.pending.remove(&token);
        }
    }
}

fn once(flags: EventFlags) -> EventFlags {
    flags | EventFlags::ONESHOT
}
