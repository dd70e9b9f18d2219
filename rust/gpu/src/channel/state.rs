//! What a channel holds, from connecting to closed.

use super::context::{ChannelStream, GroupContext};
use super::in_flight::InFlight;
use super::replays::Replays;
use super::work::Work;
use crate::algo::{Batch, Selector};
use crate::bootstrap::{Member, Topology};
use crate::device::{Device, Pooled};
use crate::link::{Links, PeerLink};
use crate::sys::{Comm, Event, Stream};
use parking_lot::{Mutex, RwLock};
use rsccl_core::{Error, ErrorKind, Op, Rank, Result};
use std::sync::{Arc, OnceLock};

/// Sends and receives that wait for their link while their caller goes on.
pub struct Deferred {
    pub(super) ops: Vec<Op>,
    pub(super) batch: Batch,
    pub(super) inputs_ready: Pooled<Event>,
    pub(super) work: Arc<Work>,
    pub(super) part: usize,
}

pub enum Connection {
    Connecting(Vec<Deferred>),
    Open(Links),
    Closed,
}

pub struct Channel {
    pub group: Arc<GroupContext>,
    pub member: Member,
    /// The other rank, where the channel is a pair's.
    pub peer: Option<Rank>,
    /// Where the channel's ranks meet in the store.
    pub key: String,
    pub stream: Arc<ChannelStream>,
    /// Known before the channel opens.
    pub topology: OnceLock<Topology>,
    pub selector: OnceLock<Selector>,
    /// Held during every call that needs the links to itself.
    pub(super) connection: Mutex<Connection>,
    /// Held while the connecting thread is in a link, which must not hold up the connection.
    pub(super) warming_up: Mutex<()>,
    /// The links, for the calls that may run beside another. Whoever takes them out frees them.
    pub links: RwLock<Option<Links>>,
    /// Made when a call first needs it. All ranks have the same error, if any.
    pub peer_link: RwLock<Option<Result<Arc<PeerLink>>>>,
    /// The stream and capture of the last call that used peer memory, and its end.
    pub(super) last_peer_use: Mutex<Option<(Stream, Option<u64>)>>,
    pub(super) peer_use_ended: Pooled<Event>,
    pub(super) inputs_ready: Pooled<Event>,
    pub in_flight: InFlight,
    pub replays: Replays,
}

impl Channel {
    pub fn new(
        group: Arc<GroupContext>,
        device: &'static Device,
        peer: Option<Rank>,
        key: String,
    ) -> Result<Self> {
        let (rank, size) = match peer {
            None => (group.rank, group.hosts.len()),
            Some(peer) => (usize::from(group.rank > peer), 1 + usize::from(group.rank != peer)),
        };
        Ok(Self {
            member: Member { device, rank, size },
            peer,
            key,
            stream: Arc::new(ChannelStream::new(group.clone(), device)?),
            topology: OnceLock::new(),
            selector: peer.map_or_else(OnceLock::new, |_| Selector::default().into()),
            connection: Mutex::new(Connection::Connecting(Vec::new())),
            warming_up: Mutex::default(),
            links: RwLock::default(),
            peer_link: RwLock::default(),
            last_peer_use: Mutex::default(),
            peer_use_ended: device.event(false)?,
            inputs_ready: device.event(false)?,
            in_flight: InFlight::default(),
            replays: Replays::new(device)?,
            group,
        })
    }

    pub fn is_connecting(&self) -> bool {
        self.stream.launches() == 0 && matches!(*self.connection.lock(), Connection::Connecting(_))
    }

    pub fn peer_link(&self) -> Result<Arc<PeerLink>> {
        self.peer_link.read().clone().unwrap_or_else(|| Err(self.closed()))
    }

    /// Lends the communicator to `use_comm` alone.
    pub fn with_comm<T>(&self, use_comm: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let _entered = self.member.device.enter()?;
        let Connection::Open(links) = &*self.connection.lock() else { return Err(self.closed()) };
        use_comm(links.nccl_comm().ok_or_else(|| {
            Error::unsupported(
                "the group has no NCCL communicator, because NCCL refuses ranks that share a GPU",
            )
        })?)
    }

    pub fn closed(&self) -> Error {
        let destroyed = || Error::new(ErrorKind::Aborted, "the group was destroyed");
        self.group.failure.get().cloned().unwrap_or_else(destroyed)
    }
}
