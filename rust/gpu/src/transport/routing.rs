//! A group's GPU side: finds or makes the channel for each call.

use super::registration;
use crate::algo::Batch;
use crate::channel::{
    Channel, Config, EndEvent, GroupContext, Journal, Receipts, Request, SubWork, Work, connect,
};
use crate::device::{Device, poll_until};
use crate::memory::Regions;
use crate::sys::Stream;
use parking_lot::Mutex;
use rsccl_core::{
    DeviceKind, Error, Interrupt, Kind, Op, Rank, Result, Roster, Signature, Store, Symptom,
};
use smallvec::{SmallVec, smallvec};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Which stream a call runs on, and whether it has a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In order on the caller's stream, with no handle.
    Inline,
    /// The same, with a handle.
    InlineWithWork,
    /// On the group's own stream, after what the caller's stream holds now.
    Async,
}

/// How to run a batch of operations.
pub struct Submission<'a> {
    /// The GPU's ordinal.
    pub device: i32,
    /// The caller's stream.
    pub stream: Stream,
    /// Which stream runs the call.
    pub mode: Mode,
    /// Whether the work knows its duration.
    pub timed: bool,
    /// It runs from when the call is the oldest in flight.
    pub timeout: Duration,
    /// Gives that many bytes on the device, which live as long as the operations' own buffers.
    pub scratch: &'a dyn Fn(usize) -> Result<usize>,
    /// Asked while the thread waits.
    pub interrupt: Interrupt<'a>,
}

type OpenDevice = Box<dyn Fn(i32) -> Result<&'static Device> + Send + Sync>;

/// Makes no CUDA call until it is first given a device.
pub struct Transport {
    pub(crate) group: Arc<GroupContext>,
    pub(crate) channels: Mutex<Vec<Arc<Channel>>>,
    pub(crate) open_device: OpenDevice,
}

impl Transport {
    /// The GPU side of the group that `roster` describes.
    pub fn new(
        roster: &Roster,
        config: Config,
        store: Arc<dyn Store>,
        journal: Arc<dyn Journal>,
    ) -> Self {
        let (id, rank) = (roster.id, roster.rank);
        let (hosts, regions) = (roster.hosts.clone(), Regions::default());
        let group = GroupContext {
            id,
            rank,
            hosts,
            regions,
            config,
            store,
            journal,
            failure: OnceLock::new(),
        };
        Self {
            group: group.into(),
            channels: Mutex::default(),
            open_device: Box::new(Device::open),
        }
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
        self.dispatch(&[(self.channel(call.device, None)?, ops)], call)
    }

    fn submit_by_peer(&self, ops: &[Op], call: &Submission) -> Result<Option<Arc<Work>>> {
        if ops.iter().any(|op| op.kind == Kind::Recv && op.peer.is_none()) {
            return Err(Error::unsupported("recv: a CUDA tensor needs a source rank"));
        }
        let pair = |op: &Op| op.peer.filter(|_| op.kind.is_point_to_point());
        // All ranks launch their pairs in one order, so that none can hold up another in a circle.
        let mut ops = ops.to_vec();
        ops.sort_by_key(pair);
        let shares = ops.chunk_by(|a, b| pair(a) == pair(b));
        let shares = shares.map(|ops| Ok((self.channel(call.device, pair(&ops[0]))?, ops)));
        let shares = shares.collect::<Result<Vec<_>>>()?;
        let work = self.dispatch(&shares, &Submission { mode: Mode::Async, ..*call })?;
        if let Some(work) = work.as_ref().filter(|_| call.mode != Mode::Async) {
            work.order_before(call.stream, call.interrupt)?;
        }
        Ok(work)
    }

