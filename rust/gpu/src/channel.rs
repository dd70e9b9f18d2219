//! One communicator, its stream, and the calls in flight on it.

use crate::device::{Device, Pooled};
use crate::flights::{End, Flight, Flights, Receipts};
use crate::launch::{Launcher, Seat};
use crate::peer::{Arena, Mailboxes, Neighbours};
use crate::platform::{Comm, Event, Stream};
use crate::replay::Replays;
use crate::transport::Shared;
use crate::work::{Leg, Work};
use parking_lot::{Mutex, RwLock};
use rsccl_core::{Error, ErrorKind, Op, Rank, Result, Signature};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A call on its way to one channel.
pub struct Request<'a> {
    pub ops: &'a [Op],
    pub scratch: usize,
    /// The caller's stream, whose work so far comes first.
    pub caller: Stream,
    pub capture: Option<u64>,
    pub timeout: Duration,
    pub receipts: Receipts,
}

/// Sends and receives that wait for their communicator while their caller goes on.
pub struct Deferred {
    ops: Vec<Op>,
    inputs_ready: Pooled<Event>,
    work: Arc<Work>,
    leg: usize,
}

/// What carries a channel's bytes.
#[derive(Clone)]
pub enum Link {
    Nccl(Comm),
    Mailboxes(Arc<Mailboxes>),
}

pub enum Line {
    Connecting(Vec<Deferred>),
    Open(Link),
    Closed,
}

pub struct Channel {
    pub group: Arc<Shared>,
    pub seat: Seat,
    /// The other rank, where the channel is a pair's.
    pub peer: Option<Rank>,
    pub stream: Pooled<Stream>,
    /// Held during every call that needs the communicator to itself.
    pub line: Mutex<Line>,
    /// Held while the connecting thread is in NCCL, which must not hold up the line.
    pub warming_up: Mutex<()>,
    /// The link, for the calls that may run beside another. Whoever takes it out frees it.
    pub link: RwLock<Option<Link>>,
    /// Where the channel's ranks meet in the store.
    pub key: String,
    /// Known once connected, if the ranks are few and on one host.
    pub neighbours: OnceLock<Neighbours>,
    /// Made when a call first needs it. All ranks have the same error, if any.
    pub arena: RwLock<Option<Result<Arc<Arena>>>>,
    /// The stream and capture of the last call that used peer memory, and its end.
    last_peer_use: Mutex<Option<(Stream, Option<u64>)>>,
    peer_use_ended: Pooled<Event>,
    pub flights: Flights,
    pub replays: Replays,
    inputs_ready: Pooled<Event>,
    launches: AtomicU64,
}

impl Channel {
    pub fn new(
        group: Arc<Shared>,
        device: &'static Device,
        peer: Option<Rank>,
        key: String,
    ) -> Result<Self> {
        let (rank, size) = match peer {
            None => (group.rank, group.size),
            Some(peer) => (usize::from(group.rank > peer), 1 + usize::from(group.rank != peer)),
        };
        Ok(Self {
            seat: Seat { device, rank, size, in_rank_order: group.config.deterministic },
            peer,
            stream: device.stream(group.config.high_priority_stream)?,
            line: Mutex::new(Line::Connecting(Vec::new())),
            warming_up: Mutex::default(),
            link: RwLock::default(),
            key,
            neighbours: OnceLock::new(),
            arena: RwLock::default(),
            last_peer_use: Mutex::default(),
            peer_use_ended: device.event(false)?,
            flights: Flights::default(),
            replays: Replays::new(device)?,
            inputs_ready: device.event(false)?,
            launches: AtomicU64::default(),
            group,
        })
    }

    pub fn is_connecting(&self) -> bool {
        self.launches() == 0 && matches!(*self.line.lock(), Line::Connecting(_))
    }

    /// How many calls were launched, captured ones among them.
    pub fn launches(&self) -> u64 {
        self.launches.load(Acquire)
    }

