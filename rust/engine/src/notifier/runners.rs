//! The threads that run callbacks: one for each that may run, until it has been idle for a while.

use super::order::{Order, Place, Stage};
use super::queue::Queue;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rsccl_core::{Completion, Error, Interrupt, Result};
use rsccl_os::thread;
use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

const IDLE_LIFETIME: Duration = Duration::from_secs(1);
const INTERRUPT_PERIOD: Duration = Duration::from_millis(20);
/// A callback that sets up the next, for ever, must not starve its queue.
const DEEPEST: usize = 16;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// The callback that this thread is running, and whether its queue is strict.
    static CURRENT: RefCell<Option<(Place, bool)>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Notifier {
    state: Mutex<State>,
    has_jobs: Condvar,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    order: Order<(Job, bool)>,
    /// Threads that are about to look for a job.
    idle: usize,
    chores: usize,
    stopped: bool,
}

/// What [`Notifier::wait_at`] waits for. It opens once.
#[derive(Default)]
pub struct Gate {
    is_open: AtomicBool,
    paused: Mutex<Vec<Place>>,
}

impl Gate {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }
}

impl Notifier {
    #[inline]
    pub fn is_in_callback() -> bool {
        CURRENT.with_borrow(Option::is_some)
    }

    /// Runs `job` in its turn, once `work` has finished.
    pub fn post_after(&'static self, work: &Completion, queue: Queue, job: Job) {
        let parent = parent_for(queue);
        if parent.len() == 1 {
            return work.on_finish(move |_| self.post(parent[0], job, queue.is_strict));
        }
        // A callback's calls may be on several groups, which finish in no fixed order.
        let place = self.state.lock().order.reserve(&parent);
        work.on_finish(move |_| self.fill(&mut self.state.lock(), &place, job, queue.is_strict));
    }

    /// As [`post_after`](Self::post_after), but in `queue` itself even if a callback sets it up.
    pub fn post_aside(&'static self, work: &Completion, queue: Queue, job: Job) {
        work.on_finish(move |_| self.post(queue.number, job, queue.is_strict));
    }

    /// Whether a job that was posted now would run at once.
    pub fn is_clear(&self, queue: Queue) -> bool {
        self.state.lock().order.is_clear(&parent_for(queue))
    }

    /// Runs `job` now, as a callback that keeps no order with others, and waits for it.
    pub fn call(&'static self, job: impl FnOnce() + Send + 'static) {
        let (running, ended) = std::sync::mpsc::channel::<()>();
        self.post(Queue::new(false).number, Box::new(move || (job(), drop(running)).0), false);
        let _ = ended.recv();
    }

    /// Runs a job of the engine's own now. Exit waits only briefly for these.
    pub fn run_apart(&'static self, chore: Job) {
        let mut state = self.state.lock();
        if state.stopped {
            return std::mem::forget(chore);
        }
        let finish = move || {
            self.state.lock().chores -= 1;
            self.changed.notify_all();
        };
        match thread::spawn("notify", move || (chore(), finish()).0, move |_| finish()) {
            Ok(_) => state.chores += 1,
            Err(error) => tracing::error!("a failed group cannot be wound up: {error}"),
        }
    }

    pub fn open(&'static self, gate: &Gate) {
        let mut state = self.state.lock();
        gate.is_open.store(true, Release);
        gate.paused.lock().drain(..).for_each(|place| state.order.set(&place, Stage::Woken));
        self.dispatch(&mut state);
    }

    /// Waits for `gate` to open, and gives `false` if `limit` passes first. A callback lets later ones
    /// pass meanwhile, and has no `limit`.
    pub fn wait_at(
        &'static self,
        gate: &Gate,
        limit: Duration,
        interrupt: Interrupt,
    ) -> Result<bool> {
        let Some((place, _)) = CURRENT.with_borrow(Clone::clone) else {
            return self.wait_until(limit, interrupt, |it| gate.is_open() || it.stopped);
        };
        let mut state = self.state.lock();
        if !gate.is_open() {
            gate.paused.lock().push(place.clone());
            state.order.set(&place, Stage::Paused);
            self.dispatch(&mut state);
            self.changed
                .wait_while(&mut state, |it| it.order.stage(&place) != Some(Stage::Running));
        }
        Ok(true)
    }

    /// This thread has waited a while for other ranks. If it runs a callback whose order differs
    /// among the ranks, they may in turn be waiting for a later one, so those pass from now on.
    pub fn give_way(&'static self) {
        if let Some((place, false)) = CURRENT.with_borrow(Clone::clone) {
            let mut state = self.state.lock();
            state.order.set(&place, Stage::Paused);
            self.dispatch(&mut state);
        }
    }

    /// Waits for the callbacks so far, for at most `limit`, and says whether they have returned.
    pub fn drain(&self, limit: Duration, interrupt: Interrupt) -> Result<bool> {
        // A callback that exits the process cannot wait for itself.
        self.wait_until(limit, interrupt, |state| state.order.is_empty() || Self::is_in_callback())
    }

