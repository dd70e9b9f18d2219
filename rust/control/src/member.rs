use crate::card::SeatId;
use crate::hub::Hub;
use crate::record::{OnFailure, Record};
use crate::{Ticket, clock, trace};
use parking_lot::Mutex;
use rsccl_core::{DeviceKind, Error, Op, Supervisor, Symptom};
use std::sync::Arc;
use std::time::Duration;

/// Longer than any inquiry takes while the control thread runs.
const LONGEST_DIAGNOSIS: Duration = Duration::from_secs(3);

/// One rank's membership of a group.
pub struct Member {
    record: Arc<Record>,
    /// Absent in a group of one, and after leaving.
    seat: Mutex<Option<(Arc<Hub>, SeatId)>>,
    pid: u32,
}

impl Member {
    pub(crate) fn new(record: Arc<Record>, seat: Option<(Arc<Hub>, SeatId)>) -> Self {
        Self { record, seat: Mutex::new(seat), pid: std::process::id() }
    }

    /// Has `callback` run once, on any thread, when the group fails for any reason; or now, if it
    /// has. It must return promptly.
    pub fn on_failure(&self, callback: OnFailure) {
        *self.record.on_failure.lock() = Some(callback);
        self.record.announce();
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.record.failure()
    }

    /// Records a validated call. All ranks must begin a device's collectives in the same order.
    #[inline]
    pub fn begin(&self, device: DeviceKind, op: &Op, timeout: Duration) -> Ticket {
        let stamp = clock::stamp();
        self.record.journal.lock().begin(device, op, timeout, stamp)
    }

    /// Records that a call is over and did not fail the group. Calls may end in any order.
    #[inline]
    pub fn end(&self, ticket: Ticket) {
        let stamp = clock::stamp();
        self.record.journal.lock().end(ticket, stamp);
    }

    /// Tells the other ranks that this one is going and has not died. It does nothing a second time,
    /// or in a forked child.
    pub fn leave(&self) {
        if self.is_inherited() {
            return;
        }
        let seat = self.seat.lock().take();
        if let Some((hub, seat)) = seat {
            hub.with(|state| {
                if let Some(mut runner) = state.runners.remove(&seat) {
                    runner.drive(&mut state.board, &mut state.notices, |it, local| it.leave(local));
                }
                state.board.remove_seat(seat);
            });
        }
        trace::finish_writing();
        self.record.unregister();
        let callback = self.record.on_failure.lock().take();
        drop(callback);
    }

    fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }
}

impl Supervisor for Member {
    fn diagnose(&self, symptom: Symptom) -> Error {
        let Record { naming, end, .. } = &*self.record;
        let fallback = naming.own(&symptom.clone().into_error());
        if self.is_inherited() {
            return fallback;
        }
        let seat = self.seat.lock().clone().filter(|_| self.failure().is_none());
        if let Some((hub, seat)) = seat {
            let mut is_watched = false;
            hub.drive(seat, |watch, local| {
                is_watched = true;
                watch.diagnose(symptom, local);
            });
            if is_watched && end.sleep(LONGEST_DIAGNOSIS).is_none() {
                hub.drive(seat, |watch, _| watch.fail(fallback.clone()));
            }
        }
        self.record.fail(fallback.clone());
        self.failure().cloned().unwrap_or(fallback)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The hub's thread exists only in the parent.
            std::mem::forget(self.seat.get_mut().take());
        }
        self.leave();
    }
}
