//! Blocking calls, which run on the caller's thread when nothing is ahead of them.

use super::collectives::{Clock, Ended, Queued, Running, Token, run_with};
use super::engine::contain_panic;
use super::{Backoff, ProgressEngine, SLICE};
use crate::poll::Turn;
use crate::shm::Topics;
use crate::ticket::Ticket;
use rsccl_core::{Completion, Done, Error, Interrupt, Op, Outcome, Signature, Symptom};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Poll;
use std::time::Duration;

impl ProgressEngine {
    /// # Safety
    /// The buffers stay valid until this returns.
    #[inline]
    pub unsafe fn run(
        self: &Arc<Self>,
        ops: &[Op],
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Outcome {
        let has_transfers = ops.iter().any(|op| op.kind.is_point_to_point());
        let Some(token) = (!has_transfers).then(|| self.take_token()).flatten() else {
            // SAFETY: this waits until the work has finished.
            let work = unsafe { self.submit(ops.to_vec(), timeout) }?;
            return self.finish(&work, interrupt);
        };
        match contain_panic(|| self.run_here(token, ops, timeout, interrupt)) {
            Ok(Ok(())) => Ok(Done::default()),
            Ok(Err(symptom)) => Err(self.fail(symptom)),
            Err(symptom) => Err(self.fail(Some(symptom))),
        }
    }

    #[inline]
    fn take_token(&self) -> Option<Token> {
        let is_idle = self.pending_collectives.load(SeqCst) == 0 && !self.closing.load(Acquire);
        is_idle.then(|| self.token.take()).flatten()
    }

    #[inline]
    fn return_token(&self, token: Token) {
        self.token.put(token);
        if self.halted.load(SeqCst) {
            self.token.take();
        }
        if self.pending_collectives.load(SeqCst) > 0 || self.closing.load(SeqCst) {
            self.doorbell.ring(Topics::LOCAL);
        }
    }

    /// Fails without a symptom if the group was halted from elsewhere.
    #[inline]
    fn run_here(
        self: &Arc<Self>,
        mut token: Token,
        ops: &[Op],
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Result<(), Option<Symptom>> {
        for (index, op) in ops.iter().enumerate() {
            let mut future = pin!(run_with(token, op));
            let (mut clock, mut ended) = (Clock::new(timeout), None);
            let poll = |effort| {
                if self.halted.load(Acquire) {
                    return Turn::Finished;
                }
                match clock.poll(future.as_mut(), &self.poll_state, effort) {
                    Poll::Ready(outcome) => {
                        ended = Some(outcome);
                        Turn::Finished
                    }
                    Poll::Pending if self.poll_state.moved.load(Relaxed) => Turn::Moved,
                    Poll::Pending => Turn::Blocked,
                }
            };
            let limit = if interrupt.is_some() { SLICE } else { Duration::MAX };
            let topics = || Topics::COLLECTIVES | Topics::LOCAL;
            if !Backoff::of_caller().drive(&self.doorbell, limit, topics, poll) {
                return self.finish_in_queue(future, clock, &ops[index..], timeout, interrupt);
            }
            let (returned, step) = ended.ok_or(None)?;
            step.map_err(|fault| Some(clock.symptom(*fault, Signature::of(op))))?;
            token = returned;
        }
        self.return_token(token);
        Ok(())
    }

    /// Asking `interrupt` may take long, or make calls on this group. So first the rest of the call
    /// becomes submitted work, which any thread can advance. `future` is that of the first of `ops`.
    #[cold]
    fn finish_in_queue<'a>(
        self: &Arc<Self>,
        future: Pin<&'a mut (dyn Future<Output = Ended> + Send + 'a)>,
        clock: Clock,
        ops: &[Op],
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Result<(), Option<Symptom>> {
        let work = Arc::new(Completion::default());
        let ticket = Ticket::new(work.clone(), ops.len());
        let queued = |op: &Op| Queued { op: op.clone(), timeout, ticket: ticket.clone() };
        let rest = ops[1..].iter().map(queued).collect();
        // SAFETY: it is dropped before its ticket is finished, and this waits for that.
        let running = unsafe { Running::borrow(future, clock, &ops[0], ticket) };
        let is_done = self.adopt(running, rest) && self.finish(&work, interrupt).is_ok();
        if is_done { Ok(()) } else { Err(None) }
    }

    /// Returns only once `work` has finished, even after a panic.
    fn finish(&self, work: &Completion, interrupt: Option<Interrupt>) -> Outcome {
        work.mark_awaited();
        let is_done = || work.outcome().is_some();
        let wait_briefly = || {
            self.drive_until(SLICE, is_done);
            let is_running = !is_done() && !self.halted.load(Acquire);
            (is_running && interrupt.is_some_and(|it| it()))
                .then(|| Symptom::Known(Error::interrupted()))
        };
        loop {
            if let Some(symptom) = contain_panic(wait_briefly).unwrap_or_else(Some) {
                self.fail(Some(symptom));
            }
            if let Some(outcome) = work.outcome() {
                return outcome.clone();
            }
        }
    }

    /// Halts the group if it is still running, and waits for its error.
    #[cold]
    fn fail(&self, symptom: Option<Symptom>) -> Error {
        symptom.into_iter().for_each(|symptom| self.halt(symptom));
        loop {
            self.diagnose();
            let listening = self.doorbell.listen(Topics::LOCAL);
            match self.failure.get() {
                Some(error) => return error.clone(),
                None => listening.sleep(SLICE),
            }
        }
    }
}
