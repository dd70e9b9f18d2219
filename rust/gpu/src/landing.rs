//! How a channel learns that its calls are over, or overdue.

use crate::channel::{Channel, Link};
use crate::flights::{End, Flight};
use crate::platform::Stream;
use rsccl_core::{Result, Symptom};
use std::sync::Arc;
use std::time::Instant;

impl Channel {
    /// Records an event behind the calls that have none. It may block while the GPU is stuck.
    pub fn mark(&self) -> Result<()> {
        let device = self.seat.device;
        self.flights.mark(|| {
            let event = device.event(false)?;
            device.cuda.record(event.get(), Stream::DEFAULT).map(|()| event)
        })
    }

    /// Ends the calls that the GPU has finished.
    pub fn retire(self: &Arc<Self>) -> Result<()> {
        if self.flights.any_unmarked() {
            self.seat.device.marker.request(self)?;
        }
        if !self.flights.is_empty() {
            let _entered = self.seat.device.enter()?;
            self.land(self.flights.take_finished(self.seat.device.cuda)?);
        }
        Ok(())
    }

    pub fn land(&self, flights: Vec<Flight>) {
        let succeeded = self.group.failure.get().is_none();
        for flight in flights {
            if succeeded {
                flight.receipts.iter().for_each(|receipt| self.group.journal.end(*receipt));
            }
            if let End::Work(work, _) = flight.end {
                work.leg_ended();
            }
        }
    }

    /// Whether the GPU holds work of this channel that it has not finished.
    pub fn is_busy(&self) -> bool {
        self.flights.launched() > self.flights.removed() || self.replays.is_running()
    }

    /// The watchdog's look at the channel.
    pub fn check(self: &Arc<Self>, now: Instant) -> Option<Symptom> {
        if self.flights.is_empty() && !self.replays.is_running() {
            return None;
        }
        let device = self.seat.device;
        let retired = device.enter_in_background().and_then(|_entered| self.retire());
        if let Err(error) = retired {
            return Some(Symptom::Known(error));
        }
        // An idle communicator's errors come from peers that left, and harm nothing.
        let nccl_error = || match *self.link.read() {
            Some(Link::Nccl(comm)) => device.nccl.async_error(comm),
            _ => None,
        };
        (self.is_busy().then(nccl_error).flatten())
            .or_else(|| self.flights.overdue(now))
            .or_else(|| self.replays.overdue(now))
    }
}
