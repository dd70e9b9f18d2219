//! Blocking calls, which run on the caller's thread when nothing is ahead of them.

use super::collectives::{Clock, Token};
use super::engine::contain_panic;
use super::{Backoff, ProgressEngine, SLICE};
use crate::poll::Turn;
use crate::shm::Topics;
use rsccl_core::{Done, Error, Interrupt, Op, Outcome, Signature, Symptom};
use std::pin::pin;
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
        interrupt: Interrupt,
    ) -> Outcome {
        let has_transfers = ops.iter().any(|op| op.kind.is_point_to_point());
        let Some(mut token) = (!has_transfers).then(|| self.take_token()).flatten() else {
            // SAFETY: this waits until the work has finished.
            return unsafe { self.run_queued(ops, timeout, interrupt) };
        };
        let each =
            || ops.iter().try_for_each(|op| self.run_one(&mut token, op, timeout, interrupt));
        match contain_panic(each).unwrap_or_else(|symptom| Err(Some(symptom))) {
            Ok(()) => {
                self.return_token(token);
                Ok(Done::default())
            }
            Err(symptom) => Err(self.fail(symptom)),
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
    fn run_one(
        &self,
        token: &mut Token,
        op: &Op,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<(), Option<Symptom>> {
        let mut future = pin!(token.run(op));
        let (mut clock, mut backoff) = (Clock::new(timeout), Backoff::of_caller());
        let mut outcome = None;
        let mut poll = |effort| {
            if self.halted.load(Acquire) {
                return Turn::Finished;
            }
            match clock.poll(future.as_mut(), &self.poll_state, effort) {
                Poll::Ready(step) => {
                    outcome = Some(step);
                    Turn::Finished
                }
                Poll::Pending if self.poll_state.moved.load(Relaxed) => Turn::Moved,
                Poll::Pending => Turn::Blocked,
            }
        };
        let topics = || Topics::COLLECTIVES | Topics::LOCAL;
        while !backoff.drive(&self.doorbell, SLICE, topics, &mut poll) {
            if interrupt() {
                return Err(Some(Symptom::Known(Error::interrupted())));
            }
        }
        outcome.ok_or(None)?.map_err(|fault| Some(clock.symptom(*fault, Signature::of(op))))
    }

    /// # Safety
    /// The buffers stay valid until this returns.
    unsafe fn run_queued(
        self: &Arc<Self>,
        ops: &[Op],
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Outcome {
        // SAFETY: the loop ends only once the work has finished.
        let work = unsafe { self.submit(ops.to_vec(), timeout) }?;
        loop {
            self.drive_until(SLICE, || work.outcome().is_some());
            match work.outcome() {
                Some(outcome) => return outcome.clone(),
                None if !self.halted.load(Acquire) && interrupt() => {
                    self.fail(Some(Symptom::Known(Error::interrupted())));
                }
                None => {}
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
