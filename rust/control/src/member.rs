use crate::control_thread::ControlThread;
use crate::failure::fail;
use crate::handle::{Handle, Presence};
use crate::peer_info::{MemberId, Peer};
use crate::record::{OnFailure, Record};
use crate::{Ticket, clock, trace};
use parking_lot::Mutex;
use rsccl_core::watch::{Blob, Environment, HealthMonitor};
use rsccl_core::{
    DeviceKind, Error, ErrorKind, Op, Rank, Result, SideChannel, Signature, Supervisor, Symptom,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Longer than any inquiry takes while the control thread runs.
const LONGEST_DIAGNOSIS: Duration = Duration::from_secs(3);

/// One rank's membership of a group.
pub struct Member {
    pub(crate) record: Arc<Record>,
    /// Absent in a group of one, and after leaving.
    control: Mutex<Option<(Arc<ControlThread>, MemberId)>>,
    /// Empty in a group of one.
    peers: Arc<[Peer]>,
    pid: u32,
}

impl Member {
    pub(crate) fn new(
        record: Arc<Record>,
        control: Option<(Arc<ControlThread>, MemberId)>,
        peers: Arc<[Peer]>,
    ) -> Self {
        Self { record, control: Mutex::new(control), peers, pid: std::process::id() }
    }

    /// The handle of `rank`, in a group of several that met in a store.
    pub fn handle(&self, rank: Rank) -> Option<Handle> {
        let global_rank = self.record.naming.global(rank);
        Some(Handle { peer: self.peers.get(rank)?.clone(), global_rank })
    }

    /// What keeps this rank's [handle](Self::handle) good after it has left. It must not have yet.
    pub fn presence(&self) -> Option<Presence> {
        let (control, _) = self.control.lock().clone()?;
        Some(Presence::of(control, self.handle(self.record.naming.rank)?))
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

    /// The same for an asynchronous call on the CPU. Nobody waits for a send or receive until
    /// [`Member::set_awaited`] says so.
    #[inline]
    pub fn begin_async(&self, op: &Op, timeout: Duration) -> Ticket {
        let stamp = clock::stamp();
        let mut journal = self.record.journal.lock();
        let ticket = journal.begin(DeviceKind::Cpu, op, timeout, stamp);
        if op.kind.is_point_to_point() {
            journal.set_awaited(ticket, None);
        }
        ticket
    }

    /// Records whether anyone waits for a send or receive from now on.
    pub fn set_awaited(&self, ticket: Ticket, is_awaited: bool) {
        let since = is_awaited.then(clock::stamp);
        self.record.journal.lock().set_awaited(ticket, since);
    }

    /// Has the other ranks asked why this one is waiting, without waiting for their answers.
    pub fn ask_why(&self) {
        self.record.is_asked.store(true, Relaxed);
    }

    /// The error of a wait that gave up after `limit` and left `call` running. The group is well.
    pub fn still_waiting(&self, call: Signature, limit: Duration, waiting_for: &[Rank]) -> Error {
        let naming = &self.record.naming;
        let whom =
            if waiting_for.is_empty() { "its peers".into() } else { naming.all(waiting_for) };
        let mut message = format!(
            "the wait for {} timed out on {} after {limit:.1?}, waiting for {whom}. The call goes \
             on, and can be waited for again.",
            naming.translate(call),
            naming.one(naming.rank),
        );
        let finding = self.record.finding.lock().clone();
        if let Some((text, _)) = finding.filter(|(_, found)| found.elapsed() < limit) {
            message += &format!("\n  {}", text.replace('\n', "\n  "));
        }
        naming.error(ErrorKind::Timeout, message)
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

    /// Gives the monitor something to do, unless the group has failed or this rank has left it.
    pub(crate) fn drive(
        &self,
        step: impl FnOnce(&mut HealthMonitor, &dyn Environment),
    ) -> Result<()> {
        if let Some(failure) = self.failure() {
            return Err(failure.clone());
        }
        let control = (!self.is_inherited()).then(|| self.control.lock().clone()).flatten();
        let left = || self.record.naming.error(ErrorKind::Aborted, "the group was destroyed");
        let (control, member) = control.ok_or_else(left)?;
        control.drive(member, step);
        Ok(())
    }

    pub(crate) fn has_left(&self) -> bool {
        self.control.lock().is_none()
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

impl SideChannel for Member {
    fn send(&self, to: Rank, key: &str, bytes: &[u8]) -> Result<()> {
        let Record { naming, inbox, .. } = &*self.record;
        let blob = Blob { key: key.into(), bytes: bytes.into() };
        if to >= naming.size() {
            let message = format!("there is no rank {to} among {}", naming.size());
            return Err(naming.error(ErrorKind::InvalidArgument, message));
        }
        if to == naming.rank {
            inbox.put(to, blob);
            return Ok(());
        }
        self.drive(|monitor, local| monitor.send_blob(to, blob, local))
    }

    fn broadcast(&self, key: &str, bytes: &[u8]) -> Result<()> {
        if self.record.naming.size() == 1 {
            return Ok(());
        }
        self.drive(|monitor, _| {
            monitor.broadcast_blob(Blob { key: key.into(), bytes: bytes.into() })
        })
    }

    fn receive(&self, from: Rank, key: &str, limit: Duration) -> Option<Vec<u8>> {
        self.record.inbox.take(from, key, limit)
    }

    fn listen(&self, key: &str, listener: rsccl_core::Listener) {
        self.record.inbox.listen(key, listener);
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
