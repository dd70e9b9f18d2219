//! Setting up: what a rank prepares before the group meets, and how that becomes a transport.

use crate::fabric::{HostFabric, PollState};
use crate::p2p::Transfers;
use crate::peer_info::{PeerInfo, Placement, Sharing};
use crate::progress::{ProgressEngine, note_local_ranks};
use crate::reduce::Isa;
use crate::shm::{Doorbell, Mapping, Offer, OwnDoorbell, ShmDomain, Topics};
use crate::transport::Transport;
use rsccl_core::schedule::{Layout, Schedule};
use rsccl_core::{Compression, Error, ErrorKind, Interrupt, Result, Roster, Supervisor};
use rsccl_net::Listener;
use rsccl_net::tcp::{ConnectionManager, Messages, Network, Traffic};
use rsccl_os::descriptor;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_SHARED_MEMORY: usize = 2 << 20;
/// Enough for the largest pieces among a hundred ranks. More would only take long to reserve.
const MAX_SHARED_MEMORY: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The most shared memory that this rank reserves for the group: 2 MiB unless set. With 0, or
    /// with too little for the ranks of its host, it reaches every peer over TCP.
    pub shared_memory_bytes: Option<usize>,
    /// Equal on all ranks.
    pub compression: Compression,
}

/// What a rank opens before the group meets.
pub struct Endpoint(Result<Opened>);

struct Opened {
    listener: Listener,
    offer: Option<Offer>,
    info: PeerInfo,
    compression: Compression,
}

impl Opened {
    fn new(config: &Config) -> Result<Self> {
        let listener = Listener::bind()?;
        let bytes = config.shared_memory_bytes.unwrap_or(DEFAULT_SHARED_MEMORY);
        let bytes = bytes.min(MAX_SHARED_MEMORY);
        let (sharing, offer) = match (bytes > 0).then(|| Offer::reserve(bytes)) {
            None => (Sharing::Off, None),
            Some(Ok(offer)) => (Sharing::Ready { socket_id: offer.socket.id, bytes }, Some(offer)),
            Some(Err(cause)) => {
                tracing::warn!("no shared memory, so CPU tensors will use TCP: {cause}");
                let at_limit = descriptor::is_at_limit(&cause).then_some(libc::EMFILE);
                (Sharing::Failed { errno: at_limit.or(cause.raw_os_error()).unwrap_or(0) }, None)
            }
        };
        let digest = blake3::hash(rsccl_net::machine_id().as_bytes());
        let machine = u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("32 bytes"));
        let info = PeerInfo { machine, listener: listener.endpoint(), sharing };
        Ok(Self { listener, offer, info, compression: config.compression })
    }
}

impl Endpoint {
    /// A lack of resources shows only in [`Self::connect`], so that all ranks learn of it and none
    /// waits for this one to join.
    pub fn bind(config: &Config) -> Result<Self> {
        match Opened::new(config) {
            Err(error) if error.kind != ErrorKind::System => Err(error),
            opened => Ok(Self(opened.inspect_err(|error| tracing::warn!("{error}")))),
        }
    }

    /// What the other ranks need to know, for [`Roster::peer_info`].
    pub fn peer_info(&self) -> Vec<u8> {
        PeerInfo::encode(self.0.as_ref().map(|opened| &opened.info))
    }

    /// All ranks call this together. It waits for the ranks that share memory with this one;
    /// TCP connections are made when an operation first needs them.
    pub fn connect(
        self,
        roster: &Roster,
        supervisor: Arc<dyn Supervisor>,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<Transport> {
        let placement = Placement::of(roster)?;
        let Opened { listener, offer, compression, .. } = self.0?;
        let description = format!("{}\nreductions: {}", placement.describe(), Isa::best());
        note_local_ranks(placement.ranks_on_this_machine());
        let socket_ids = placement.socket_ids();
        let Placement { peers, topology, layout, .. } = placement;
        let private =
            |bytes| Mapping::private(bytes).map_err(|e| Error::system("mapping memory", e));

        let (mut domain, doorbell) = match offer.filter(|_| topology.neighbours().len() > 1) {
            Some(offer) => offer.hand_over(roster, &socket_ids, layout, timeout, interrupt)?,
            None => {
                let doorbell = OwnDoorbell::new(private(size_of::<Doorbell>())?);
                (ShmDomain { layout, me: 0, _mappings: vec![] }, doorbell)
            }
        };
        let mut network = None;
        if topology.domains() > 1 {
            let scratch = private(Layout::SCRATCH_AREAS * domain.layout.sizes.scratch)?;
            domain.layout.scratch = scratch.addr();
            domain._mappings.push(scratch);
            let listeners = peers.iter().map(|info| info.listener).collect();
            let doorbell = doorbell.clone();
            let wake = move |traffic| {
                doorbell.ring(match traffic {
                    Traffic::Collectives => Topics::COLLECTIVES,
                    Traffic::Transfers => Topics::TRANSFERS,
                })
            };
            network = Some(Network::start(listener, listeners, roster, supervisor.clone(), wake)?);
        }

        let (domain, poll_state) = (Arc::new(domain), Arc::new(PollState::new(roster.size())));
        let connections: Option<Arc<ConnectionManager>> =
            network.as_ref().map(Network::connections);
        let transfers =
            Transfers::new(topology.clone(), domain.clone(), connections.clone(), compression);
        let messages = connections.map(|it| Messages::new(topology.rank(), it, compression));
        let fabric = HostFabric::new(&topology, domain.clone(), messages, poll_state.clone());
        let schedule = Schedule::new(fabric, topology, domain.layout.clone());
        let engine = ProgressEngine::new(schedule, poll_state, transfers, doorbell, supervisor);
        Ok(Transport::new(engine, network, description))
    }
}
