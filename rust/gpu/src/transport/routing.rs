//! A group's GPU side: takes each call to its channels.

use super::channels::Channels;
use super::pair_state::Route;
use super::pairs::Pairs;
use super::registration;
use super::submission::{Mode, Submission};
use crate::algo::Batch;
use crate::channel::{
    Channel, Config, EndEvent, GroupContext, Journal, Receipts, Request, SubWork, Work,
};
use crate::device::{Devices, poll_until};
use crate::sys::Stream;
use parking_lot::Mutex;
use rsccl_core::{Error, Interrupt, Kind, Op, Rank, Result, Roster, SideChannel};
use smallvec::{SmallVec, smallvec};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Makes no CUDA call until it is first given a device, or a peer's call needs it to.
pub struct Transport {
    pub(crate) group: Arc<GroupContext>,
    pub(crate) channels: Arc<Channels>,
    pub(super) pairs: Arc<Pairs>,
    pub(super) send_surplus: Mutex<Option<i64>>,
}

impl Transport {
    /// The GPU side of the group that `roster` describes.
    pub fn new(
        roster: &Roster,
        config: Config,
        side_channel: Arc<dyn SideChannel>,
        journal: Arc<dyn Journal>,
    ) -> Self {
        Self::on(Devices::of_process(), roster, config, side_channel, journal)
    }

    pub(crate) fn on(
        devices: &'static Devices,
        roster: &Roster,
        config: Config,
        side_channel: Arc<dyn SideChannel>,
        journal: Arc<dyn Journal>,
    ) -> Self {
        let (rank, hosts, (regions, failure)) =
            (roster.rank, roster.hosts.clone(), Default::default());
        devices.note_ranks_on_host(hosts.iter().filter(|host| **host == hosts[rank]).count());
        let group = Arc::new(GroupContext {
            rank,
            hosts,
            secret: roster.secret,
            regions,
            config,
            devices,
            side_channel,
            journal,
            failure,
        });
        let channels = Arc::new(Channels::new(group.clone()));
        Self { group, pairs: Pairs::new(channels.clone()), channels, send_surplus: Some(0).into() }
    }

    /// Enqueues validated operations, at least one.
    ///
    /// # Safety
    /// The buffers are on `call.device`, and stay valid until the GPU has finished with them.
    #[inline]
    pub unsafe fn submit(&self, ops: &[Op], call: &Submission) -> Result<Option<Arc<Work>>> {
        if ops.iter().any(|op| op.kind.is_point_to_point()) {
            return self.submit_by_peer(ops, call);
        }
        self.dispatch(&[(self.channels.get(call.device, None)?, ops)], &[], call)
    }

    fn submit_by_peer(&self, ops: &[Op], call: &Submission) -> Result<Option<Arc<Work>>> {
        if ops.iter().any(|op| op.kind == Kind::Recv && op.peer.is_none()) {
            return Err(Error::unsupported("recv: a CUDA tensor needs a source rank"));
        }
        let device = self.group.devices.open(call.device)?;
        let is_captured =
            device.enter().and_then(|_entered| device.cuda.capture(call.stream))?.is_some();
        let transfers: Vec<_> = ops.iter().filter(|op| op.kind.is_point_to_point()).collect();
        let mut routes = self.pairs.route(&transfers, call, is_captured)?.into_iter();
        // All ranks launch their channels in one order, so that none can hold up another in a circle.
        let (mut by_channel, mut new_peers) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let shared = self.channels.find(call.device, None);
        let collectives = shared.as_ref().map_or(0, |it| it.made_of_transfers.load(Relaxed));
        let (hosts, has_tcp) = (&self.group.hosts, shared.is_some_and(|it| it.has_tcp()));
        let has_own_rings = |peer: Rank| has_tcp && hosts[peer] != hosts[self.group.rank];
        for op in ops {
            let route = if op.kind.is_point_to_point() { routes.next() } else { None };
            new_peers.extend(op.peer.filter(|_| route == Some(Route::FirstShared)));
            let pair = op.peer.filter(|_| route == Some(Route::Own));
            // Ends that order it differently among such collectives would get each other's data.
            let mingles = route.is_some() && pair.is_none() && !op.peer.is_some_and(has_own_rings);
            let placement = if mingles { collectives } else { op.placement };
            by_channel.entry(pair).or_default().push(Op { placement, ..op.clone() });
        }
        let mut shares = Vec::new();
        for (pair, ops) in &by_channel {
            // The routes are taken, and the peers count on them.
            let channel =
                self.channels.get(call.device, *pair).map_err(|it| self.group.report(it))?;
            if self.pairs.connects_in_turn {
                let is_open = || !channel.is_connecting();
                self.channels.wait_until(&ops[0], call.timeout, call.interrupt, is_open)?;
            }
            shares.push((channel, &ops[..]));
        }
        let work =
            self.dispatch(&shares, &new_peers, &Submission { mode: Mode::Async, ..*call })?;
        self.count(&transfers, is_captured);
        if let Some(work) = work.as_ref().filter(|_| call.mode != Mode::Async) {
            work.order_before(call.stream, call.interrupt)?;
        }
        Ok(work)
    }

    fn count(&self, transfers: &[&Op], is_captured: bool) {
        let more: i64 = transfers.iter().map(|op| if op.kind == Kind::Send { 1 } else { -1 }).sum();
        let surplus = &mut *self.send_surplus.lock();
        *surplus = surplus.filter(|_| !is_captured).map(|so_far| so_far + more);
    }

