//! The one path that every operation takes.

use crate::epoch::Epoch;
use crate::group::Group;
use crate::method::Method;
use crate::process::{interrupt, interrupted};
use crate::timeouts::LONGEST;
use crate::work::{Progress, Stopwatch, Tickets, Work};
use rsccl_control::Ticket;
use rsccl_core::{AlgorithmName, DeviceKind, Error, ErrorKind, Kind, Op, Parts, Result, Signature};
use rsccl_gpu::{Mode, Stream};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Where a call's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In this process's own memory.
    Host,
    /// On a GPU, and ready once `stream` has run what it holds now.
    Gpu {
        /// The GPU's ordinal.
        device: i32,
        /// The caller's stream.
        stream: Stream,
    },
}

/// How to run a batch of operations.
pub struct Call<'a> {
    /// A barrier always meets on the CPU. Given a GPU, it first waits for that stream and for the
    /// group's collectives.
    pub place: Place,
    /// A blocking call is over on return: on the CPU it has run, and on a GPU it is on the stream.
    pub is_async: bool,
    /// Return [`Work`] even from a blocking call.
    pub wants_work: bool,
    /// In place of the group's.
    pub timeout: Option<Duration>,
    /// Gives that many bytes in `place`, which live as long as the operations' own buffers.
    pub scratch: &'a dyn Fn(usize) -> Result<usize>,
}

impl Group {
    /// Runs `ops`, at least one, as one call. A blocking call may return no [`Work`].
    ///
    /// # Safety
    /// The buffers are in `call.place` and aligned for their type. They stay valid, and nothing
    /// else writes them or reads the outputs, until the work has finished. The place's stream is
    /// live now, and whenever it is passed to [`Work::order_before`].
    #[inline]
    pub unsafe fn enqueue(&self, ops: &mut [Op], call: &Call) -> Result<Option<Work>> {
        let epoch = self.usable_epoch()?;
        let lasting = &epoch.lasting;
        let (rank, size) = (epoch.membership.rank, epoch.membership.global_ranks.len());
        let timeout = call.timeout.map_or_else(|| lasting.timeouts.current(), |t| t.min(LONGEST));
        for op in ops.iter_mut() {
            op.validate(rank, size)?;
            epoch.check_method(op, size, call.place != Place::Host)?;
            let may_be_shared = op.kind == Kind::AllReduce && call.place != Place::Host;
            op.placement = if may_be_shared { epoch.gpu.placement(op) } else { 0 };
            if op.clobbers_input(rank, size) {
                // SAFETY: the caller vouches for the input and the scratch space.
                unsafe { epoch.copy_input(op, call) }?;
            }
        }
        let first = ops.first().ok_or_else(|| Error::invalid("the batch has no operation"))?;
        if ops.len() > 1 && ops.iter().any(|op| op.kind == Kind::Barrier) {
            return Err(Error::invalid("a barrier cannot share a batch with other operations"));
        }
        let is_timed = lasting.is_timed.load(Relaxed);
        let wants_work = call.wants_work || is_timed || lasting.timeouts.has_unclaimed();

        let mut gpu_call = epoch.gpu_call(call, timeout);
        if let Some(gpu_call) = gpu_call.take_if(|_| first.kind == Kind::Barrier) {
            epoch.gpu.drain(&gpu_call).map_err(|error| epoch.note_interrupt(error))?;
            epoch.compare_all(first, timeout)?;
        }
        // SAFETY: the operations are valid, and the caller vouches for their buffers.
        let progress = unsafe {
            match gpu_call {
                Some(gpu_call) => epoch.submit_to_gpu(ops, gpu_call, wants_work),
                None if call.is_async || wants_work => epoch.submit_to_cpu(ops, timeout).map(Some),
                None => epoch.run_on_cpu(ops, timeout).map(|()| None),
            }
        }?;
        ops.iter().for_each(|op| epoch.process.count(op.kind));
        let is_collective = !first.kind.is_point_to_point();
        let sequence = lasting.collectives.fetch_add(is_collective.into(), Relaxed);

        let Some(progress) = progress else { return Ok(None) };
        let sequence = sequence + u64::from(is_collective);
        let work = Work::new(epoch.clone(), progress, Signature::of(first), sequence, timeout);
        if let Some(claim) = lasting.timeouts.claim() {
            let lasting = lasting.clone();
            work.completion().on_finish(move |_| lasting.timeouts.release(claim));
        }
        if !call.is_async && (work.is_on_host() || lasting.policy.blocking_wait) {
            work.wait(None)?;
        }
        Ok(Some(work))
    }
}