    /// Launches the request as leg `leg` of `work`, or on the caller's stream if it has no handle.
    /// Only work on the channel's own stream may come while the channel is still connecting.
    #[inline]
    pub fn submit(
        self: &Arc<Self>,
        mut request: Request,
        work: Option<(&Arc<Work>, usize)>,
    ) -> Result<()> {
        let device = self.seat.device;
        let leg = work.map(|(work, leg)| &work.legs[leg]);
        let stream = leg.map_or(request.caller, |leg| leg.stream);
        let end = match work {
            Some((work, leg)) => End::Work(work.clone(), leg),
            // Nobody asks when a captured call ends, and its event must not get back to the pool.
            None if stream == Stream::DEFAULT || request.capture.is_some() => End::Unmarked,
            None => End::Marked(device.event(false)?.into()),
        };
        match end {
            _ if stream != Stream::DEFAULT => {}
            End::Unmarked => device.marker.precede(self, request.timeout)?,
            _ => device.marker.flush()?,
        }
        let (call, timeout) = (Signature::of(&request.ops[0]), request.timeout);
        let receipts = std::mem::take(&mut request.receipts);
        let (end, flight) = (end.event(), Flight { end, stream, call, timeout, receipts });

        let mut line = self.line.lock();
        let link = match (&mut *line, work) {
            (Line::Open(link), _) => &*link,
            (Line::Connecting(backlog), Some((work, leg))) => {
                let inputs_ready = device.event(false)?;
                device.cuda.record(inputs_ready.get(), request.caller)?;
                let (ops, work) = (request.ops.to_vec(), work.clone());
                backlog.push(Deferred { ops, inputs_ready, work, leg });
                self.flights.add(flight);
                // A failure that came first may have passed this flight by.
                return self.group.failure.get().cloned().map_or(Ok(()), Err);
            }
            _ => return Err(self.closed()),
        };
        if stream != request.caller {
            device.cuda.record(self.inputs_ready.get(), request.caller)?;
            device.cuda.wait(stream, self.inputs_ready.get())?;
        }
        let mut launcher = self.launcher(link, stream);
        let launch = |launcher: &Launcher| {
            self.launch_in_turn(launcher, request.ops, request.scratch, request.capture)
        };
        if request.capture.is_some() {
            flight.receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            let number = self.replays.enrol(stream, (call, timeout))?;
            return self.between_events(stream, end, leg, || {
                if request.ops.iter().all(|op| op.algorithm.uses_peer_memory()) {
                    launcher.replay_number = number;
                    return launch(&launcher);
                }
                self.replays.bracket(stream, number, || launch(&launcher))
            });
        }
        self.flights.add(flight);
        self.between_events(stream, end, leg, || launch(&launcher))?;
        self.flights.note_launch(end.is_none());
        Ok(())
    }

    #[inline]
    fn launcher<'a>(&'a self, link: &'a Link, stream: Stream) -> Launcher<'a> {
        Launcher { seat: self.seat, channel: self, link, stream, replay_number: 0 }
    }

    /// NCCL orders its own calls across streams. Those that use peer memory are ordered here.
    #[inline]
    fn launch_in_turn(
        &self,
        launcher: &Launcher,
        ops: &[Op],
        scratch: usize,
        capture: Option<u64>,
    ) -> Result<()> {
        if matches!(launcher.link, Link::Nccl(_))
            && !ops.iter().any(|op| op.algorithm.uses_peer_memory())
        {
            return launcher.launch(ops, scratch);
        }
        let (cuda, stream) = (self.seat.device.cuda, launcher.stream);
        let last = self.last_peer_use.lock().replace((stream, capture));
        // The event can wait until it is needed on a stream that is sure to be there then.
        let lasts = |stream| stream == Stream::DEFAULT || stream == self.stream.get();
        if let Some((last, _)) = last.filter(|last| last.0 != stream && last.1 == capture) {
            if lasts(last) {
                cuda.record(self.peer_use_ended.get(), last)?;
            }
            cuda.wait(stream, self.peer_use_ended.get())?;
        }
        launcher.launch(ops, scratch)?;
        if lasts(stream) { Ok(()) } else { cuda.record(self.peer_use_ended.get(), stream) }
    }

    pub fn arena(&self) -> Result<Arc<Arena>> {
        self.arena.read().clone().unwrap_or_else(|| Err(self.closed()))
    }

    /// Starts to use `link`, with the calls that waited for it. Gives it back if it came too late.
    pub fn open(&self, link: Link) -> Result<Option<Link>> {
        let mut line = self.line.lock();
        let Line::Connecting(backlog) = &mut *line else {
            return Ok(self.link.write().take());
        };
        let backlog = std::mem::take(backlog);
        *line = Line::Open(link.clone());
        let stream = self.stream.get();
        let launcher = self.launcher(&link, stream);
        for Deferred { ops, inputs_ready, work, leg } in backlog {
            let leg = &work.legs[leg];
            self.seat.device.cuda.wait(stream, inputs_ready.get())?;
            self.between_events(stream, Some(leg.end.get()), Some(leg), || {
                self.launch_in_turn(&launcher, &ops, 0, None)
            })?;
            self.flights.note_launch(false);
        }
        Ok(None)
    }

    #[inline]
    fn between_events(
        &self,
        stream: Stream,
        end: Option<Event>,
        leg: Option<&Leg>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let cuda = self.seat.device.cuda;
        if let Some(start) = leg.and_then(|leg| leg.start.as_ref()) {
            cuda.record(start.get(), stream)?;
        }
        launch()?;
        end.map_or(Ok(()), |end| cuda.record(end, stream))?;
        let launches = self.launches.load(Relaxed) + 1;
        self.launches.store(launches, Release);
        if let Some(leg) = leg {
            leg.launch.store(launches, Release);
        }
        Ok(())
    }

    /// Lends the communicator to `use_comm` alone.
    pub fn with_comm<T>(&self, use_comm: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let _entered = self.seat.device.enter()?;
        match *self.line.lock() {
            Line::Open(Link::Nccl(comm)) => use_comm(comm),
            Line::Open(Link::Mailboxes(_)) => Err(Error::unsupported(
                "the group has no NCCL communicator, because NCCL refuses ranks that share a GPU",
            )),
            _ => Err(self.closed()),
        }
    }

    pub fn closed(&self) -> Error {
        let destroyed = || Error::new(ErrorKind::Aborted, "the group was destroyed");
        self.group.failure.get().cloned().unwrap_or_else(destroyed)
    }
}
