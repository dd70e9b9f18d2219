//! Carries every group's links over as few connections as there are neighbouring processes.

use crate::connection::{Connection, Dialed, Frame, Link};
use crate::peer_info::{Contact, MemberId, PROCESS};
use crate::reserve::Reserve;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rsccl_core::watch::{Loss, Message};
use rsccl_core::{Error, Rank, Result};
use rsccl_net::{Claim, Listener, Refusal, Secret, Stream, connect, random};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

pub const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
/// How long a stray may stay, or a connection stay open without links.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// Strays must not use up the process's descriptors.
const MOST_STRAYS: usize = 256;
/// A dying process may still listen when it has begun to hang up.
const MOST_DIALS: u32 = 3;

pub enum Event {
    Received(Message),
    Lost(Loss),
    /// The peer runs another version of rsccl.
    Incompatible(String),
}

/// A message for the process itself. It opens no link at this end.
pub struct Request {
    pub rank: Rank,
    pub message: Message,
    from: MemberId,
    connection: Token,
}

struct Route {
    peer_id: MemberId,
    /// The first carries all that is sent. There are two if both ends dialed at once.
    connections: Vec<Token>,
    /// Until then the peer is only an address, perhaps from an earlier run.
    is_heard: bool,
}

struct LocalMember {
    rank: Rank,
    /// Every rank's id, once the group has formed.
    roster: Option<Vec<MemberId>>,
}

pub struct ConnectionManager {
    registry: Registry,
    listener: Listener,
    node: u128,
    key: Secret,
    members: HashMap<MemberId, LocalMember>,
    routes: BTreeMap<Link, Route>,
    connections: HashMap<Token, Connection>,
    dialed: HashMap<u128, Token>,
    /// Those with something to write, or that may have to close.
    touched: BTreeSet<Token>,
    last_token: Token,
    pub events: VecDeque<(Link, Event)>,
    pub requests: Vec<Request>,
    pub reserve: Reserve,
}

