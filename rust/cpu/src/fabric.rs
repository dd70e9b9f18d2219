//! The fabric that schedules run on: real memory, real flags and real sockets.

use crate::prefetch;
use crate::reduce::{Isa, Job, convert};
use crate::shm::{Rounds, ShmDomain};
use crate::streaming;
use parking_lot::Mutex;
use rsccl_core::quantized::Conversion;
use rsccl_core::schedule::{
    Envelope, Fabric, Fault, Form, Reduction, RoundHeader, Span, Step, Term, Topology,
};
use rsccl_core::{DType, Rank, ReduceOp};
use rsccl_net::tcp::Messages;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

/// A schedule that never has to wait still pauses after this many bytes, so that its driver can
/// see an abort and attend to other work.
const BYTES_BETWEEN_PAUSES: usize = 1 << 20;

/// How a driver and the fabric talk, through the schedule's future that lies between them.
pub struct PollState {
    /// Set by the fabric when anything has advanced.
    pub moved: AtomicBool,
    /// The driver is about to sleep, and wants the doorbell rung when a socket is ready.
    pub before_sleep: AtomicBool,
    /// The deadline has passed: the fabric is to fail rather than wait.
    pub overdue: AtomicBool,
    /// Whom the fabric was waiting for when a driver last went to sleep.
    pub waiting_for: Mutex<Vec<Rank>>,
}

impl PollState {
    pub fn new(ranks: usize) -> Self {
        let (moved, before_sleep, overdue) = Default::default();
        Self { moved, before_sleep, overdue, waiting_for: Mutex::new(Vec::with_capacity(ranks)) }
    }

    /// The last look before a sleep has found `ranks` late.
    fn wait_for(&self, ranks: impl Iterator<Item = Rank>) -> Poll<Step> {
        let mut waiting_for = self.waiting_for.lock();
        waiting_for.clear();
        waiting_for.extend(ranks);
        match self.overdue.load(Relaxed) {
            true => Poll::Ready(Err(Box::new(Fault::Stalled(waiting_for.clone())))),
            false => Poll::Pending,
        }
    }
}

/// Trusts the addresses that it gets. They are those of operations that were handed to the
/// transport's unsafe methods, and those of the domain, which it keeps mapped.
pub struct HostFabric {
    domain: Arc<ShmDomain>,
    neighbours: Vec<Rank>,
    messages: Option<Messages>,
    poll_state: Arc<PollState>,
    isa: Isa,
    terms: Vec<Term>,
    outputs: Vec<usize>,
    workspace: Vec<u8>,
    since_pause: usize,
}

impl HostFabric {
    pub fn new(
        topology: &Topology,
        domain: Arc<ShmDomain>,
        messages: Option<Messages>,
        poll_state: Arc<PollState>,
    ) -> Self {
        let neighbours = topology.neighbours().to_vec();
        Self {
            messages,
            isa: Isa::best(),
            terms: Vec::with_capacity(neighbours.len() + 1),
            outputs: Vec::with_capacity(neighbours.len()),
            workspace: Vec::new(),
            since_pause: 0,
            domain,
            neighbours,
            poll_state,
        }
    }

    #[inline]
    fn is_due_to_pause(&mut self) -> bool {
        let due = self.since_pause > BYTES_BETWEEN_PAUSES;
        if due {
            self.since_pause = 0;
            self.poll_state.moved.store(true, Relaxed);
        }
        due
    }

    fn messages(&mut self) -> &mut Messages {
        self.messages.as_mut().expect("a group of several domains has a network")
    }

    #[cold]
    fn wait_for_round(&self, round: u64) -> Poll<Step> {
        let is_late = |&member: &usize| !self.domain.flag(member, round).is_at(round);
        let late = (0..self.neighbours.len()).filter(is_late).map(|m| self.neighbours[m]);
        self.poll_state.wait_for(late)
    }
}

impl Fabric for HostFabric {
    #[inline]
    fn copy(&mut self, to: usize, from: Span) {
        self.since_pause += from.len;
        // SAFETY: see `HostFabric`; schedules copy only between places that are apart.
        unsafe { streaming::copy_plainly(to, from) };
    }