    /// Lets what is running finish, for at most `limit`. Later jobs never run and are never dropped.
    pub fn stop(&self, limit: Duration) {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |it| it.chores > 0 || !it.order.is_empty(), limit);
        state.stopped = true;
    }

    fn wait_until(
        &self,
        limit: Duration,
        interrupt: Interrupt,
        is_done: impl Fn(&State) -> bool,
    ) -> Result<bool> {
        let (start, mut state) = (Instant::now(), self.state.lock());
        loop {
            let slice = INTERRUPT_PERIOD.min(limit.saturating_sub(start.elapsed()));
            self.changed.wait_while_for(&mut state, |state| !is_done(state), slice);
            if is_done(&state) || start.elapsed() >= limit {
                return Ok(is_done(&state));
            }
            if MutexGuard::unlocked(&mut state, interrupt) {
                return Err(Error::interrupted());
            }
        }
    }

    fn post(&'static self, queue: u64, job: Job, is_strict: bool) {
        let mut state = self.state.lock();
        let place = state.order.reserve(&[queue]);
        self.fill(&mut state, &place, job, is_strict);
    }

    fn fill(&'static self, state: &mut State, place: &[u64], job: Job, is_strict: bool) {
        state.order.fill(place, (job, is_strict));
        self.dispatch(state);
    }

    /// Comes after every change of the order.
    fn dispatch(&'static self, state: &mut State) {
        while state.idle < state.order.ready.len() && !state.stopped {
            if let Err(error) = thread::spawn("notify", || self.serve(), drop) {
                tracing::error!("a callback has to wait: {error}");
                break;
            }
            state.idle += 1;
        }
        if !state.order.ready.is_empty() {
            self.has_jobs.notify_all();
        }
        self.changed.notify_all();
    }

    fn serve(&'static self) {
        let mut state = self.state.lock();
        loop {
            self.has_jobs.wait_while_for(&mut state, |it| it.order.ready.is_empty(), IDLE_LIFETIME);
            state.idle -= 1;
            let next = if state.stopped { None } else { state.order.ready.pop_front() };
            let Some((place, (job, is_strict))) = next else { return };
            CURRENT.set(Some((place.clone(), is_strict)));
            MutexGuard::unlocked(&mut state, || drop(thread::contain_panic(job)));
            CURRENT.set(None);
            state.idle += 1;
            state.order.set(&place, Stage::Returned);
            self.dispatch(&mut state);
        }
    }
}

/// Where a job goes that this thread sets up now. One that a callback sets up must not wait behind
/// that callback, which may be waiting for it.
fn parent_for(queue: Queue) -> Place {
    CURRENT.with_borrow(|current| match current {
        Some(_) if !queue.is_strict => Place::from_slice(&[Queue::new(false).number]),
        Some((place, _)) if place.len() <= DEEPEST => place.clone(),
        _ => Place::from_slice(&[queue.number]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rsccl_core::Done;
    use std::sync::{Arc, mpsc};

    const LIMIT: Duration = Duration::from_secs(30);

    fn post(notifier: &'static Notifier, queue: Queue, job: impl FnOnce() + Send + 'static) {
        let work = Completion::default();
        work.finish(Ok(Done::default()));
        notifier.post_after(&work, queue, Box::new(job));
    }

    fn fresh() -> (&'static Notifier, Queue) {
        (Box::leak(Box::default()), Queue::new(true))
    }

    #[test]
    fn jobs_run_in_order_even_after_one_has_panicked() {
        let ((notifier, queue), (ran, order)) = (fresh(), mpsc::channel());
        post(notifier, queue, || panic!("on purpose"));
        for index in 0..100 {
            let ran = ran.clone();
            post(notifier, queue, move || ran.send(index).unwrap());
        }
        assert_eq!(notifier.drain(LIMIT, &|| false), Ok(true));
        assert!(order.try_iter().eq(0..100));
    }

    #[test]
    fn a_job_may_wait_for_a_later_one() {
        let ((notifier, queue), gate) = (fresh(), Arc::new(Gate::default()));
        let theirs = gate.clone();
        post(notifier, queue, move || {
            assert!(notifier.wait_at(&theirs, LIMIT, &|| false).unwrap())
        });
        post(notifier, queue, move || notifier.open(&gate));
        assert_eq!(notifier.drain(LIMIT, &|| false), Ok(true));
    }

    #[test]
    fn an_endless_chain_starves_no_other_job() {
        fn again(notifier: &'static Notifier, queue: Queue, gate: Arc<Gate>) {
            if !gate.is_open() {
                post(notifier, queue, move || again(notifier, queue, gate));
            }
        }
        let ((notifier, queue), gate) = (fresh(), Arc::new(Gate::default()));
        again(notifier, queue, gate.clone());
        post(notifier, queue, move || notifier.open(&gate));
        assert_eq!(notifier.drain(LIMIT, &|| false), Ok(true));
    }
}