impl ConnectionManager {
    pub fn new(registry: Registry) -> Result<Self> {
        let listener = Listener::bind()?;
        registry
            .register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)
            .map_err(|cause| Error::system("watching a socket", cause))?;
        Ok(Self {
            registry,
            listener,
            node: u128::from_le_bytes(random()),
            key: random(),
            members: HashMap::new(),
            routes: BTreeMap::new(),
            connections: HashMap::new(),
            dialed: HashMap::new(),
            touched: BTreeSet::new(),
            last_token: LISTENER,
            events: VecDeque::new(),
            requests: Vec::new(),
            reserve: Reserve::new(),
        })
    }

    pub fn add_member(&mut self, member: MemberId, rank: Rank) {
        self.members.insert(member, LocalMember { rank, roster: None });
    }

    pub fn contact(&self, member: MemberId) -> Contact {
        Contact { endpoint: self.listener.endpoint(), node: self.node, key: self.key, member }
    }

    /// From now on the member is absent to all but `roster`. Ranks that are forming a later group
    /// under the same name may still find it in the store.
    pub fn seal(&mut self, member: MemberId, roster: Vec<MemberId>) {
        for (rank, &peer) in roster.iter().enumerate() {
            self.release_unless((member, rank), peer);
        }
        self.members.entry(member).and_modify(|member| member.roster = Some(roster));
    }

    pub fn remove_member(&mut self, member: MemberId) {
        self.members.remove(&member);
        let links = self.routes.range((member, 0)..=(member, Rank::MAX)).map(|(link, _)| *link);
        links.collect::<Vec<_>>().into_iter().for_each(|link| self.release(link));
    }

    /// Opens the link to `contact` if need be. Nothing is written before
    /// [`ConnectionManager::flush`].
    pub fn send(&mut self, link: Link, contact: Option<&Contact>, message: Message) {
        if let (false, Some(contact)) = (self.routes.contains_key(&link), contact) {
            match self.dial(link, contact) {
                Ok(token) => self.bind(link, contact.member, token),
                Err(error) => self.events.push_back((link, Event::Lost(loss(&error, false)))),
            }
        }
        if let (Some(route), Some(&LocalMember { rank, .. })) =
            (self.routes.get(&link), self.members.get(&link.0))
        {
            let frame = Frame { to: route.peer_id, from: link.0, rank, message: Some(message) };
            self.queue(route.connections[0], &frame);
        }
    }

    /// Answers as that `rank`.
    pub fn reply(&mut self, request: &Request, rank: Rank, message: Message) {
        let frame = Frame { to: request.from, from: PROCESS, rank, message: Some(message) };
        self.queue(request.connection, &frame);
    }

    pub fn release(&mut self, link: Link) {
        for token in self.routes.remove(&link).into_iter().flat_map(|route| route.connections) {
            if let Some(connection) = self.connections.get_mut(&token) {
                connection.links.remove(&link);
                connection.since = Instant::now();
                self.touched.insert(token);
            }
        }
    }

    /// Releases the link if it leads to a member other than `peer_id`.
    pub fn release_unless(&mut self, link: Link, peer_id: MemberId) {
        if self.routes.get(&link).is_some_and(|route| route.peer_id != peer_id) {
            self.release(link);
        }
    }

    pub fn is_heard(&self, link: Link) -> bool {
        self.routes.get(&link).is_some_and(|route| route.is_heard)
    }

    pub fn connection(&self, link: Link) -> Option<&Connection> {
        self.connections.get(&self.routes.get(&link)?.connections[0])
    }

    pub fn flush(&mut self) {
        for token in std::mem::take(&mut self.touched) {
            let Some(connection) = self.connections.get_mut(&token) else { continue };
            connection.flush();
            if let Some(dialed) = connection.dialed
                && connection.links.is_empty()
                && connection.backlog() == 0
                && !connection.is_closing
            {
                connection.finish_writing();
                self.dialed.remove(&dialed.contact.node);
            }
        }
    }

    /// Winds down for the end of the process. Returns whether all that was sent has arrived.
    pub fn drain(&mut self) -> bool {
        self.connections.retain(|_, connection| {
            if connection.backlog() > 0 {
                return true;
            }
            if !connection.is_closing {
                connection.finish_writing();
            }
            connection.is_proved() && !connection.is_acknowledged()
        });
        self.connections.is_empty()
    }

    pub fn ready(&mut self, token: Token) {
        if token == LISTENER {
            return self.accept();
        }
        let Some(connection) = self.connections.get_mut(&token) else { return };
        let (mut frames, claimed) = (Vec::new(), Cell::new(None));
        let secret_for = |claim: &Claim| {
            claimed.set(Some((claim.to as MemberId, claim.from)));
            (claim.group == self.node).then_some(self.key)
        };
        let result = connection.read(secret_for, &mut frames);
        connection.claimed = connection.claimed.or(claimed.get());
        self.touched.insert(token);
        frames.into_iter().for_each(|frame| self.dispatch(token, frame));
        if let Err(refusal) = result.or_else(|refusal| self.dial_again(token, refusal)) {
            self.hang_up(token, &refusal);
        }
    }

    /// Drops connections that nobody uses, and accepts any that had to wait for a descriptor.
    pub fn sweep(&mut self) {
        let expired = |it: &Connection| {
            let unused = it.links.is_empty() && (it.dialed.is_some() || it.is_stray());
            unused && it.since.elapsed() > IDLE_LIMIT
        };
        let tokens = self.connections.iter().filter(|(_, it)| expired(it)).map(|(token, _)| *token);
        for token in tokens.collect::<Vec<_>>() {
            self.hang_up(token, &Refusal::Stranger);
        }
        self.accept();
    }

    fn accept(&mut self) {
        while let Ok(Some(stream)) = self.reserve.open(|| self.listener.accept()) {
            let strays = self.connections.iter().filter(|(_, it)| it.is_stray());
            if strays.clone().count() >= MOST_STRAYS
                && let Some(oldest) = strays.map(|(token, _)| *token).min()
            {
                self.connections.remove(&oldest);
            }
            if let Ok(token) = self.adopt(stream, None) {
                self.ready(token);
            }
        }
    }

    fn dial(&mut self, (member, _): Link, contact: &Contact) -> io::Result<Token> {
        if let Some(&token) = self.dialed.get(&contact.node) {
            return Ok(token);
        }
        let from = self.members.get(&member).map_or(0, |member| member.rank);
        let claim = Claim { group: contact.node, from, to: contact.member as Rank };
        let stream = self.reserve.open(|| connect(&contact.endpoint))?;
        let token = self.adopt(stream, Some(Dialed { contact: *contact, claim, tries: 1 }))?;
        self.dialed.insert(contact.node, token);
        Ok(token)
    }

    /// A process hangs up on a handshake when it dies, or when it is crowded with strays. Only
    /// another try tells which. Any other `refusal` is given back.
    fn dial_again(&mut self, token: Token, refusal: Refusal) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&token).expect("it has just been read");
        let was_cut_short = matches!(&refusal, Refusal::Io(error) if is_hang_up(error))
            && !connection.is_proved()
            && !connection.links.is_empty();
        let Some(dialed) = connection.dialed.filter(|it| was_cut_short && it.tries < MOST_DIALS)
        else {
            return Err(refusal);
        };
        let stream = self.reserve.open(|| connect(&dialed.contact.endpoint))?;
        watch(&self.registry, &stream, token)?;
        connection.restart(stream, Dialed { tries: dialed.tries + 1, ..dialed });
        self.reserve.take_back();
        Ok(())
    }

    fn adopt(&mut self, stream: Stream, dialed: Option<Dialed>) -> io::Result<Token> {
        self.last_token.0 += 1;
        watch(&self.registry, &stream, self.last_token)?;
        self.connections.insert(self.last_token, Connection::new(stream, dialed));
        Ok(self.last_token)
    }

    fn bind(&mut self, link: Link, peer_id: MemberId, token: Token) {
        self.release_unless(link, peer_id);
        if self.connections.get_mut(&token).is_some_and(|it| it.links.insert(link)) {
            let route = self.routes.entry(link).or_insert(Route {
                peer_id,
                connections: Vec::new(),
                is_heard: false,
            });
            route.connections.push(token);
        }
    }

    fn queue(&mut self, token: Token, frame: &Frame) {
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.queue(frame);
            self.touched.insert(token);
        }
    }

    fn dispatch(&mut self, token: Token, Frame { to, from, rank, message }: Frame) {
        let admits = |member: &LocalMember| {
            member.roster.as_ref().is_none_or(|it| it.get(rank) == Some(&from))
        };
        match message {
            Some(message) if to == PROCESS => {
                self.requests.push(Request { rank, message, from, connection: token });
            }
            // The link that asked has been released.
            _ if from == PROCESS && !self.routes.contains_key(&(to, rank)) => {}
            Some(message) if self.members.get(&to).is_some_and(admits) => {
                // A second claimant to a rank gets a number of its own, so that both can be told.
                let is_taken = self
                    .routes
                    .get(&(to, rank))
                    .is_some_and(|it| it.is_heard && it.peer_id != from);
                let link = (to, if is_taken { from as Rank | 1 << (Rank::BITS - 1) } else { rank });
                self.bind(link, from, token);
                self.routes.entry(link).and_modify(|route| route.is_heard = true);
                self.events.push_back((link, Event::Received(message)));
            }
            Some(_) => self.queue(token, &Frame { to: from, from: to, rank: 0, message: None }),
            None => {
                let mut routes = self.routes.range((to, 0)..=(to, Rank::MAX));
                if let Some((&link, _)) = routes.find(|(_, route)| route.peer_id == from) {
                    self.release(link);
                    self.events.push_back((link, Event::Lost(Loss::Absent)));
                }
            }
        }
    }

    fn hang_up(&mut self, token: Token, refusal: &Refusal) {
        let Some(connection) = self.connections.remove(&token) else { return };
        if let Some(dialed) = connection.dialed.filter(|_| !connection.is_closing) {
            self.dialed.remove(&dialed.contact.node);
        }
        let event = |was_heard: bool| match refusal {
            Refusal::Io(error) => Event::Lost(loss(error, was_heard || connection.is_proved())),
            Refusal::Stranger => Event::Lost(Loss::Absent),
            Refusal::Version(theirs) => Event::Incompatible(theirs.clone()),
        };
        if let (Refusal::Version(_), Some(link)) = (refusal, connection.claimed) {
            self.events.push_back((link, event(false)));
        }
        for link in &connection.links {
            let Some(route) = self.routes.get_mut(link) else { continue };
            route.connections.retain(|other| *other != token);
            if route.connections.is_empty() {
                // If both ends dialed, the last connection to go may never have been proved.
                self.events.push_back((*link, event(route.is_heard)));
                self.routes.remove(link);
            }
        }
        drop(connection);
        self.reserve.take_back();
    }
}

fn watch(registry: &Registry, stream: &Stream, token: Token) -> io::Result<()> {
    let both = Interest::READABLE | Interest::WRITABLE;
    registry.register(&mut SourceFd(&stream.as_raw_fd()), token, both)
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

fn loss(error: &io::Error, was_proved: bool) -> Loss {
    let is_refused = error.kind() == ErrorKind::ConnectionRefused;
    if was_proved && (is_refused || is_hang_up(error)) {
        Loss::Closed
    } else if is_refused {
        Loss::Absent
    } else {
        Loss::Broken(error.to_string())
    }
}

#[cfg(test)]
mod tests;
