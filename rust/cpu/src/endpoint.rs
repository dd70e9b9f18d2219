//! Setting up: what a rank prepares before the group meets, and how that becomes a transport.

use crate::card::{Card, Seating, Sharing};
use crate::machine::{Machine, Probe};
use crate::p2p::Transfers;
use crate::progress::{Hub, note_local_ranks};
use crate::reduce::Isa;
use crate::shm::{Bell, Island, Mapping, Offer, OwnBell};
use crate::tcp::{Network, Switchboard};
use crate::transport::Transport;
use rsccl_core::schedule::{Layout, Schedule};
use rsccl_core::{Error, Interrupt, Result, Roster, Supervisor};
use rsccl_net::Listener;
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
}

/// What a rank opens before the group meets.
pub struct Endpoint {
    listener: Listener,
    offer: Option<Offer>,
    card: Card,
}

impl Endpoint {
    pub fn bind(config: &Config) -> Result<Self> {
        let listener = Listener::bind()?;
        let bytes = config.shared_memory_bytes.unwrap_or(DEFAULT_SHARED_MEMORY);
        let bytes = bytes.min(MAX_SHARED_MEMORY);
        let (sharing, offer) = match (bytes > 0).then(|| Offer::reserve(bytes)) {
            None => (Sharing::Off, None),
            Some(Ok(offer)) => (Sharing::Ready { mailbox: offer.mailbox, bytes }, Some(offer)),
            Some(Err(cause)) => {
                tracing::warn!("no shared memory, so CPU tensors will use TCP: {cause}");
                (Sharing::Failed { errno: cause.raw_os_error().unwrap_or(0) }, None)
            }
        };
        let digest = blake3::hash(rsccl_net::machine_id().as_bytes());
        let machine = u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("32 bytes"));
        let card = Card { machine, listener: listener.endpoint(), sharing };
        Ok(Self { listener, offer, card })
    }

    /// What the other ranks need to know, for [`Roster::cards`].
    pub fn card(&self) -> Vec<u8> {
        self.card.encode()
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
        let seating = Seating::of(roster)?;
        let description = format!("{}\nreductions: {}", seating.describe(), Isa::best().name());
        note_local_ranks(seating.ranks_on_this_machine());
        let mailboxes = seating.mailboxes();
        let Seating { cards, topology, layout, .. } = seating;
        let private =
            |bytes| Mapping::private(bytes).map_err(|e| Error::system("mapping memory", e));

        let (mut island, bell) = match self.offer.filter(|_| topology.neighbours().len() > 1) {
            Some(offer) => offer.hand_over(roster, &mailboxes, layout, timeout, interrupt)?,
            None => {
                let bell = OwnBell::new(private(size_of::<Bell>())?);
                (Island { layout, me: 0, _mappings: vec![] }, bell)
            }
        };
        let mut network = None;
        if topology.islands() > 1 {
            let scratch = private(Layout::SCRATCH_AREAS * island.layout.sizes.scratch)?;
            island.layout.scratch = scratch.addr();
            island._mappings.push(scratch);
            let listeners = cards.iter().map(|card| card.listener).collect();
            let started = Network::start(self.listener, listeners, roster, bell.clone());
            network = Some(started.map_err(|e| Error::system("starting the TCP transport", e))?);
        }

        let (island, probe) = (Arc::new(island), Arc::new(Probe::default()));
        let switchboard: Option<Arc<Switchboard>> = network.as_ref().map(Network::switchboard);
        let transfers = Transfers::new(topology.clone(), island.clone(), switchboard.clone());
        let machine = Machine::new(&topology, island.clone(), switchboard, probe.clone());
        let schedule = Schedule::new(machine, topology, island.layout.clone());
        let hub = Hub::new(schedule, probe, transfers, bell, supervisor);
        Ok(Transport::new(hub, network, description))
    }
}
