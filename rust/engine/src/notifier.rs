//! Runs the callers' callbacks, which may block, away from the threads that move data.
//!
//! Callbacks often start collectives, so they run one at a time, in the order that their work
//! finished. They also wait for other callbacks, so there are two exceptions: one that was set up
//! by a callback gets a thread of its own, and a runner that blocks for long is replaced.

use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Duration;

const IDLE_LIFETIME: Duration = Duration::from_secs(1);
const BLOCKED_AFTER: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static IN_JOB: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Jobs {
    queue: VecDeque<Job>,
    started: u64,
    running: usize,
    /// The number of the thread that serves the queue, if there is one.
    runner: Option<u64>,
    runners_made: u64,
    has_standby: bool,
    stopped: bool,
}

#[derive(Default)]
pub struct Notifier {
    jobs: Mutex<Jobs>,
    changed: Condvar,
}

impl Notifier {
    pub fn is_in_job() -> bool {
        IN_JOB.get()
    }

    /// Runs `job` after those posted before it.
    pub fn post(&'static self, job: Job) {
        let mut jobs = self.jobs.lock();
        jobs.queue.push_back(job);
        if jobs.runner.is_none() {
            let number = jobs.appoint_runner();
            spawn(move || self.serve(number, self.jobs.lock()));
        } else if !jobs.has_standby && (jobs.running > 0 || jobs.queue.len() > 1) {
            jobs.has_standby = true;
            spawn(move || self.stand_by());
        }
        self.changed.notify_all();
    }

    /// Runs `job` now, beside the others.
    pub fn run_apart(&'static self, job: Job) {
        let mut jobs = self.jobs.lock();
        if jobs.stopped {
            return std::mem::forget(job);
        }
        jobs.running += 1;
        spawn(move || self.run(job, &mut self.jobs.lock()));
    }

    /// Lets the jobs so far finish, for at most `limit`. Later ones never run and are never dropped.
    pub fn stop(&self, limit: Duration) {
        let mut jobs = self.jobs.lock();
        let is_busy = |jobs: &mut Jobs| jobs.running > 0 || !jobs.queue.is_empty();
        self.changed.wait_while_for(&mut jobs, is_busy, limit);
        jobs.stopped = true;
    }

    fn serve(&self, number: u64, mut jobs: MutexGuard<Jobs>) {
        while jobs.runner == Some(number) && !jobs.stopped {
            if let Some(job) = jobs.queue.pop_front() {
                jobs.started += 1;
                jobs.running += 1;
                self.run(job, &mut jobs);
            } else if self.changed.wait_for(&mut jobs, IDLE_LIFETIME).timed_out()
                && jobs.queue.is_empty()
            {
                jobs.runner = None;
            }
        }
    }

    fn stand_by(&'static self) {
        let mut jobs = self.jobs.lock();
        while !jobs.queue.is_empty() && !jobs.stopped {
            let started = jobs.started;
            MutexGuard::unlocked(&mut jobs, || std::thread::sleep(BLOCKED_AFTER));
            if jobs.started == started && jobs.running > 0 {
                let number = jobs.appoint_runner();
                spawn(move || self.serve(number, self.jobs.lock()));
            }
        }
        jobs.has_standby = false;
    }

    /// Runs a job that is already counted as running.
    fn run(&self, job: Job, jobs: &mut MutexGuard<Jobs>) {
        IN_JOB.set(true);
        MutexGuard::unlocked(jobs, job);
        jobs.running -= 1;
        self.changed.notify_all();
    }
}

impl Jobs {
    fn appoint_runner(&mut self) -> u64 {
        self.runners_made += 1;
        *self.runner.insert(self.runners_made)
    }
}

fn spawn(run: impl FnOnce() + Send + 'static) {
    if let Err(error) = std::thread::Builder::new().name("rsccl-notify".into()).spawn(run) {
        tracing::error!("callbacks cannot run, because a thread did not start: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    const LIMIT: Duration = Duration::from_secs(30);

    fn notifier() -> &'static Notifier {
        Box::leak(Box::default())
    }

    #[test]
    fn jobs_run_in_order() {
        let (notifier, (ran, order)) = (notifier(), mpsc::channel());
        for index in 0..100 {
            let ran = ran.clone();
            notifier.post(Box::new(move || ran.send(index).unwrap()));
        }
        notifier.stop(LIMIT);
        assert!(order.try_iter().eq(0..100));
    }

    #[test]
    fn a_job_may_wait_for_a_later_one() {
        let (notifier, (signal, signalled), (finish, finished)) =
            (notifier(), mpsc::channel(), mpsc::channel());
        notifier.post(Box::new(move || finish.send(signalled.recv_timeout(LIMIT)).unwrap()));
        notifier.post(Box::new(move || signal.send(7).unwrap()));
        assert_eq!(finished.recv().unwrap(), Ok(7));
    }
}