    /// Launches each share on its channel.
    #[inline]
    fn dispatch(
        &self,
        shares: &[(Arc<Channel>, &[Op])],
        new_peers: &[Rank],
        call: &Submission,
    ) -> Result<Option<Arc<Work>>> {
        let device = shares[0].0.member.device;
        let _entered = device.enter()?;
        let capture = device.cuda.capture(call.stream)?;
        let work = match call.mode {
            Mode::Inline => None,
            _ => Some(new_work(shares, call, capture)?),
        };
        for (part, (channel, ops)) in shares.iter().enumerate() {
            let mut receipts = Receipts::new();
            ops.iter().for_each(|op| receipts.push(self.group.journal.begin(op, call.timeout)));
            // No share may be running if the wait for a later one's link fails the call.
            for (channel, ops) in if part == 0 { shares } else { &[] } {
                let is_open = || !channel.is_connecting();
                self.channels.wait_until(&ops[0], call.timeout, call.interrupt, is_open)?;
            }
            let mut batch = Batch::default();
            self.select(channel, ops, call, &mut batch)?.inspect_err(|_| {
                receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            })?;
            let scratch = match batch.scratch_bytes() {
                0 => Ok(0),
                bytes => (call.scratch)(bytes),
            };
            let submitted = scratch.and_then(|scratch| {
                let (batch, caller, timeout) = (&batch, call.stream, call.timeout);
                let new_peers = if channel.peer.is_none() { new_peers } else { &[] };
                let request = Request { ops, batch, scratch, new_peers, caller, capture, timeout };
                channel.submit(&request, receipts, work.as_ref().map(|work| (work, part)))
            });
            submitted.map_err(|error| self.group.report(error))?;
        }
        Ok(work)
    }

    /// Connects the group's collectives on `device` ahead of their first call. All ranks call it.
    pub fn prepare(&self, device: i32, timeout: Duration, interrupt: Interrupt) -> Result<()> {
        self.channels.connected(device, timeout, interrupt).map(drop)
    }

    /// The `ncclComm_t` of the collectives on `device`. All ranks call this together if there is
    /// none yet.
    pub fn connect(&self, device: i32, timeout: Duration, interrupt: Interrupt) -> Result<usize> {
        self.channels.connected(device, timeout, interrupt)?.with_comm(|comm| Ok(comm.0))
    }

    /// The stream of the asynchronous collectives on `device`.
    pub fn stream(&self, device: i32) -> Result<Stream> {
        Ok(self.channels.get(device, None)?.stream.get())
    }

    /// Lets NCCL use `range` of `device`'s memory directly, until it is deregistered or freed.
    pub fn register(
        &self,
        device: i32,
        range: std::ops::Range<usize>,
        symmetric: bool,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<()> {
        let channel = self.channels.connected(device, timeout, interrupt)?;
        let (nccl, addr, bytes) = (channel.member.device.nccl, range.start, range.len());
        let register = move |comm| nccl.register(comm, addr, bytes, symmetric);
        registration::register(&channel, addr, || match symmetric {
            true => {
                self.channels.with_comm_in_time(channel.clone(), timeout, interrupt, register)?
            }
            false => channel.with_comm(register),
        })
    }

    /// Undoes [`register`](Self::register) for the range that starts at `addr`.
    pub fn deregister(&self, addr: usize) -> Result<()> {
        self.channels
            .all()
            .iter()
            .try_for_each(|channel| registration::deregister(addr, Some(channel)))
    }

    /// Copies between two places on `device`, in order on `stream`.
    ///
    /// # Safety
    /// Both ranges stay valid until the GPU has made the copy.
    pub unsafe fn copy(
        &self,
        call: &Submission,
        from: usize,
        to: usize,
        bytes: usize,
    ) -> Result<()> {
        let device = self.group.devices.open(call.device)?;
        let _entered = device.enter()?;
        device.cuda.copy(call.stream, from, to, bytes)
    }

    /// The device that the group first used.
    pub fn device(&self) -> Option<i32> {
        self.channels.all().first().map(|channel| channel.member.device.ordinal)
    }

    /// Blocks until the GPU has finished the collectives so far, and what `call.stream` holds.
    pub fn drain(&self, call: &Submission) -> Result<()> {
        let device = self.group.devices.open(call.device)?;
        let _entered = device.enter()?;
        if device.cuda.capture(call.stream)?.is_some() {
            return Err(Error::unsupported(
                "barrier: it blocks the host, so a CUDA graph cannot capture it",
            ));
        }
        let event = device.event(false)?;
        device.marker.flush()?;
        device.cuda.record(event.get(), call.stream)?;
        let collectives = self.channels.all().into_iter().filter(|channel| channel.peer.is_none());
        let goals: Vec<_> = collectives.map(|c| (c.in_flight.launched(), c)).collect();
        // No limit is needed: the watchdog fails the group if one of its calls overruns.
        poll_until(Duration::MAX, call.interrupt, || {
            self.group.failure.get().is_some()
                || goals
                    .iter()
                    .all(|(goal, c)| c.retire().is_ok() && c.in_flight.removed() >= *goal)
                    && device.cuda.is_reached(event.get()) != Ok(false)
        })?;
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }
}

#[inline]
fn new_work(
    shares: &[(Arc<Channel>, &[Op])],
    call: &Submission,
    capture: Option<u64>,
) -> Result<Arc<Work>> {
    let is_inline = call.mode != Mode::Async;
    let timed = call.timed && capture.is_none();
    let mut parts: SmallVec<_> = smallvec![];
    for (channel, _) in shares {
        let device = channel.member.device;
        parts.push(SubWork {
            channel: channel.stream.clone(),
            stream: if is_inline { call.stream } else { channel.stream.get() },
            start: timed.then(|| device.event(true)).transpose()?,
            end: match capture.is_some() {
                true => EndEvent::captured(device, call.stream)?,
                false => EndEvent::Own(device.event(timed)?),
            },
            launch: 0.into(),
        });
    }
    Ok(Arc::new(Work::new(parts, capture, is_inline)))
}