    /// Launches each share on its channel.
    #[inline]
    fn dispatch(
        &self,
        shares: &[(Arc<Channel>, &[Op])],
        call: &Submission,
    ) -> Result<Option<Arc<Work>>> {
        let device = shares[0].0.member.device;
        let _entered = device.enter()?;
        let capture = device.cuda.capture(call.stream)?;
        let work = match call.mode {
            Mode::Inline => None,
            _ => Some(new_work(shares, call, capture.is_some())?),
        };
        for (part, (channel, ops)) in shares.iter().enumerate() {
            let mut receipts = Receipts::new();
            ops.iter().for_each(|op| receipts.push(self.group.journal.begin(op, call.timeout)));
            if channel.peer.is_none() || capture.is_some() {
                self.await_connection(channel, &ops[0], call.timeout, call.interrupt)?;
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
                let request = Request { ops, batch, scratch, caller, capture, timeout };
                channel.submit(&request, receipts, work.as_ref().map(|work| (work, part)))
            });
            submitted.map_err(|error| self.group.report(error))?;
        }
        Ok(work)
    }

    #[inline]
    fn channel(&self, device: i32, peer: Option<Rank>) -> Result<Arc<Channel>> {
        let mut channels = self.channels.lock();
        match channels.iter().find(|c| c.peer == peer && c.member.device.ordinal == device) {
            Some(channel) => Ok(channel.clone()),
            None => self.add_channel(&mut channels, device, peer),
        }
    }

    #[cold]
    fn add_channel(
        &self,
        channels: &mut Vec<Arc<Channel>>,
        device: i32,
        peer: Option<Rank>,
    ) -> Result<Arc<Channel>> {
        if let Some(failure) = self.group.failure.get() {
            return Err(failure.clone());
        }
        let device = (self.open_device)(device)?;
        let _entered = device.enter()?;
        // Ranks number their devices differently, but take them up in the same order.
        let turn = channels.iter().filter(|channel| channel.peer == peer).count();
        let GroupContext { id, rank, .. } = *self.group;
        let members = peer.map_or("all".into(), |p| format!("{}-{}", p.min(rank), p.max(rank)));
        let key = format!("{id:x}/gpu/{members}/{turn}");
        let channel = Arc::new(Channel::new(self.group.clone(), device, peer, key)?);
        connect::spawn(channel.clone())?;
        channels.push(channel.clone());
        Ok(channel)
    }

    #[inline]
    fn await_connection(
        &self,
        channel: &Channel,
        op: &Op,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<()> {
        let is_over = || !channel.is_connecting() || self.group.failure.get().is_some();
        if !poll_until(timeout, interrupt, is_over).map_err(|error| self.group.report(error))? {
            let stalled = Symptom::stalled(DeviceKind::Gpu, Signature::of(op), timeout);
            return Err(self.group.journal.diagnose(stalled));
        }
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn connected(
        &self,
        device: i32,
        timeout: Duration,
        stop: Interrupt,
    ) -> Result<Arc<Channel>> {
        let channel = self.channel(device, None)?;
        self.await_connection(&channel, &Op::barrier(), timeout, stop)?;
        Ok(channel)
    }

    /// Connects the group's collectives on `device` ahead of their first call. All ranks call it.
    pub fn prepare(&self, device: i32, timeout: Duration, interrupt: Interrupt) -> Result<()> {
        self.connected(device, timeout, interrupt).map(drop)
    }

    /// The `ncclComm_t` of the collectives on `device`. All ranks call this together if there is
    /// none yet.
    pub fn connect(&self, device: i32, timeout: Duration, interrupt: Interrupt) -> Result<usize> {
        self.connected(device, timeout, interrupt)?.with_comm(|comm| Ok(comm.0))
    }

    /// The stream of the asynchronous collectives on `device`.
    pub fn stream(&self, device: i32) -> Result<Stream> {
        Ok(self.channel(device, None)?.stream.get())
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
        let channel = self.connected(device, timeout, interrupt)?;
        registration::register(&channel, range.start, range.len(), symmetric)
    }

    /// Undoes [`register`](Self::register) for the range that starts at `addr`.
    pub fn deregister(&self, addr: usize) -> Result<()> {
        self.channels().iter().try_for_each(|channel| registration::deregister(addr, Some(channel)))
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
        let device = (self.open_device)(call.device)?;
        let _entered = device.enter()?;
        device.cuda.copy(call.stream, from, to, bytes)
    }

    /// The device that the group first used.
    pub fn device(&self) -> Option<i32> {
        self.channels.lock().first().map(|channel| channel.member.device.ordinal)
    }

    pub(crate) fn channels(&self) -> Vec<Arc<Channel>> {
        self.channels.lock().clone()
    }

    /// Blocks until the GPU has finished the collectives so far, and what `call.stream` holds.
    pub fn drain(&self, call: &Submission) -> Result<()> {
        let device = (self.open_device)(call.device)?;
        let _entered = device.enter()?;
        if device.cuda.capture(call.stream)?.is_some() {
            return Err(Error::unsupported(
                "barrier: it blocks the host, so a CUDA graph cannot capture it",
            ));
        }
        let event = device.event(false)?;
        device.marker.flush()?;
        device.cuda.record(event.get(), call.stream)?;
        let collectives = self.channels().into_iter().filter(|channel| channel.peer.is_none());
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
    captured: bool,
) -> Result<Arc<Work>> {
    let is_inline = call.mode != Mode::Async;
    let timed = call.timed && !captured;
    let mut parts: SmallVec<_> = smallvec![];
    for (channel, _) in shares {
        let device = channel.member.device;
        parts.push(SubWork {
            channel: channel.stream.clone(),
            stream: if is_inline { call.stream } else { channel.stream.get() },
            start: timed.then(|| device.event(true)).transpose()?,
            end: match captured {
                true => EndEvent::captured(device, call.stream)?,
                false => EndEvent::Own(device.event(timed)?),
            },
            launch: 0.into(),
        });
    }
    Ok(Arc::new(Work::new(parts, captured, is_inline)))
}
