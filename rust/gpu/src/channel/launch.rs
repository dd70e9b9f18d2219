//! Puts a call on a stream, between the events that order it and mark its end.

use super::in_flight::{End, Pending, Receipts};
use super::state::{Channel, Connection};
use super::work::{SubWork, Work};
use crate::algo::{Batch, Launcher, PeerAccess};
use crate::link::{Beacon, Links};
use crate::sys::{Event, Stream};
use rsccl_core::{Error, Op, Rank, Result, Signature};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

/// A call on its way to one channel.
pub struct Request<'a> {
    pub ops: &'a [Op],
    pub batch: &'a Batch,
    pub scratch: usize,
    /// The ranks to which it sends, or from which it receives, for the first time on this channel.
    pub new_peers: &'a [Rank],
    /// The caller's stream, whose work so far comes first.
    pub caller: Stream,
    pub capture: Option<u64>,
    pub timeout: Duration,
}

impl Channel {
    /// Launches the request as a part of `work`, or on the caller's stream if it has no handle.
    #[inline]
    pub fn submit(
        self: &Arc<Self>,
        request: &Request,
        receipts: Receipts,
        work: Option<(&Arc<Work>, usize)>,
    ) -> Result<()> {
        let device = self.member.device;
        let part = work.map(|(work, index)| &work.parts[index]);
        let stream = part.map_or(request.caller, |part| part.stream);
        let end = match work {
            Some((work, index)) => End::Work(work.clone(), index),
            // Nobody asks when a captured call ends, and its event must not get back to the pool.
            None if stream == Stream::DEFAULT || request.capture.is_some() => End::Unmarked,
            None => End::Marked(device.event(false)?.into()),
        };
        match end {
            // A later mark would be a barrier between the streams that follow the default one.
            _ if request.caller != Stream::DEFAULT && request.capture.is_none() => {
                device.marker.flush()?
            }
            _ if stream != Stream::DEFAULT => {}
            End::Unmarked => device.marker.precede(self, request.timeout)?,
            _ => device.marker.flush()?,
        }
        let (signature, timeout) = (Signature::of(&request.ops[0]), request.timeout);
        let (end, pending) = (end.event(), Pending { end, stream, signature, timeout, receipts });

        let Connection::Open(links) = &*self.connection.lock() else { return Err(self.closed()) };
        let made_of_transfers = match self.has_tcp() {
            // Any of them may have a stage of sends and receives within the host.
            true => request.ops.iter().filter(|op| !op.kind.is_point_to_point()).count() as u64,
            false => request.batch.made_of_transfers,
        };
        if made_of_transfers > 0 {
            self.made_of_transfers.fetch_add(made_of_transfers, Relaxed);
        }
        if request.capture.is_some() {
            self.peer_order.before_capture()?;
        }
        if stream != request.caller {
            device.cuda.record(self.inputs_ready.get(), request.caller)?;
            device.cuda.wait(stream, self.inputs_ready.get())?;
        }
        let launch = |beacon| self.launch_in_turn(links, stream, request, &signature, beacon);
        if let Some(capture) = request.capture {
            let beacon = self.replays.enrol(capture, stream, (signature, timeout))?;
            let launch = || match request.batch.uses_only_peer_memory() {
                true => launch(beacon),
                false => self.replays.bracket(stream, beacon, || launch(Beacon::default())),
            };
            let capture = || self.between_events(stream, end, part, launch);
            self.replays.while_capturing((signature, timeout), capture)?;
            pending.receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            return Ok(());
        }
        self.in_flight.add(pending);
        self.between_events(stream, end, part, || launch(Beacon::default()))?;
        self.in_flight.note_launch(end.is_none());
        Ok(())
    }

    #[inline]
    fn launch_in_turn(
        &self,
        links: &Links,
        stream: Stream,
        &Request { ops, batch, scratch, capture, new_peers, .. }: &Request,
        call: &Signature,
        beacon: Beacon,
    ) -> Result<()> {
        if !new_peers.is_empty() {
            let aside = self.warm_up_stream.get_or_init(|| self.member.device.stream(false));
            links.outermost().warm_up(aside.as_ref().map_err(Error::clone)?.get(), new_peers)?;
        }
        let (member, may_register) =
            (self.member, capture.is_some() || self.has_registered.load(Relaxed));
        let mut launcher = Launcher { member, stream, links, call, may_register, peer: None };
        if !batch.uses_peer_memory() && links.outermost().nccl_comm().is_some() {
            return batch.launch(&launcher, ops, scratch);
        }
        let peer_link = batch.uses_peer_memory().then(|| self.peer_link()).transpose()?;
        let regions = &self.group.regions;
        launcher.peer = peer_link.as_deref().map(|link| PeerAccess { link, regions, beacon });
        let launch = || batch.launch(&launcher, ops, scratch);
        match capture {
            None => self.peer_order.eager(stream, self.replays.any_graph_lives(), launch),
            Some(capture) => self.peer_order.captured(stream, capture, launch),
        }
    }

    #[inline]
    fn between_events(
        &self,
        stream: Stream,
        end: Option<Event>,
        part: Option<&SubWork>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let cuda = self.member.device.cuda;
        if let Some(start) = part.and_then(|part| part.start.as_ref()) {
            cuda.record(start.get(), stream)?;
        }
        launch()?;
        end.map_or(Ok(()), |end| cuda.record(end, stream))?;
        let launches = self.stream.note_launch();
        if let Some(part) = part {
            part.launch.store(launches, Release);
        }
        Ok(())
    }
}
