//! A thread's wait until its GPU calls have been compared with those of the other ranks.

use crate::member::Member;
use rsccl_core::watch::Scope;
use rsccl_core::{DeviceKind, Error, ErrorKind, Interrupt, Result, Signature, Supervisor, Symptom};
use rsccl_net::clock;
use std::time::Duration;

/// How often the interrupt is asked.
const POLL: Duration = Duration::from_millis(20);

impl Member {
    /// How many GPU collectives this rank has begun.
    #[inline]
    pub fn gpu_collectives(&self) -> u64 {
        self.record.journal.lock().collectives()[DeviceKind::Gpu as usize]
    }

    /// Returns once the calls in `scope`, which have finished here, are known to match those of the
    /// other ranks. That waits for every rank to make a collective, but for none to post a receive.
    ///
    /// A difference fails the group, and so does running out of `limit` while waiting for `call`.
    pub fn await_comparison(
        &self,
        scope: Scope,
        call: Signature,
        limit: Duration,
        interrupt: Interrupt,
    ) -> Result<()> {
        let (verdicts, journal) = (&self.record.verdicts, &self.record.journal);
        let (id, began) = (verdicts.next_id(), clock::now());
        if let Err(error) = self.drive(|monitor, local| monitor.compare(id, scope, local)) {
            // Nobody is left to compare with. A later fault of another kind spoils no result.
            return if error.kind == ErrorKind::Mismatch { Err(error) } else { Ok(()) };
        }
        let mut reopened = None;
        while !verdicts.take(id, POLL) {
            if let Some(failure) = self.failure() {
                return Err(failure.clone());
            } else if self.has_left() {
                return Ok(());
            } else if interrupt() {
                return Err(Error::interrupted());
            }
            // A broadcast can finish at its root before the others call it. As an unfinished call
            // it gets the warnings and the blame of any stall.
            reopened =
                reopened.or_else(|| journal.lock().reopen(DeviceKind::Gpu, scope.collectives));
            if clock::since(began) >= limit {
                let is_transfer = call.kind.is_point_to_point();
                let call = reopened.filter(|_| !is_transfer).map_or(call, |(_, call)| call);
                return Err(self.diagnose(Symptom::stalled(DeviceKind::Gpu, call, limit)));
            }
        }
        reopened.into_iter().for_each(|(ticket, _)| self.end(ticket));
        Ok(())
    }
}
