//! The threads that move bytes between rings and sockets. They know nothing of calls, so it is all
//! one to them whether a device was told just now to write or is replaying a graph.
//!
//! A device cannot wake a thread, so a pump must look at its rings for as long as one may be written.

use super::pipe::{Direction, Pipe, Ring};
use super::{ConnectionManager, Network};
use crate::{Endpoint, Listener, Private};
use parking_lot::Mutex;
use rsccl_core::{Error, Rank, Result, Roster, Supervisor, Symptom};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a pump stays awake after it has moved something. The first has all small messages.
const FIRST_SPIN: Duration = Duration::from_micros(500);
const SPIN: Duration = Duration::from_micros(300);
/// So many lanes in a row share a thread, so that a short message wakes few.
const NEIGHBOURS: usize = 2;
const SHORTEST_NAP: Duration = Duration::from_micros(20);

/// Whether the device will use a lane's rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// Not before [`Pumps::wake`] is called.
    None,
    /// It may at any time.
    Possible,
    /// It has been told to.
    Pending,
}

/// The device's side of the rings.
pub trait Client: Supervisor {
    fn demand(&self, lane: usize) -> Demand;
}

/// The pipes between this rank and its peers. Those of one *lane* share a thread and an interface.
pub struct Pumps {
    networks: Vec<Network>,
    pumps: Arc<[Pump]>,
    threads: Mutex<Vec<Option<JoinHandle<()>>>>,
    client: Arc<dyn Client>,
}

struct Pump {
    /// Held while their rings are touched.
    pipes: Mutex<Vec<Pipe>>,
    waker: Private<OwnedFd>,
    is_asleep: AtomicBool,
    /// There is something new to look at.
    is_called: AtomicBool,
    is_stopped: AtomicBool,
}

impl Pumps {
    /// Each of `interfaces` is a listener with all ranks' endpoints there. Up to `threads` start as
    /// their lanes are first used.
    pub fn start(
        interfaces: Vec<(Listener, Vec<Endpoint>)>,
        roster: &Roster,
        threads: usize,
        client: Arc<dyn Client>,
    ) -> Result<Self> {
        let pumps = (0..threads).map(|_| Pump::new()).collect::<Result<Arc<[_]>>>()?;
        let threads = Mutex::new(pumps.iter().map(|_| None).collect());
        let mut all = Self { networks: Vec::new(), pumps, threads, client };
        for (listener, peers) in interfaces {
            let pumps = all.pumps.clone();
            let wake = move |_| pumps.iter().for_each(Pump::wake);
            all.networks.push(Network::start(listener, peers, roster, all.client.clone(), wake)?);
        }
        Ok(all)
    }

    /// Connects `ring` to the one that `peer` has for this rank under `number`.
    ///
    /// # Safety
    /// The ring outlives the pumps, and is given to them once.
    pub unsafe fn attach(
        &self,
        peer: Rank,
        number: u8,
        lane: usize,
        way: Direction,
        ring: Ring,
    ) -> Result<()> {
        let index = self.pump_of(lane);
        // SAFETY: the caller vouches for the ring.
        self.pumps[index].pipes.lock().push(unsafe { Pipe::new(peer, number, lane, way, ring) });
        self.pumps[index].wake();
        if let thread @ None = &mut self.threads.lock()[index] {
            let (pumps, client, told) =
                (self.pumps.clone(), self.client.clone(), self.client.clone());
            let connections: Vec<_> = self.networks.iter().map(Network::connections).collect();
            let spin = if index == 0 { FIRST_SPIN } else { SPIN };
            let run = move || pumps[index].run(&connections, &*client, spin);
            let fail = move |error| drop(told.diagnose(Symptom::Known(error)));
            *thread = Some(rsccl_os::thread::spawn("pump", run, fail)?);
        }
        Ok(())
    }

    /// Says that the demand for the first `lanes` has risen.
    pub fn wake(&self, lanes: usize) {
        self.pumps.iter().take(lanes.div_ceil(NEIGHBOURS)).for_each(Pump::wake);
    }

    /// Runs `act` while no ring is touched.
    pub fn while_paused<T>(&self, act: impl FnOnce() -> T) -> T {
        let _paused: Vec<_> = self.pumps.iter().map(|pump| pump.pipes.lock()).collect();
        act()
    }

