//! The one control thread of a process. It runs while any group of two or more ranks exists, or any
//! group that has given out its handle.

use crate::failed_attempts::FailedAttempts;
use crate::failure::fail;
use crate::joiner::Joiner;
use crate::manager::{ConnectionManager, WAKER};
use crate::peer_info::MemberId;
use crate::process::{Health, Process};
use crate::record::REGISTRY;
use crate::runner::{Notice, Runner};
use crate::status_socket::{Identity, StatusSocket, StatusSource};
use crate::{clock, report, trace};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use parking_lot::{Condvar, Mutex};
use rsccl_core::watch::{Environment, HealthMonitor, JobStatus, TICK};
use rsccl_core::{Error, Result, Symptom};
use rsccl_os::{PerProcess, descriptor, thread};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long the last departure notices may take to arrive.
const LINGER: Duration = Duration::from_millis(500);
const TICKS_PER_HEALTH_CHECK: u64 = 4;
/// The connection manager counts its tokens up from zero.
const STATUS: Token = Token(usize::MAX);
/// Longer than any survey takes.
const LONGEST_SURVEY: Duration = Duration::from_secs(3);

pub struct ControlThread {
    shared: Arc<Shared>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    /// Signalled when a member that is joining has heard something.
    news: Condvar,
}

pub struct State {
    pub manager: ConnectionManager,
    pub joiners: HashMap<MemberId, Joiner>,
    pub runners: HashMap<MemberId, Runner>,
    pub notices: Vec<Notice>,
    pub failed_attempts: FailedAttempts,
    closing_since: Option<Instant>,
    /// How much of the process's pauses the journals know of.
    paused: Duration,
}

impl ControlThread {
    pub fn acquire() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<ControlThread>>> = PerProcess::new();
        let mut current = CURRENT.get().lock();
        let running = current.upgrade().filter(|it| it.thread.iter().all(|it| !it.is_finished()));
        let control = running.map_or_else(|| Self::start().map(Arc::new), Ok)?;
        *current = Arc::downgrade(&control);
        Ok(control)
    }

    fn start() -> Result<Self> {
        let failed = |cause| Error::system("starting the control thread", cause);
        let poll = descriptor::open(Poll::new).map_err(failed)?;
        let waker = descriptor::open(|| Waker::new(poll.registry(), WAKER)).map_err(failed)?;
        let registry = descriptor::open(|| poll.registry().try_clone()).map_err(failed)?;
        let state = State {
            manager: ConnectionManager::new(registry)?,
            joiners: HashMap::new(),
            runners: HashMap::new(),
            notices: Vec::new(),
            failed_attempts: FailedAttempts::default(),
            closing_since: None,
            paused: rsccl_net::clock::paused(),
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), news: Condvar::new() });
        let status = StatusSocket::bind().and_then(|socket| {
            poll.registry().register(
                &mut SourceFd(&socket.as_raw_fd()),
                STATUS,
                Interest::READABLE,
            )?;
            Ok(socket)
        });
        let status = status
            .inspect_err(|cause| tracing::info!("`rsccl status` cannot ask here: {cause}"))
            .ok();
        let (theirs, failing) = (shared.clone(), shared.clone());
        let on_panic = move |error| failing.fail_all(&error);
        let thread = thread::spawn("control", move || theirs.run(poll, status), on_panic)?;
        Ok(Self { shared, waker, thread: Some(thread) })
    }

    /// Makes a change on the caller's thread, and sends what follows from it before returning.
    pub fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.shared.with(change)
    }

    pub fn drive(&self, member: MemberId, step: impl FnOnce(&mut HealthMonitor, &dyn Environment)) {
        self.with(|State { manager, runners, notices, .. }| {
            if let Some(runner) = runners.get_mut(&member) {
                runner.drive(manager, notices, step);
            }
        });
    }

    /// Sleeps for at most `limit`, until `is_ready` holds for a member that is joining. Returns
    /// whether it does.
    pub fn wait(
        &self,
        member: MemberId,
        limit: Duration,
        is_ready: impl Fn(&Joiner) -> bool,
    ) -> bool {
        let must_wait =
            |state: &mut State| state.joiners.get(&member).is_some_and(|it| !is_ready(it));
        let mut state = self.shared.state.lock();
        self.shared.news.wait_while_for(&mut state, must_wait, limit);
        !must_wait(&mut state)
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.shared.state.lock().closing_since = Some(Instant::now());
        let _ = self.waker.wake();
        self.thread.take().into_iter().for_each(thread::join);
    }
}

