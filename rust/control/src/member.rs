use crate::control_thread::ControlThread;
use crate::failure::fail;
use crate::peer_info::MemberId;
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
    control: Mutex<Option<(Arc<ControlThread>, MemberId)>>,
    pid: u32,
}

impl Member {
    pub(crate) fn new(
        record: Arc<Record>,
        control: Option<(Arc<ControlThread>, MemberId)>,
    ) -> Self {
        Self { record, control: Mutex::new(control), pid: std::process::id() }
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

    /// Tells the other ranks that this one is going and has not died. It does nothing a second
    /// time, or in a forked child.
    pub fn leave(&self) {
        if self.is_inherited() {
            return;
        }
        let control = self.control.lock().take();
        if let Some((control, member)) = control {
            control.with(|state| {
                if let Some(mut runner) = state.runners.remove(&member) {
                    runner
                        .drive(&mut state.manager, &mut state.notices, |it, local| it.leave(local));
                }
                state.manager.remove_member(member);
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
        let control = self.control.lock().clone().filter(|_| self.failure().is_none());
        if let Some((control, member)) = control {
            let mut is_watched = false;
            control.drive(member, |monitor, local| {
                is_watched = true;
                monitor.diagnose(symptom, local);
            });
            if is_watched && end.sleep(LONGEST_DIAGNOSIS).is_none() {
                control.drive(member, |monitor, _| monitor.fail(fallback.clone()));
            }
        }
        fail(&self.record, fallback.clone());
        self.failure().cloned().unwrap_or(fallback)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The control thread exists only in the parent.
            std::mem::forget(self.control.get_mut().take());
        }
        self.leave();
    }
}