    /// Why a pipe to or from `peer` has ended, if one has.
    pub fn end_of(&self, peer: Rank) -> Option<String> {
        self.pumps.iter().find_map(|pump| {
            pump.pipes.lock().iter().filter(|it| it.peer == peer).find_map(|it| it.end.clone())
        })
    }

    /// Ends the threads, without waiting for them.
    pub fn stop(&self) {
        for pump in self.pumps.iter() {
            pump.is_stopped.store(true, SeqCst);
            pump.wake();
        }
    }

    fn pump_of(&self, lane: usize) -> usize {
        lane / NEIGHBOURS % self.pumps.len()
    }
}

impl Drop for Pumps {
    fn drop(&mut self) {
        self.stop();
        self.threads.get_mut().drain(..).flatten().for_each(rsccl_os::thread::join);
        // Nothing is ever sent back on a pipe, so the kernel delivers the rest after it is closed.
        self.networks.drain(..).for_each(|network| network.close(Duration::ZERO));
    }
}

impl Pump {
    fn new() -> Result<Self> {
        let waker =
            Private::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let waker = waker.map_err(|cause| Error::system("starting the TCP transport", cause))?;
        let (pipes, is_asleep, is_called, is_stopped) = Default::default();
        Ok(Self { pipes, waker, is_asleep, is_called, is_stopped })
    }

    fn wake(&self) {
        self.is_called.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
        }
    }

    fn run(&self, connections: &[Arc<ConnectionManager>], client: &dyn Client, spin: Duration) {
        let (mut last_active, mut awaited, mut polled) = (Instant::now(), Vec::new(), Vec::new());
        while !self.is_stopped.load(SeqCst) {
            let mut is_active = self.is_called.swap(false, SeqCst);
            let (mut demand, mut is_congested) = (Demand::None, false);
            let mut pipes = self.pipes.lock();
            for (index, _) in awaited
                .drain(..)
                .zip(polled.drain(..))
                .filter(|it: &(usize, PollFd)| !it.1.revents().is_empty())
            {
                pipes[index].is_blocked = false;
            }
            for (index, pipe) in pipes.iter_mut().enumerate() {
                demand = demand.max(client.demand(pipe.lane));
                is_active |= pipe.advance(&connections[pipe.lane % connections.len()]);
                if let Some(socket) = pipe.awaited() {
                    let sends = pipe.direction == Direction::Out;
                    // SAFETY: a pipe keeps its socket, and none is removed while the thread runs.
                    let socket = unsafe { BorrowedFd::borrow_raw(socket.stream().as_raw_fd()) };
                    let event = if sends { PollFlags::OUT } else { PollFlags::IN };
                    polled.push(PollFd::from_borrowed_fd(socket, event));
                    awaited.push(index);
                    is_congested |= sends;
                }
            }
            drop(pipes);
            if is_active {
                last_active = Instant::now();
            }
            // Where the network is the limit, the sockets' buffers hold enough to bridge a nap.
            let idle = last_active.elapsed();
            if is_active || idle < spin && !is_congested {
                if !is_active {
                    std::thread::yield_now();
                }
                let _ = poll(&mut polled, Some(&Timespec::default()));
            } else {
                self.sleep(&mut polled, nap(demand, idle));
            }
        }
    }

    fn sleep<'a>(&'a self, sockets: &mut Vec<PollFd<'a>>, limit: Option<Duration>) {
        self.is_asleep.store(true, SeqCst);
        if !self.is_called.load(SeqCst) {
            sockets.push(PollFd::new(&self.waker, PollFlags::IN));
            let _ = poll(sockets, limit.and_then(|limit| limit.try_into().ok()).as_ref());
            if sockets.pop().is_some_and(|waker| !waker.revents().is_empty()) {
                let _ = rustix::io::read(&self.waker, &mut [0; 8]);
            }
        }
        self.is_asleep.store(false, SeqCst);
    }
}

/// It adds a small part to the wait that a message has had already.
fn nap(demand: Demand, idle: Duration) -> Option<Duration> {
    let longest = match demand {
        Demand::None => return None,
        Demand::Possible => Duration::from_millis(1),
        Demand::Pending => Duration::from_micros(200),
    };
    Some((idle / 8).clamp(SHORTEST_NAP, longest))
}