    fn stream(&mut self, to: usize, from: Span) {
        self.since_pause += from.len;
        // SAFETY: as for `copy`.
        unsafe { streaming::copy(to, from) };
    }

    fn store_word(&mut self, addr: usize, word: u64) {
        // SAFETY: see `HostFabric`; the word is aligned and this rank's until the round ends.
        unsafe { (addr as *mut u64).write(word) };
    }

    fn load_word(&self, addr: usize) -> u64 {
        // SAFETY: as above.
        unsafe { (addr as *const u64).read() }
    }

    #[inline]
    fn reduce(
        &mut self,
        reduction: Reduction,
        count: usize,
        terms: impl Iterator<Item = Term>,
        form: Form,
        outputs: impl Iterator<Item = usize>,
    ) {
        self.terms.clear();
        self.terms.extend(terms);
        self.outputs.clear();
        self.outputs.extend(outputs);
        let Reduction { dtype, op, ranks } = reduction;
        let changes_nothing = ranks == 1 && op != ReduceOp::PreMulSum && dtype != DType::Bool;
        if changes_nothing && self.outputs == [self.terms[0].addr] {
            return;
        }
        self.since_pause += count * dtype.size() * self.terms.len();
        let job = Job { reduction, count, terms: &self.terms, form, outputs: &self.outputs };
        // SAFETY: see `HostFabric`; the instruction set was detected.
        unsafe { job.run(self.isa) };
    }

    fn convert(&mut self, conversion: &Conversion) {
        self.since_pause += conversion.count * conversion.dtype.size();
        // SAFETY: see `HostFabric`; the instruction set was detected.
        unsafe { convert(conversion, self.isa) };
    }

    fn workspace(&mut self, bytes: usize) -> usize {
        if bytes == 0 {
            self.workspace = Vec::new();
        }
        self.workspace.resize(bytes.max(self.workspace.len()), 0);
        self.workspace.as_mut_ptr() as usize
    }

    #[inline]
    fn publish(&mut self, round: u64, header: RoundHeader) {
        self.domain.flag(self.domain.me, round).publish(round, header);
    }

    #[inline]
    fn poll_round(&mut self, round: u64) -> Poll<Step> {
        if self.is_due_to_pause() {
            Poll::Pending
        } else if self.domain.has_finished(self.domain.me, round) {
            self.poll_state.moved.store(true, Relaxed);
            // Everyone is done with the next flag. Taking it back now saves waiting for it later.
            if self.neighbours.len() > 1 {
                prefetch::for_writing(self.domain.layout.header(self.domain.me, round + 1));
            }
            Poll::Ready(Ok(()))
        } else if self.poll_state.before_sleep.load(Relaxed) {
            self.wait_for_round(round)
        } else {
            Poll::Pending
        }
    }

    #[inline]
    fn header(&self, member: usize, round: u64) -> RoundHeader {
        self.domain.flag(member, round).header()
    }

    fn send(&mut self, peer: Rank, envelope: Envelope, addr: usize) {
        self.send_values(peer, envelope, addr, DType::U8);
    }

    fn send_values(&mut self, peer: Rank, envelope: Envelope, addr: usize, dtype: DType) {
        self.messages().send(peer, envelope, addr, dtype);
    }

    fn receive(&mut self, peer: Rank, envelope: Envelope, addr: usize) {
        self.messages().receive(peer, envelope, addr);
    }

    fn poll_messages(&mut self) -> Poll<Step> {
        if self.is_due_to_pause() {
            return Poll::Pending;
        }
        let before_sleep = self.poll_state.before_sleep.load(Relaxed);
        // SAFETY: see `HostFabric`.
        let moved = unsafe { self.messages().advance(before_sleep) }?;
        if moved > 0 {
            self.since_pause += moved;
            self.poll_state.moved.store(true, Relaxed);
        }
        if self.messages().is_idle() {
            Poll::Ready(Ok(()))
        } else if before_sleep {
            self.poll_state.wait_for(self.messages.iter().flat_map(Messages::waiting_for))
        } else {
            Poll::Pending
        }
    }
}
