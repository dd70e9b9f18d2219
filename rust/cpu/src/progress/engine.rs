//! A group's pending work and its health, shared by all drivers.

use super::collectives::{Queued, Running, TokenCell};
use super::handoff::Handoff;
use crate::fabric::{HostFabric, PollState};
use crate::p2p::{Progress, Transfer, Transfers};
use crate::poll::{Effort, Turn};
use crate::shm::{OwnDoorbell, Topics};
use crate::ticket::Ticket;
use parking_lot::Mutex;
use rsccl_core::schedule::Schedule;
use rsccl_core::{Completion, Done, Error, ErrorKind, Op, Rank, Result, Supervisor, Symptom};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

/// Locks are taken in the order of the fields. None is held across a sleep or a diagnosis.
pub struct ProgressEngine {
    running: Mutex<Option<Running>>,
    /// Gone once the group has failed or closed.
    transfers: Mutex<Option<Transfers>>,
    inbox: Mutex<Inbox>,
    /// The first failure, until a driver takes it to the supervisor.
    symptom: Mutex<Option<Symptom>>,

    /// If it is not here and nothing is running, a blocking call has it.
    pub(super) token: TokenCell,
    /// Submitted operations that have not finished.
    pub(super) pending_collectives: AtomicUsize,
    pending_transfers: AtomicUsize,
    has_new_transfers: AtomicBool,
    pub(super) closing: AtomicBool,
    /// Nothing advances any more. The error follows.
    pub(super) halted: AtomicBool,
    pub(super) failure: OnceLock<Error>,

    pub(super) handoff: Handoff,
    pub(super) poll_state: Arc<PollState>,
    pub(super) doorbell: OwnDoorbell,
    supervisor: Arc<dyn Supervisor>,
}

/// Kept apart, so that submitting never waits for a driver.
#[derive(Default)]
struct Inbox {
    collectives: VecDeque<Queued>,
    transfers: VecDeque<Transfer>,
}

impl ProgressEngine {
    pub fn new(
        schedule: Schedule<HostFabric>,
        poll_state: Arc<PollState>,
        transfers: Transfers,
        doorbell: OwnDoorbell,
        supervisor: Arc<dyn Supervisor>,
    ) -> Arc<Self> {
        let token = TokenCell::default();
        token.put(Box::new(schedule));
        Arc::new(Self {
            running: Mutex::default(),
            transfers: Mutex::new(Some(transfers)),
            inbox: Mutex::default(),
            symptom: Mutex::default(),
            pending_collectives: AtomicUsize::new(0),
            pending_transfers: AtomicUsize::new(0),
            has_new_transfers: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            halted: AtomicBool::new(false),
            failure: OnceLock::new(),
            handoff: Handoff::new(),
            token,
            poll_state,
            doorbell,
            supervisor,
        })
    }

    /// # Safety
    /// The buffers stay valid until the completion is finished.
    pub unsafe fn submit(
        self: &Arc<Self>,
        ops: Vec<Op>,
        timeout: Duration,
    ) -> Result<Arc<Completion>> {
        let completion = Arc::new(Completion::default());
        let ticket = Ticket::new(completion.clone(), ops.len());
        let (was_idle, mut has_transfers) = (!self.has_work(), false);
        let mut inbox = self.inbox.lock();
        self.check_open()?;
        if ops.is_empty() {
            completion.finish(Ok(Done::default()));
            return Ok(completion);
        }
        self.start_worker()?;
        for (ticket, op) in std::iter::repeat_n(ticket, ops.len()).zip(ops) {
            if op.kind.is_point_to_point() {
                // SAFETY: the caller vouches for the buffer.
                inbox.transfers.push_back(unsafe { Transfer::new(&op, timeout, ticket) });
                self.pending_transfers.fetch_add(1, SeqCst);
                self.has_new_transfers.store(true, Release);
                has_transfers = true;
            } else {
                inbox.collectives.push_back(Queued { op, timeout, ticket });
                self.pending_collectives.fetch_add(1, SeqCst);
            }
        }
        drop(inbox);
        if has_transfers {
            self.poll_transfers(Effort::Quick);
        }
        if self.has_work() {
            self.doorbell.ring(Topics::LOCAL);
            self.hand_over(was_idle);
        }
        Ok(completion)
    }

    /// Makes `running`, and then the `rest` of its batch, the first of the submitted work. Says
    /// whether it did: not once the group has halted.
    pub(super) fn adopt(self: &Arc<Self>, running: Running, rest: Vec<Queued>) -> bool {
        let (mut current, mut inbox) = (self.running.lock(), self.inbox.lock());
        if self.halted.load(SeqCst) {
            return false;
        }
        // Without a worker, the caller still finishes the call.
        let _ = self.start_worker();
        self.pending_collectives.fetch_add(1 + rest.len(), SeqCst);
        rest.into_iter().rev().for_each(|queued| inbox.collectives.push_front(queued));
        *current = Some(running);
        true
    }

