//! How a channel learns that its calls are over, or overdue.

use super::in_flight::{End, Pending};
use super::state::Channel;
use crate::device::Unmarked;
use crate::link::Link;
use crate::sys::Stream;
use rsccl_core::{Error, Result, Symptom};
use std::sync::Arc;
use std::time::Instant;

impl Unmarked for Channel {
    fn mark(&self) -> Result<()> {
        let device = self.member.device;
        self.peer_order.leave_default_stream()?;
        self.in_flight.mark(|| {
            let event = device.event(false)?;
            device.cuda.record(event.get(), Stream::DEFAULT).map(|()| event)
        })
    }

    fn fail(&self, error: Error) {
        self.group.report(error);
    }

    fn mark_in_background(&self) -> Result<()> {
        let _entered = self.member.device.enter_in_background()?;
        // The record would break the capture of a stream that synchronises with the default one.
        if self.member.device.cuda.is_outside_capture(Stream::DEFAULT) {
            self.mark()
        } else {
            Ok(())
        }
    }
}

impl Channel {
    /// Ends the calls that the GPU has finished.
    pub fn retire(self: &Arc<Self>) -> Result<()> {
        let device = self.member.device;
        if self.in_flight.any_unmarked() {
            device.marker.request(self.clone())?;
        }
        if !self.in_flight.is_empty() {
            let _entered = device.enter()?;
            self.complete(self.in_flight.take_finished(device.cuda)?);
        }
        Ok(())
    }

    pub fn complete(&self, calls: Vec<Pending>) {
        let succeeded = self.group.failure.get().is_none();
        for call in calls {
            if succeeded {
                call.receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            }
            if let End::Work(work, _) = call.end {
                work.part_ended();
            }
        }
    }

    /// Whether the GPU holds work of this channel that it has not finished.
    pub fn is_busy(&self) -> bool {
        self.in_flight.launched() > self.in_flight.removed() || self.replays.is_running()
    }

    /// The watchdog's look at the channel.
    pub fn check(self: &Arc<Self>, now: Instant) -> Option<Symptom> {
        if self.in_flight.is_empty() && !self.replays.is_running() {
            return self.replays.overdue_capture(now);
        }
        let retired = self.member.device.enter_in_background().and_then(|_entered| self.retire());
        if let Err(error) = retired {
            return Some(Symptom::Known(error));
        }
        // An idle link's errors come from peers that left, and harm nothing.
        let link_error = || self.links.read().as_ref()?.distinct().find_map(|it| it.async_error());
        let any_error = || {
            link_error().or_else(|| self.peer_link.read().as_ref()?.as_ref().ok()?.async_error())
        };
        (self.is_busy().then(any_error).flatten())
            .or_else(|| self.in_flight.overdue(now))
            .or_else(|| self.replays.overdue(now))
    }
}
