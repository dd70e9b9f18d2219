//! Running collectives, one at a time.

use crate::fabric::{HostFabric, PollState};
use crate::poll::Effort;
use crate::ticket::Ticket;
use rsccl_core::schedule::{Fault, Schedule, Step};
use rsccl_core::{DeviceKind, Op, Signature, Symptom};
use rsccl_net::clock;
use std::pin::Pin;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// Whoever holds this has the group's turn to run a collective.
pub type Token = Box<Schedule<HostFabric>>;

/// Where the token lies between collectives. A lock would be a tenth of a small call's time.
#[derive(Default)]
pub struct TokenCell(AtomicPtr<Schedule<HostFabric>>);

impl TokenCell {
    #[inline]
    pub fn take(&self) -> Option<Token> {
        let token = self.0.swap(null_mut(), SeqCst);
        // SAFETY: the pointer came from a box, and the swap has made it this thread's alone.
        (!token.is_null()).then(|| unsafe { Box::from_raw(token) })
    }

    /// There is only one token, so the place is empty.
    #[inline]
    pub fn put(&self, token: Token) {
        self.0.store(Box::into_raw(token), SeqCst);
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(SeqCst).is_null()
    }
}

impl Drop for TokenCell {
    fn drop(&mut self) {
        self.take();
    }
}

/// A collective that waits for its turn.
pub struct Queued {
    pub op: Op,
    pub timeout: Duration,
    pub ticket: Ticket,
}

/// What a collective's future gives.
pub type Ended = (Token, Step);

#[inline]
pub async fn run_with(mut token: Token, op: &Op) -> Ended {
    let outcome = token.run(op).await;
    (token, outcome)
}

/// A collective that has the token, and that any driver may advance.
pub struct Running {
    future: Pin<Box<dyn Future<Output = Ended> + Send>>,
    clock: Clock,
    call: Signature,
    pub ticket: Ticket,
}

impl Running {
    pub fn start(token: Token, Queued { op, timeout, ticket }: Queued) -> Self {
        let call = Signature::of(&op);
        let future = Box::pin(async move { run_with(token, &op).await });
        Self { future, clock: Clock::new(timeout), call, ticket }
    }

    /// Takes over a collective that has begun on a caller's stack.
    ///
    /// # Safety
    /// `future` stays where it is, untouched, for as long as this exists.
    pub unsafe fn borrow<'a>(
        future: Pin<&'a mut (dyn Future<Output = Ended> + Send + 'a)>,
        clock: Clock,
        op: &Op,
        ticket: Ticket,
    ) -> Self {
        type Boxed<'a> = Pin<Box<dyn Future<Output = Ended> + Send + 'a>>;
        // SAFETY: only the lifetime changes, and the caller vouches for that.
        let future = unsafe { std::mem::transmute::<Boxed<'a>, Boxed<'static>>(Box::pin(future)) };
        Self { future, clock, call: Signature::of(op), ticket }
    }

    /// Must not be called again once it is ready.
    pub fn poll(&mut self, poll_state: &PollState, effort: Effort) -> Poll<Result<Token, Symptom>> {
        self.clock.poll(self.future.as_mut(), poll_state, effort).map(|(token, outcome)| {
            outcome.map(|()| token).map_err(|fault| self.clock.symptom(*fault, self.call))
        })
    }
}

/// A collective's time limit. It starts at the first thorough poll, at most a slice late, so that a
/// quick call never reads the time.
pub struct Clock {
    timeout: Duration,
    start: Option<Instant>,
}

impl Clock {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, start: None }
    }

    #[inline]
    pub fn poll<F: Future + ?Sized>(
        &mut self,
        future: Pin<&mut F>,
        poll_state: &PollState,
        effort: Effort,
    ) -> Poll<F::Output> {
        let before_sleep = effort == Effort::BeforeSleep;
        let mut waited = || clock::since(*self.start.get_or_insert_with(clock::now));
        poll_state.overdue.store(before_sleep && waited() >= self.timeout, Relaxed);
        poll_state.before_sleep.store(before_sleep, Relaxed);
        poll_state.moved.store(false, Relaxed);
        future.poll(&mut Context::from_waker(Waker::noop()))
    }

    #[cold]
    pub fn symptom(&self, fault: Fault, call: Signature) -> Symptom {
        match fault {
            Fault::Mismatch(error) => Symptom::Mismatch { call, error },
            Fault::LinkLost(peer, detail) => Symptom::LinkLost { peer: Some(peer), detail },
            Fault::Stalled(waiting_for) => {
                Symptom::Stalled { device: DeviceKind::Cpu, call, after: self.timeout, waiting_for }
            }
        }
    }
}