    /// The ranks from which `work` needs something next, as far as this rank can see.
    pub fn waiting_for(&self, work: &Completion) -> Vec<Rank> {
        let peers = self.transfers.lock().as_ref().and_then(|transfers| transfers.peers_of(work));
        let mut ranks = peers.unwrap_or_else(|| self.poll_state.waiting_for.lock().clone());
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    fn check_open(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => Err(error.clone()),
            None if self.closing.load(Acquire) => Err(destroyed()),
            None => Ok(()),
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.pending_collectives.load(SeqCst) + self.pending_transfers.load(SeqCst) > 0
    }

    /// What a driver of the submitted work listens for.
    pub(super) fn topics(&self) -> Topics {
        let topic = |pending: &AtomicUsize, topic| match pending.load(SeqCst) {
            0 => Topics::LOCAL,
            _ => Topics::LOCAL | topic,
        };
        topic(&self.pending_collectives, Topics::COLLECTIVES)
            | topic(&self.pending_transfers, Topics::TRANSFERS)
    }

    /// Gives the submitted work a turn.
    pub(super) fn poll(&self, effort: Effort) -> Turn {
        let turn = self.poll_collectives(effort).max(self.poll_transfers(effort));
        if self.halted.load(Acquire) && self.diagnose() { Turn::Moved } else { turn }
    }

    fn poll_collectives(&self, effort: Effort) -> Turn {
        if self.pending_collectives.load(Acquire) == 0 {
            return Turn::Blocked;
        }
        let Some(mut current) = self.running.try_lock().filter(|_| !self.halted.load(Acquire))
        else {
            return Turn::Blocked;
        };
        if current.is_none() {
            let queue = &mut self.inbox.lock().collectives;
            let token = queue.front().and_then(|_| self.token.take());
            *current =
                token.map(|token| Running::start(token, queue.pop_front().expect("just seen")));
        }
        let Some(running) = &mut *current else { return Turn::Blocked };
        match contain_panic(|| running.poll(&self.poll_state, effort))
            .unwrap_or_else(|s| Err(s).into())
        {
            Poll::Pending if !self.poll_state.moved.load(Relaxed) => return Turn::Blocked,
            Poll::Pending => {}
            Poll::Ready(Err(symptom)) => self.halt(symptom),
            Poll::Ready(Ok(token)) => {
                // Before the token moves on, so that collectives are seen to finish in order.
                let ticket = current.take().expect("it just ran").ticket;
                ticket.succeed(None);
                self.token.put(token);
                self.pending_collectives.fetch_sub(1, SeqCst);
                self.doorbell.ring(Topics::LOCAL);
            }
        }
        Turn::Moved
    }

    fn poll_transfers(&self, effort: Effort) -> Turn {
        if self.pending_transfers.load(Acquire) == 0 {
            return Turn::Blocked;
        }
        let mut current = self.transfers.try_lock().filter(|_| !self.halted.load(Acquire));
        let Some(Some(transfers)) = current.as_deref_mut() else { return Turn::Blocked };
        let mut progress = Progress::default();
        let outcome = contain_panic(|| {
            while let Some(transfer) = self.next_transfer() {
                transfers.post(transfer, &mut progress)?;
            }
            transfers.advance(effort, &mut progress)
        });
        if progress.finished > 0 {
            self.pending_transfers.fetch_sub(progress.finished, SeqCst);
            self.doorbell.ring(Topics::LOCAL);
        }
        if let Err(symptom) = outcome.flatten() {
            self.halt(symptom);
        }
        if progress.moved { Turn::Moved } else { Turn::Blocked }
    }

    fn next_transfer(&self) -> Option<Transfer> {
        let mut inbox = self.has_new_transfers.load(Acquire).then(|| self.inbox.lock())?;
        self.has_new_transfers.store(inbox.transfers.len() > 1, Release);
        inbox.transfers.pop_front()
    }

    /// Stops all work. The first symptom is kept for [`Self::diagnose`].
    pub(super) fn halt(&self, symptom: Symptom) {
        let mut first = self.symptom.lock();
        if !self.halted.swap(true, SeqCst) {
            *first = Some(symptom);
        }
    }

    /// Fails the group with what the supervisor makes of the symptom, unless another thread has
    /// taken that on.
    #[cold]
    pub(super) fn diagnose(&self) -> bool {
        let Some(symptom) = self.symptom.lock().take() else { return false };
        if self.failure.get().is_none() {
            self.abort(self.supervisor.diagnose(symptom));
        }
        true
    }

    pub fn abort(&self, error: Error) {
        let error = self.failure.get_or_init(|| error);
        self.halted.store(true, SeqCst);
        let mut tickets = Vec::new();
        {
            // Once both queues are locked and emptied, no driver can reach a buffer again.
            let (mut running, mut transfers) = (self.running.lock(), self.transfers.lock());
            let inbox = std::mem::take(&mut *self.inbox.lock());
            self.token.take();
            tickets.extend(running.take().map(|running| running.ticket));
            tickets.extend(inbox.collectives.into_iter().map(|queued| queued.ticket));
            let transfers = transfers.take();
            let pending = transfers.iter().flat_map(Transfers::pending).chain(&inbox.transfers);
            tickets.extend(pending.map(|transfer| transfer.ticket().clone()));
            self.pending_collectives.store(0, SeqCst);
            self.pending_transfers.store(0, SeqCst);
        }
        tickets.into_iter().for_each(|ticket| ticket.fail(error));
        self.doorbell.ring(Topics::LOCAL);
    }

    /// Refuses new work, gives what is pending `grace`, and stops. Says whether the group was well.
    pub fn close(&self, grace: Duration) -> bool {
        self.closing.store(true, SeqCst);
        let is_quiet = || !self.has_work() && !self.token.is_empty();
        self.drive_until(grace, || is_quiet() || self.failure.get().is_some());
        let was_well = !self.halted.load(Acquire);
        self.abort(destroyed());
        self.stop_worker();
        was_well
    }

    /// Lets go of the last of the shared memory.
    pub fn detach(&self) {
        self.doorbell.detach();
    }
}

fn destroyed() -> Error {
    Error::new(ErrorKind::Aborted, "the group was destroyed")
}

/// A bug must fail the group, not leave its waiters without a driver.
#[inline]
pub(super) fn contain_panic<R>(body: impl FnOnce() -> R) -> Result<R, Symptom> {
    rsccl_os::thread::contain_panic(body).map_err(Symptom::Known)
}
