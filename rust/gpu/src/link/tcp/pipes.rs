//! The rings to and from each peer, which are made on first use, and the kernels that fill them.

use super::job::{self, Job, MOST_TRANSFERS};
use super::lanes::Lanes;
use super::reports::{Fault, Reports};
use crate::bootstrap::{Bootstrap, Holding, Member, MemoryKind, NetworkTopology};
use crate::memory::Pinned;
use crate::sys::Stream;
use parking_lot::Mutex;
use rsccl_core::schedule::{Span, Topology};
use rsccl_core::{Rank, Result, Roster, Symptom};
use rsccl_net::tcp::{Direction, Pumps, Ring};
use rsccl_net::{Endpoint, Listener};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// The ranks compare their calls over the control links too, which can say more of a mismatch.
const MISMATCH_GRACE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 2 });

/// A send or a receive.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub direction: Direction,
    pub peer: Rank,
    pub span: Span,
    pub tag: i32,
}

/// Sends and receives have rings of their own, so their ends need not order them alike among the
/// collectives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    Collectives,
    PointToPoint,
}

pub struct Pipes {
    /// It comes first, so that its threads end before the rings go.
    pumps: Pumps,
    member: Member,
    async_stream: Stream,
    /// What the group calls each rank.
    group_ranks: Vec<Rank>,
    hosts: Topology,
    pub lanes: Lanes,
    reports: Arc<Reports>,
    bundles: Mutex<BTreeMap<(Rank, Direction, Traffic), Bundle>>,
    /// The last capture whose graph was told to keep the pumps looking.
    capture: AtomicU64,
    mismatch_seen: OnceLock<Instant>,
}

/// The rings of all lanes, for one peer and direction.
struct Bundle {
    memory: Pinned,
    lanes: usize,
    /// How many of them the pumps have.
    attached: usize,
    is_released: bool,
}

impl Pipes {
    /// The ranks only learn where the others listen. They connect when they first have to.
    pub fn new(bootstrap: &Bootstrap, network: &NetworkTopology) -> Result<Arc<Self>> {
        let member @ Member { device, rank, size, .. } = bootstrap.member;
        job::load_kernels(device)?;
        let listeners = Listener::bind_each()?;
        let own: Vec<_> = listeners.iter().map(Listener::endpoint).collect();
        let endpoints: Vec<Vec<Endpoint>> = bootstrap.gather_many("endpoints", own)?;
        let common =
            |index| endpoints.iter().map(|it| it.get(index).copied()).collect::<Option<_>>();
        let interfaces = (0..).zip(listeners).map_while(|(index, it)| Some((it, common(index)?)));

        let lanes = Lanes::new(&network.hosts, network.blocks, member.peer.is_some());
        let sharers =
            endpoints.iter().filter(|it| it[0].is_local()).count().max(network.ranks_on_host);
        let threads = lanes.threads(rsccl_os::cores::fair_share(sharers)?);

        let secret = *bootstrap.secret;
        let digest = blake3::keyed_hash(&secret, bootstrap.key.as_bytes());
        let id = u128::from_le_bytes(*digest.as_bytes().first_chunk().expect("it has 32 bytes"));
        let roster = Roster { id, secret, rank, hosts: Vec::new(), peer_info: Vec::new() };
        let reports = Arc::new(Reports::new(device)?);
        let pumps = Pumps::start(interfaces.collect(), &roster, threads, reports.clone())?;
        let group_ranks = (0..size).map(|rank| bootstrap.group_rank(rank)).collect();
        let (bundles, capture, mismatch_seen) = Default::default();
        let pipes = Arc::new(Self {
            pumps,
            member,
            async_stream: bootstrap.stream,
            group_ranks,
            hosts: network.hosts.clone(),
            lanes,
            reports,
            bundles,
            capture,
            mismatch_seen,
        });
        bootstrap.holdings.add(&pipes);
        Ok(pipes)
    }

    /// The address of the peer's rings, of which the pumps have at least the first `lanes`.
    pub fn rings(
        &self,
        peer: Rank,
        direction: Direction,
        traffic: Traffic,
        lanes: usize,
    ) -> Result<usize> {
        let key = (peer, direction, traffic);
        // The watchdog must not wait for the lock behind a call to the driver.
        if !self.bundles.lock().contains_key(&key) {
            let lanes = self.lanes.with(peer, &self.hosts);
            let memory = Pinned::unlisted(self.member.device, None, lanes * Ring::BYTES)?;
            self.bundles
                .lock()
                .insert(key, Bundle { memory, lanes, attached: 0, is_released: false });
        }
        let mut bundles = self.bundles.lock();
        let bundle = bundles.get_mut(&key).expect("it was added");
        assert!(lanes <= bundle.lanes);
        for lane in bundle.attached..lanes {
            let number = (traffic as usize * job::MOST_LANES + lane) as u8;
            // SAFETY: the memory outlives the pumps, and `attached` counts what they have.
            unsafe { self.pumps.attach(peer, number, lane, direction, bundle.ring(lane)) }?;
            bundle.attached += 1;
        }
        Ok(bundle.memory.addr())
    }

