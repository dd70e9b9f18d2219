//! What a channel holds, from connecting to closed.

use super::context::{ChannelStream, GroupContext};
use super::in_flight::InFlight;
use super::peer_order::PeerOrder;
use super::replays::Replays;
use crate::algo::Selector;
use crate::bootstrap::{Bootstrap, LinkKind, Member, Topology};
use crate::device::{Device, Pooled};
use crate::link::{Links, PeerLink};
use crate::sys::{Comm, Event, Stream};
use parking_lot::{Mutex, RwLock};
use rsccl_core::{Error, ErrorKind, Rank, Result};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

/// Why a channel is made.
pub enum Origin {
    /// For a call of this rank's own.
    Call,
    /// Because a peer's call needs it.
    Request,
    /// While all of `parent`'s ranks split it. Those that give one `color` are this channel's.
    Split { parent: Arc<Channel>, color: i32 },
}

pub enum Connection {
    Connecting,
    Open(Links),
    Closed,
}

pub struct Channel {
    pub group: Arc<GroupContext>,
    pub member: Member,
    /// The other rank, where the channel is a pair's.
    pub peer: Option<Rank>,
    /// Tells the channel's messages from those of its group's other channels to the same ranks.
    key: String,
    was_requested: bool,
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
    pub(super) peer_order: PeerOrder,
    pub(super) inputs_ready: Pooled<Event>,
    /// Runs the first exchange with new peers, which happens once even if their call is captured.
    pub(super) warm_up_stream: OnceLock<Result<Pooled<Stream>>>,
    /// How many collectives it has run as sends and receives.
    pub made_of_transfers: AtomicU64,
    /// Whether any memory was ever registered with its communicator.
    pub has_registered: AtomicBool,
    /// How many threads are ending it.
    pub(super) teardowns: AtomicU64,
    pub in_flight: InFlight,
    pub replays: Replays,
}

impl Channel {
    pub fn new(
        group: Arc<GroupContext>,
        device: &'static Device,
        peer: Option<Rank>,
        key: String,
        origin: &Origin,
    ) -> Result<Self> {
        let (rank, size) = match peer {
            None => (group.rank, group.hosts.len()),
            Some(peer) => (usize::from(group.rank > peer), 1 + usize::from(group.rank != peer)),
        };
        let stream = Arc::new(ChannelStream::new(group.clone(), device)?);
        Ok(Self {
            member: Member { device, rank, size, peer },
            peer,
            key,
            was_requested: matches!(origin, Origin::Request),
            topology: OnceLock::new(),
            selector: OnceLock::new(),
            connection: Mutex::new(Connection::Connecting),
            warming_up: Mutex::default(),
            links: RwLock::default(),
            peer_link: RwLock::default(),
            peer_order: PeerOrder::new(device, stream.get())?,
            inputs_ready: device.event(false)?,
            warm_up_stream: OnceLock::new(),
            made_of_transfers: AtomicU64::default(),
            has_registered: AtomicBool::default(),
            teardowns: AtomicU64::default(),
            in_flight: InFlight::default(),
            replays: Replays::new(device),
            stream,
            group,
        })
    }

    #[inline]
    pub fn is_for(&self, device: i32, peer: Option<Rank>) -> bool {
        self.peer == peer && self.member.device.ordinal == device
    }

    /// Whether a peer had it made, and this rank has yet to use it.
    pub fn is_only_for_a_peer(&self) -> bool {
        self.was_requested && self.stream.launches() == 0
    }

    pub fn has_nccl(&self) -> bool {
        self.links.read().as_ref().is_some_and(|links| links.nccl_comm().is_some())
    }

    #[inline]
    pub fn has_tcp(&self) -> bool {
        self.topology.get().is_some_and(|it| it.network.is_some())
    }

    /// Whether it has other links in NCCL's place. It stays so after they are freed.
    pub fn lacks_nccl(&self) -> bool {
        self.topology.get().is_some_and(|it| it.levels.iter().any(|it| it.1 != LinkKind::Nccl))
    }

    /// Whether a batch of sends and receives can run on it as one call, with no peer holding up another.
    pub fn takes_batches(&self) -> bool {
        self.has_nccl()
            || self.links.read().as_ref().is_some_and(|links| links.peer_link().is_some())
    }

    pub fn bootstrap<'a>(
        &'a self,
        topic: &str,
        keep_waiting: &'a dyn Fn() -> Result<()>,
    ) -> Bootstrap<'a> {
        let (side_channel, key) = (&*self.group.side_channel, format!("{}/{topic}", self.key));
        let holdings = &self.group.regions.holdings;
        Bootstrap {
            stream: self.stream.get(),
            member: self.member,
            subset: None,
            side_channel,
            holdings,
            secret: &self.group.secret,
            key,
            keep_waiting,
        }
    }

    /// Starts to use `links`. Gives them back if they came too late.
    pub(super) fn open(&self, links: Links) -> Option<Links> {
        let mut connection = self.connection.lock();
        let Connection::Connecting = *connection else { return self.links.write().take() };
        *connection = Connection::Open(links);
        None
    }

    #[inline]
    pub fn is_connecting(&self) -> bool {
        self.stream.launches() == 0 && matches!(*self.connection.lock(), Connection::Connecting)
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

    /// The same for each that it has: that of this rank's host, and that of all its ranks.
    pub fn with_each_comm<T>(&self, use_comm: impl FnMut(Comm) -> Result<T>) -> Result<Vec<T>> {
        let _entered = self.member.device.enter()?;
        let Connection::Open(links) = &*self.connection.lock() else { return Err(self.closed()) };
        links.distinct().filter_map(|link| link.nccl_comm()).map(use_comm).collect()
    }

    pub fn closed(&self) -> Error {
        let destroyed = || Error::new(ErrorKind::Aborted, "the group was destroyed");
        self.group.failure.get().cloned().unwrap_or_else(destroyed)
    }
}