impl Shared {
    fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        state.note_pause();
        let result = change(&mut state);
        state.settle();
        if !state.joiners.is_empty() {
            self.news.notify_all();
        }
        let notices = std::mem::take(&mut state.notices);
        drop(state);
        for notice in notices {
            match notice {
                Notice::Failure(record, error) => fail(&record, error),
                Notice::Warning(text) => tracing::warn!("{text}"),
                Notice::Stall => trace::WRITER.get().lock().request(),
            }
        }
        result
    }

    /// Fails every group, and tells their other ranks if the state that a panic left allows it.
    fn fail_all(&self, error: &Error) {
        let tell = |State { manager, runners, notices, .. }: &mut State| {
            for runner in runners.values_mut() {
                let symptom = Symptom::Known(error.clone());
                runner.drive(manager, notices, |monitor, local| monitor.diagnose(symptom, local));
            }
        };
        let _ = thread::contain_panic(|| self.with(tell));
        let records = REGISTRY.get().groups.lock().clone();
        records.iter().for_each(|record| fail(record, record.naming.own(error)));
    }

    fn run(self: Arc<Self>, mut poll: Poll, status: Option<StatusSocket>) {
        let mut events = Events::with_capacity(1024);
        let (mut next_tick, mut ticks) = (Instant::now() + TICK, 0);
        loop {
            let mut limit = next_tick.saturating_duration_since(Instant::now());
            let mut state = self.state.lock();
            if let Some(since) = state.closing_since {
                if state.manager.drain() || since.elapsed() > LINGER {
                    return;
                }
                // An acknowledgement is no event.
                limit = Duration::from_millis(1);
            }
            drop(state);
            // After a signal, and after being stopped, read what has come before judging anyone.
            if poll.poll(&mut events, Some(limit)).is_err() {
                continue;
            }
            if let Some(socket) =
                status.as_ref().filter(|_| events.iter().any(|it| it.token() == STATUS))
            {
                socket.accept(&self);
            }
            self.with(|state| {
                events.iter().for_each(|event| state.manager.ready(event.token()));
                if Instant::now() >= next_tick {
                    (next_tick, ticks) = (Instant::now() + TICK, ticks + 1);
                    state.settle();
                    state.tick(ticks % TICKS_PER_HEALTH_CHECK == 0);
                }
            });
        }
    }
}

impl StatusSource for Shared {
    fn identity(&self) -> Option<Identity> {
        let running =
            self.with(|state| state.widest().map(|member| state.runners[&member].identity()));
        running.or_else(|| {
            let naming = REGISTRY.get().set_ups.lock().first()?.naming.clone();
            let rank = naming.global(naming.rank);
            Some(Identity { job: None, size: naming.size(), rank, pids: vec![std::process::id()] })
        })
    }

    fn status(&self) -> Option<Arc<JobStatus>> {
        let (asker, answer) = mpsc::channel();
        let asked = self.with(|state| {
            let runner = state.runners.get_mut(&state.widest()?)?;
            runner.askers.push(asker);
            runner.drive(&mut state.manager, &mut state.notices, |it, local| it.survey(local));
            Some(())
        });
        if asked.is_some() {
            return answer.recv_timeout(LONGEST_SURVEY).ok();
        }
        let naming = REGISTRY.get().set_ups.lock().first()?.naming.clone();
        let process = format!("pid {} on {}", std::process::id(), rsccl_net::host_name());
        Some(Arc::new(JobStatus::of_one(&naming, report::report(), &process)))
    }
}

impl State {
    /// The group that stands for the job: the largest that has not failed, and of those the oldest.
    fn widest(&self) -> Option<MemberId> {
        let merit = |Runner { record, started, .. }: &Runner| {
            (record.failure().is_none(), record.naming.size(), Reverse(*started))
        };
        self.runners.iter().max_by_key(|(_, runner)| merit(runner)).map(|(member, _)| *member)
    }

    fn note_pause(&mut self) {
        let paused = rsccl_net::clock::paused();
        let length = paused - std::mem::replace(&mut self.paused, paused);
        if !length.is_zero() {
            for runner in self.runners.values() {
                runner.record.journal.lock().note_pause(clock::stamp(), length);
            }
        }
    }

    /// Hands out what has been received, and sends what has been said.
    fn settle(&mut self) {
        let Self { manager, joiners, runners, notices, failed_attempts, .. } = self;
        joiners.iter_mut().for_each(|(&member, joiner)| joiner.act(member, manager));
        for request in std::mem::take(&mut manager.requests) {
            failed_attempts.serve(request, joiners, manager);
        }
        while let Some(((member, peer), event)) = manager.events.pop_front() {
            if let Some(runner) = runners.get_mut(&member) {
                runner.handle(peer, event, manager, notices);
            } else if let Some(joiner) = joiners.get_mut(&member) {
                joiner.handle(peer, event);
                joiner.act(member, manager);
            } else if let Some((&member, joiner)) = joiners.iter_mut().find(|(_, joiner)| {
                joiner.probes.as_ref().is_some_and(|probes| probes.member == member)
            }) {
                joiner.handle_probe(peer, event);
                joiner.act(member, manager);
            }
        }
        manager.flush();
    }

    fn tick(&mut self, check_health: bool) {
        let Self { manager, runners, notices, .. } = self;
        let mut dead = HashMap::new();
        for runner in runners.values_mut() {
            if check_health {
                let is_dead = |it| {
                    *dead.entry(it).or_insert_with_key(|it| Process::health(it) == Health::Dead)
                };
                for (peer, event) in runner.dying(is_dead) {
                    runner.handle(peer, event, manager, notices);
                }
            }
            let is_asked = runner.record.is_asked.swap(false, Ordering::Relaxed);
            runner.drive(manager, notices, |monitor, local| {
                monitor.tick(local);
                if is_asked {
                    monitor.explain(local);
                }
            });
        }
        if check_health {
            manager.sweep();
        }
    }
}