impl Epoch {
    /// Refuses what the call's method cannot serve, or else gives it the group's.
    #[inline]
    fn check_method(&self, op: &mut Op, size: usize, on_gpu: bool) -> Result<()> {
        let (asked, lasting) = (Method::of(op), &self.lasting);
        if op.epilogue.is_some() && !on_gpu {
            return Err(op.refusal("a norm", "it is for CUDA tensors"));
        }
        if asked == Method::default() {
            let usual = Method { algorithm: lasting.algorithm, ..asked };
            if usual.algorithm != AlgorithmName::AUTO
                && !(op.kind.is_point_to_point()
                    || op.kind == Kind::Barrier
                    || op.epilogue.is_some())
                && usual.objection(op, size, on_gpu).is_none()
            {
                (op.algorithm, op.is_default_algorithm) = (usual.algorithm, true);
            }
            return Ok(());
        }
        let varies = lasting.config.deterministic && !asked.is_deterministic();
        let objection = varies.then_some("the group is deterministic, and it is not");
        match objection.or_else(|| asked.objection(op, size, on_gpu)) {
            Some(reason) => Err(op.refusal(asked, reason)),
            None => Ok(()),
        }
    }

    #[inline]
    fn gpu_call<'a>(
        &self,
        call: &Call<'a>,
        timeout: Duration,
    ) -> Option<rsccl_gpu::Submission<'a>> {
        let Place::Gpu { device, stream } = call.place else { return None };
        let mode = if call.is_async { Mode::Async } else { Mode::Inline };
        let (timed, scratch, interrupt) =
            (self.lasting.is_timed.load(Relaxed), call.scratch, &interrupted);
        Some(rsccl_gpu::Submission { device, stream, mode, timed, timeout, scratch, interrupt })
    }

    #[inline]
    unsafe fn submit_to_gpu(
        self: &Arc<Self>,
        ops: &[Op],
        mut call: rsccl_gpu::Submission,
        wants_work: bool,
    ) -> Result<Option<Progress>> {
        if !self.is_watched.load(Relaxed) && !self.is_watched.swap(true, Relaxed) {
            self.process.watchdog.watch(Arc::downgrade(self) as _)?;
        }
        if call.mode == Mode::Inline && (wants_work || self.lasting.policy.blocking_wait) {
            call.mode = Mode::InlineWithWork;
        }
        // SAFETY: as for `Group::enqueue`.
        let work = unsafe { self.gpu.submit(ops, &call) }?;
        Ok(work.map(|work| Progress::Gpu(work, call.stream, self.scope_of(ops))))
    }

    #[inline]
    fn begin(&self, ops: &[Op], timeout: Duration) -> SmallVec<[Ticket; 2]> {
        ops.iter().map(|op| self.member.begin(DeviceKind::Cpu, op, timeout)).collect()
    }

    #[inline]
    pub(crate) unsafe fn run_on_cpu(&self, ops: &[Op], timeout: Duration) -> Result<()> {
        // Most calls are one operation, and for a small one even an inline vector shows.
        let first = self.member.begin(DeviceKind::Cpu, &ops[0], timeout);
        let rest = (ops.len() > 1).then(|| self.begin(&ops[1..], timeout));
        // SAFETY: as for `Group::enqueue`.
        unsafe { self.cpu.run(ops, timeout, interrupt()) }?;
        self.member.end(first);
        if let Some(rest) = rest {
            rest.into_iter().for_each(|ticket| self.member.end(ticket));
        }
        Ok(())
    }

    unsafe fn submit_to_cpu(&self, ops: &[Op], timeout: Duration) -> Result<Progress> {
        let stopwatch = self.lasting.is_timed.load(Relaxed).then(|| Arc::new(Stopwatch::start()));
        let running = stopwatch.clone();
        let member = self.member.clone();
        let tickets: Tickets = ops.iter().map(|op| member.begin_async(op, timeout)).collect();
        let transfers = ops.iter().zip(&tickets).filter(|(op, _)| op.kind.is_point_to_point());
        let transfers = transfers.map(|(_, ticket)| *ticket).collect();
        // SAFETY: as for `Group::enqueue`.
        let completion = unsafe { self.cpu.submit(ops.to_vec(), timeout) }?;
        completion.on_finish(move |outcome| {
            if let Some(stopwatch) = running {
                stopwatch.stop();
            }
            if outcome.is_ok() {
                tickets.into_iter().for_each(|ticket| member.end(ticket));
            }
        });
        Ok(Progress::Host { completion, stopwatch, transfers })
    }

    /// Points `op` at a copy of its input.
    #[cold]
    unsafe fn copy_input(&self, op: &mut Op, call: &Call) -> Result<()> {
        op.placement = 0;
        let mut to = (call.scratch)(op.input.count() * op.dtype.size())?;
        let parts = match &mut op.input {
            Parts::Whole(buffer) => std::slice::from_mut(buffer),
            Parts::PerRank(buffers) => buffers,
        };
        for part in parts.iter_mut().filter(|part| part.count > 0) {
            let (from, bytes) = (std::mem::replace(&mut part.addr, to), part.bytes(op.dtype));
            // SAFETY: the scratch space is fresh and has room for all parts.
            unsafe {
                match self.gpu_call(call, Duration::ZERO) {
                    Some(gpu_call) => self.gpu.copy(&gpu_call, from, to, bytes)?,
                    None => (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes),
                }
            }
            to += bytes;
        }
        Ok(())
    }

    /// An interrupted wait fails the group: its other ranks expect the call to go on.
    pub fn note_interrupt(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Interrupted { self.give_up(error) } else { error }
    }
}