    /// Enqueues `transfers`, which do not wait for each other unless they are very many.
    pub fn exchange(&self, stream: Stream, job: &Job, transfers: &mut [Transfer]) -> Result<()> {
        let sends = transfers.iter().filter(|it| it.direction == Direction::Out).count();
        if sends.max(transfers.len() - sends) <= MOST_TRANSFERS {
            return self.launch(stream, job::EXCHANGE, job, transfers);
        }
        // Both ends give a transfer the same turn, and all ranks keep the order of the turns.
        let (Member { rank, size, .. }, mut earlier) = (self.member, BTreeMap::new());
        let mut turns = BTreeMap::<_, Vec<_>>::new();
        for &transfer @ Transfer { direction, peer, .. } in &*transfers {
            let (from, to) = if direction == Direction::Out { (rank, peer) } else { (peer, rank) };
            let count = earlier.entry((peer, direction)).and_modify(|it| *it += 1).or_insert(0);
            turns.entry((*count, (to + size - from) % size)).or_default().push(transfer);
        }
        let turns: Vec<_> = turns.into_values().collect();
        let launch =
            |turns: &[Vec<_>]| self.launch(stream, job::EXCHANGE, job, &mut turns.concat());
        turns.chunks(MOST_TRANSFERS).try_for_each(launch)
    }

    /// Enqueues one kernel. It has the receives in the order of `transfers` if each peer has one.
    pub fn launch(
        &self,
        stream: Stream,
        entry: &'static CStr,
        job: &Job,
        transfers: &mut [Transfer],
    ) -> Result<()> {
        if entry == job::EXCHANGE {
            transfers.sort_by_key(|transfer| transfer.peer);
        }
        let (mut job, mut blocks) = (Job { reports: self.reports.addr(), ..*job }, 0);
        let traffic = if job.call == [0; 3] { Traffic::PointToPoint } else { Traffic::Collectives };
        for &Transfer { direction, peer, span, tag } in &*transfers {
            let (side, lanes) = (direction as usize, job.lanes_for(span.len));
            let (rings, index) =
                (self.rings(peer, direction, traffic, lanes)?, job.counts[side] as usize);
            job.transfers[side][index] = job::Transfer { rings, data: span.addr, bytes: span.len };
            job.tags[side][index] = tag;
            job.counts[side] += 1;
            blocks = blocks.max(lanes);
        }
        if blocks == 0 {
            return Ok(());
        }
        let device = self.member.device;
        match device.cuda.capture(stream)? {
            None => self.give_ticket(stream, &mut job, blocks),
            Some(capture) if self.capture.swap(capture + 1, Relaxed) != capture + 1 => {
                device.cuda.tie_to_graph(stream, Box::new(self.reports.graphs.clone()))?;
            }
            Some(_) => {}
        }
        device.kernels.run(stream, job::kernel(entry, blocks), &job)?;
        self.pumps.wake(blocks);
        Ok(())
    }

    /// A kernel leaves the wait for its sockets to a later one on the same ring, so that one call's
    /// bytes leave while the next is coded. An asynchronous call cannot take that over, since a
    /// group that ends may drop it.
    fn give_ticket(&self, stream: Stream, job: &mut Job, blocks: usize) {
        job.ticket = self.reports.expect(blocks);
        let flusher = if stream == self.async_stream { 0 } else { job.ticket };
        let side = Direction::Out as usize;
        for send in &job.transfers[side][..job.counts[side] as usize] {
            for lane in 0..job.lanes_for(send.bytes) {
                // SAFETY: the kernel is about to use these rings.
                unsafe { Ring { addr: send.rings + lane * Ring::BYTES }.set_flusher(flusher) };
            }
        }
    }

    pub fn symptom(&self) -> Option<Symptom> {
        let Some((fault, details)) = self.reports.fault() else {
            return self.reports.failure.get().cloned();
        };
        let (rank, ..) =
            *self.bundles.try_lock()?.iter().find(|it| it.1.memory.addr() == details.rings)?.0;
        let peer = self.group_ranks[rank];
        let lost = |detail| Some(Symptom::LinkLost { peer: Some(peer), detail });
        match fault {
            Fault::Closed => lost(self.pumps.end_of(rank)?),
            Fault::Malformed => lost("it sent a malformed frame".into()),
            Fault::Mismatch => (self.mismatch_seen.get_or_init(Instant::now).elapsed()
                >= MISMATCH_GRACE)
                .then(|| Symptom::Known(details.mismatch(peer))),
        }
    }

    /// Ends every kernel, now and later.
    pub fn cancel(&self) {
        self.reports.abort();
        self.pumps.stop();
    }
}

impl Drop for Pipes {
    fn drop(&mut self) {
        // Freeing the rings waits for the device.
        self.cancel();
    }
}

impl Bundle {
    fn ring(&self, lane: usize) -> Ring {
        Ring { addr: self.memory.addr() + lane * Ring::BYTES }
    }
}

impl Holding for Pipes {
    fn size(&self) -> (MemoryKind, usize) {
        (MemoryKind::Pinned, self.bundles.lock().values().map(|it| it.lanes * Ring::BYTES).sum())
    }

    /// Rings stay if they hold a send that no receive has taken yet.
    fn release(&self) -> Result<()> {
        let mut bundles = self.bundles.lock();
        self.pumps.while_paused(|| {
            for bundle in bundles.values_mut() {
                // SAFETY: the rings are mapped.
                if (0..bundle.lanes).all(|lane| unsafe { bundle.ring(lane).is_empty() }) {
                    bundle.memory.release()?;
                    bundle.is_released = true;
                }
            }
            Ok(())
        })
    }

    fn restore(&self) -> Result<()> {
        for bundle in self.bundles.lock().values_mut().filter(|bundle| bundle.is_released) {
            bundle.memory.restore()?;
            bundle.is_released = false;
        }
        Ok(())
    }
}
