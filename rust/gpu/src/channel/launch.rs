//! Puts a call on a stream, between the events that order it and mark its end.

use super::in_flight::{End, Pending, Receipts};
use super::state::{Channel, Connection, Deferred};
use super::work::{SubWork, Work};
use crate::algo::{Batch, Launcher, PeerAccess};
use crate::link::Links;
use crate::sys::{Event, Stream};
use rsccl_core::{Op, Result, Signature};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

/// A call on its way to one channel.
pub struct Request<'a> {
    pub ops: &'a [Op],
    pub batch: &'a Batch,
    pub scratch: usize,
    /// The caller's stream, whose work so far comes first.
    pub caller: Stream,
    pub capture: Option<u64>,
    pub timeout: Duration,
}

impl Channel {
    /// Launches the request as a part of `work`, or on the caller's stream if it has no handle.
    /// Only work on the channel's own stream may come while the channel is still connecting.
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
            _ if stream != Stream::DEFAULT => {}
            End::Unmarked => device.marker.precede(self, request.timeout)?,
            _ => device.marker.flush()?,
        }
        let (signature, timeout) = (Signature::of(&request.ops[0]), request.timeout);
        let (end, pending) = (end.event(), Pending { end, stream, signature, timeout, receipts });

        let mut connection = self.connection.lock();
        let links = match (&mut *connection, work) {
            (Connection::Open(links), _) => &*links,
            (Connection::Connecting(backlog), Some((work, part))) => {
                let inputs_ready = device.event(false)?;
                device.cuda.record(inputs_ready.get(), request.caller)?;
                let (ops, batch) = (request.ops.to_vec(), request.batch.clone());
                backlog.push(Deferred { ops, batch, inputs_ready, work: work.clone(), part });
                self.in_flight.add(pending);
                // A failure that came first may have passed this call by.
                return self.group.failure.get().cloned().map_or(Ok(()), Err);
            }
            _ => return Err(self.closed()),
        };
        if stream != request.caller {
            device.cuda.record(self.inputs_ready.get(), request.caller)?;
            device.cuda.wait(stream, self.inputs_ready.get())?;
        }
        let launch = |replay_number| self.launch_in_turn(links, stream, request, replay_number);
        if request.capture.is_some() {
            pending.receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            let number = self.replays.enrol(stream, (signature, timeout))?;
            return self.between_events(stream, end, part, || {
                match request.batch.uses_only_peer_memory() {
                    true => launch(number),
                    false => self.replays.bracket(stream, number, || launch(0)),
                }
            });
        }
        self.in_flight.add(pending);
        self.between_events(stream, end, part, || launch(0))?;
        self.in_flight.note_launch(end.is_none());
        Ok(())
    }

    /// Starts to use `links`, with the calls that waited for them. Gives them back if they came too
    /// late.
    pub fn open(&self, links: Links) -> Result<Option<Links>> {
        let mut connection = self.connection.lock();
        let Connection::Connecting(backlog) = &mut *connection else {
            return Ok(self.links.write().take());
        };
        let backlog = std::mem::take(backlog);
        *connection = Connection::Open(links.clone());
        let stream = self.stream.get();
        for Deferred { ops, batch, inputs_ready, work, part } in backlog {
            let (part, ops, batch, timeout) = (&work.parts[part], &ops, &batch, Duration::MAX);
            let request =
                Request { ops, batch, scratch: 0, caller: stream, capture: None, timeout };
            self.member.device.cuda.wait(stream, inputs_ready.get())?;
            self.between_events(stream, Some(part.end.get()), Some(part), || {
                self.launch_in_turn(&links, stream, &request, 0)
            })?;
            self.in_flight.note_launch(false);
        }
        Ok(None)
    }

    /// NCCL orders its own calls across streams. Those that use peer memory are ordered here.
    #[inline]
    fn launch_in_turn(
        &self,
        links: &Links,
        stream: Stream,
        &Request { ops, batch, scratch, capture, .. }: &Request,
        replay_number: u32,
    ) -> Result<()> {
        let mut launcher = Launcher { member: self.member, stream, links, peer: None };
        if !batch.uses_peer_memory() && links.nccl_comm().is_some() {
            return batch.launch(&launcher, ops, scratch);
        }
        let peer_link = batch.uses_peer_memory().then(|| self.peer_link()).transpose()?;
        let (regions, replay_word) = (&self.group.regions, self.replays.word_addr());
        launcher.peer = peer_link.as_deref().map(|link| PeerAccess {
            link,
            regions,
            replay_word,
            replay_number,
        });

        let cuda = self.member.device.cuda;
        let last = self.last_peer_use.lock().replace((stream, capture));
        // The event can wait until it is needed on a stream that is sure to be there then.
        let lasts = |stream| stream == Stream::DEFAULT || stream == self.stream.get();
        if let Some((last, _)) = last.filter(|last| last.0 != stream && last.1 == capture) {
            if lasts(last) {
                cuda.record(self.peer_use_ended.get(), last)?;
            }
            cuda.wait(stream, self.peer_use_ended.get())?;
        }
        batch.launch(&launcher, ops, scratch)?;
        if lasts(stream) { Ok(()) } else { cuda.record(self.peer_use_ended.get(), stream) }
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
