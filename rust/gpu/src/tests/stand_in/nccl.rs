//! NCCL with its rules: connecting blocks until all ranks have come, a communicator runs its calls
//! in the order of their launch, and a send ends only once it is received. The first transfer in each
//! direction blocks until the peer connects the same directions.

use super::driver::Process;
use super::kernels::reduce;
use super::memory::{Memory, View};
use super::world::{Command, Planted};
use crate::device::poll_for;
use crate::sys::{Comm, Event, Nccl, NcclConfig, Registration, Step, Stream};
use parking_lot::Mutex;
use rsccl_core::{Error, ErrorKind, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::UniqueId;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// From whom, to whom, and whether it is part of a collective.
type Route = (Rank, Rank, bool);

/// Whether a call connected sends, and receives.
type Directions = [bool; 2];

/// What the ranks of one communicator share.
#[derive(Default)]
struct Wires {
    joined: AtomicUsize,
    messages: Mutex<HashMap<Route, VecDeque<Vec<u8>>>>,
    /// For a rank and its peer, what each of its calls connected.
    connections: Mutex<HashMap<(Rank, Rank), Vec<Directions>>>,
    /// Each rank's colour in each split, and the wires of each split's colours.
    colors: Mutex<HashMap<Rank, Vec<Option<i32>>>>,
    children: Mutex<HashMap<(usize, i32), &'static Wires>>,
}

struct Communicator {
    wires: &'static Wires,
    rank: Rank,
    size: usize,
    is_aborted: AtomicBool,
    last_launch: Event,
    /// What the running call has yet to receive.
    awaited: Mutex<Vec<Incoming>>,
}

#[derive(Clone)]
struct Incoming {
    routes: Vec<Route>,
    to: usize,
    bytes: usize,
    reduce: Option<ReduceOp>,
}

#[derive(Default)]
struct Plan {
    /// Each with its address and size.
    outgoing: Vec<(Route, usize, usize)>,
    incoming: Vec<Incoming>,
}

fn communicator(comm: Comm) -> &'static Communicator {
    // SAFETY: the handle is the address of one that was leaked.
    unsafe { &*(comm.0 as *const Communicator) }
}

impl Communicator {
    fn plan(&self, steps: &[Step]) -> Plan {
        let (rank, all, mut plan) = (self.rank, 0..self.size, Plan::default());
        for step in steps.iter().flat_map(|step| step.unfold()) {
            let is_collective = !matches!(step, Step::Send { .. } | Step::Recv { .. });
            let mut give =
                |peer, from, bytes| plan.outgoing.push(((rank, peer, is_collective), from, bytes));
            let mut take = |peers: std::ops::Range<Rank>, to, bytes, reduce| {
                let routes = peers.map(|peer| (peer, rank, is_collective)).collect();
                plan.incoming.push(Incoming { routes, to, bytes, reduce });
            };
            match step {
                Step::Send { from, bytes, peer, .. } => give(peer, from, bytes),
                Step::Recv { to, bytes, peer, .. } => take(peer..peer + 1, to, bytes, None),
                Step::AllToAll { .. } => unreachable!("it is unfolded"),
                Step::Broadcast { from, to, bytes, root } => {
                    all.clone().filter(|_| rank == root).for_each(|peer| give(peer, from, bytes));
                    take(root..root + 1, to, bytes, None);
                }
                Step::AllGather { from, to, bytes } => all.clone().for_each(|peer| {
                    give(peer, from, bytes);
                    take(peer..peer + 1, to + peer * bytes, bytes, None);
                }),
                Step::Reduce { from, to, count, combine, root } => {
                    give(root, from, 4 * count);
                    if rank == root {
                        take(all.clone(), to, 4 * count, Some(combine.reduce));
                    }
                }
                Step::AllReduce { from, to, count, combine }
                | Step::ReduceScatter { from, to, count, combine } => {
                    let stride = if matches!(step, Step::AllReduce { .. }) { 0 } else { 4 * count };
                    all.clone().for_each(|peer| give(peer, from + peer * stride, 4 * count));
                    take(all.clone(), to, 4 * count, Some(combine.reduce));
                }
            }
        }
        plan
    }

    /// Says whether the peers came, and connected alike.
    fn connect_peers(&self, plan: &Plan, gives_up: impl Fn() -> bool) -> bool {
        let (rank, connections) = (self.rank, &self.wires.connections);
        let mut awaited = Vec::new();
        for peer in (0..self.size).filter(|peer| *peer != rank) {
            let sends = plan.outgoing.iter().any(|it| it.0 == (rank, peer, false));
            let receives = plan.incoming.iter().any(|it| it.routes[0] == (peer, rank, false));
            let mut connections = connections.lock();
            let made = connections.entry((rank, peer)).or_default();
            let new = [0, 1].map(|way| [sends, receives][way] && !made.iter().any(|it| it[way]));
            if new != [false; 2] {
                awaited.push((peer, made.len(), [new[1], new[0]]));
                made.push(new);
            }
        }
        awaited.into_iter().all(|(peer, index, mirrored)| {
            let theirs = || connections.lock().get(&(peer, rank))?.get(index).copied();
            poll_for(Duration::MAX, || theirs().is_some() || gives_up());
            theirs() == Some(mirrored)
        })
    }

    fn start(&self, plan: &Plan, view: &mut View) {
        for &(route, from, bytes) in plan.outgoing.iter().filter(|_| !self.is_aborted.load(Relaxed))
        {
            self.wires.messages.lock().entry(route).or_default().push_back(view.read(from, bytes));
        }
        *self.awaited.lock() = plan.incoming.clone();
    }

    /// Takes the messages that have come.
    fn receive(&self, view: &mut View) {
        let mut messages = self.wires.messages.lock();
        self.awaited.lock().retain(|incoming| {
            if incoming
                .routes
                .iter()
                .any(|route| messages.get(route).is_none_or(VecDeque::is_empty))
            {
                return true;
            }
            let mut take = |route| messages.get_mut(route).unwrap().pop_front().unwrap();
            let parts: Vec<_> = incoming.routes.iter().map(&mut take).collect();
            match incoming.reduce {
                _ if parts.iter().any(|part| part.len() != incoming.bytes) => {
                    view.memory.faults.push("ranks disagree about the size of an NCCL call".into());
                }
                Some(op) => view.write(incoming.to, &reduce(op, &parts)),
                None => view.write(incoming.to, &parts[0]),
            }
            view.has_progressed = true;
            false
        });
    }

    fn has_finished(&self, plan: &Plan, view: &mut View) -> bool {
        if self.is_aborted.load(Relaxed) {
            return true;
        }
        self.receive(view);
        let messages = self.wires.messages.lock();
        self.awaited.lock().is_empty() && plan.outgoing.iter().all(|it| messages[&it.0].is_empty())
    }
}

/// A capture registers shareable memory, and both ends of a transfer must be alike in that. This
/// takes the peers' calls to mirror this one.
fn mixes_memory(steps: &[Step], memory: &Memory) -> bool {
    let is_shareable = |step: &Step| match *step {
        Step::Send { from: addr, .. } | Step::Recv { to: addr, .. } => {
            Some(memory.shareable.contains(&memory.allocation_at(addr)))
        }
        _ => None,
    };
    steps.iter().filter_map(is_shareable).collect::<Vec<_>>().windows(2).any(|it| it[0] != it[1])
}

/// NCCL's search of a 72-GPU domain needs this much stack.
#[inline(never)]
fn search_topology() {
    std::hint::black_box(&mut [0_u8; 16 << 20]);
}

impl Process {
    fn join(&self, wires: &'static Wires, rank: Rank, size: usize) -> Comm {
        wires.joined.fetch_add(1, Relaxed);
        poll_for(Duration::MAX, || {
            wires.joined.load(Relaxed) == size && !self.gpu.paused().held.contains("connect")
        });
        let mut world = self.gpu.paused();
        world.comms_made += 1;
        let (is_aborted, awaited) = Default::default();
        let last_launch = Event(world.handle());
        let made = Communicator { wires, rank, size, is_aborted, last_launch, awaited };
        Comm(Box::into_raw(Box::new(made)) as usize)
    }
}

impl Nccl for Process {
    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        let wires = Box::into_raw(Box::<Wires>::default());
        id.0[..8].copy_from_slice(&(wires as usize).to_le_bytes());
        Ok(id)
    }

    fn version(&self) -> Result<i32> {
        Ok(22809)
    }

    fn connect(&self, ids: &[UniqueId], rank: Rank, size: usize, _: &NcclConfig) -> Result<Comm> {
        search_topology();
        let mut world = self.gpu.paused();
        world.most_roots = world.most_roots.max(ids.len());
        drop(world);
        let addr = usize::from_le_bytes(ids[ids.len() - 1].0[..8].try_into().unwrap());
        // SAFETY: the id holds the address of wires that were leaked.
        Ok(self.join(unsafe { &*(addr as *const Wires) }, rank, size))
    }

    fn split(&self, parent: Comm, place: Option<(i32, Rank)>, _: &NcclConfig) -> Result<Comm> {
        let Communicator { wires, rank, size, .. } = *communicator(parent);
        let turn = {
            let mut colors = wires.colors.lock();
            colors.entry(rank).or_default().push(place.map(|place| place.0));
            colors[&rank].len() - 1
        };
        let colors = || -> Vec<_> {
            wires.colors.lock().values().filter_map(|it| it.get(turn).copied()).collect()
        };
        let gives_up = || self.gpu.paused().giving_up.contains(&parent);
        poll_for(Duration::MAX, || colors().len() == size || gives_up());
        let Some((color, rank)) = place.filter(|_| !gives_up()) else { return Ok(Comm(0)) };
        let child = *wires
            .children
            .lock()
            .entry((turn, color))
            .or_insert_with(|| Box::leak(Box::default()));
        self.gpu.paused().comms_split += 1;
        Ok(self.join(child, rank, colors().iter().filter(|it| **it == Some(color)).count()))
    }

    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()> {
        if self.gpu.paused().held.contains("launch") {
            self.gpu.paused().launching.insert(comm);
            poll_for(Duration::MAX, || self.gpu.paused().giving_up.contains(&comm));
            std::thread::sleep(Duration::from_millis(50));
            self.gpu.paused().launching.remove(&comm);
            return Err(Error::new(ErrorKind::Aborted, "the launch gave up"));
        }
        let name = match steps {
            [Step::Send { bytes: 1, .. }, ..] => None,
            [Step::AllReduce { .. }] => Some("all_reduce"),
            [Step::AllGather { .. }] => Some("all_gather"),
            [Step::AllToAll { .. }] => Some("all_to_all"),
            [Step::Send { .. }] => Some("send"),
            [Step::Recv { .. }] => Some("recv"),
            _ => Some("group"),
        };
        let (gives_up, comm) =
            (move || self.gpu.paused().giving_up.contains(&comm), communicator(comm));
        let plan = Arc::new(comm.plan(steps));
        if !comm.connect_peers(&plan, gives_up) {
            return Err(Error::system(
                "connecting",
                "the peer did not connect the same directions",
            ));
        }
        let started = plan.clone();
        let mut commands = vec![
            Command::once(move |view| comm.start(&started, view)),
            Command::until(move |view| comm.has_finished(&plan, view)),
        ];
        commands.extend(name.map(|name| Command::EndUnless(name, &comm.is_aborted)));
        let mut world = self.gpu.paused();
        if world.capture_id(self.rank, stream).is_some() {
            assert!(!mixes_memory(steps, &world.memory), "a replay of this would hang");
            commands.insert(0, Command::WaitOnReplay(comm.last_launch));
            world.push(self.rank, stream, commands);
            world.record_in_graph(self.rank, comm.last_launch, stream);
        } else {
            world.wait(self.rank, stream, comm.last_launch);
            world.push_call(self.rank, stream, commands);
            world.record(self.rank, comm.last_launch, stream);
        }
        Ok(())
    }

    fn async_error(&self, _: Comm) -> Option<Symptom> {
        self.gpu.paused().nccl_error.clone()
    }

    fn abort(&self, comm: Comm) -> Result<()> {
        let mut world = self.gpu.paused();
        assert!(!world.launching.contains(&comm), "a communicator was freed under a call");
        communicator(comm).is_aborted.store(world.planted != Some(Planted::LostAbort), Relaxed);
        world.aborted += 1;
        Ok(())
    }

    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()> {
        self.gpu.paused().giving_up.insert(comm);
        wait_for_them();
        self.abort(comm)
    }

    fn destroy(&self, _: Comm) -> Result<()> {
        poll_for(Duration::MAX, || !self.gpu.paused().held.contains("destroy"));
        self.gpu.paused().destroyed += 1;
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<usize> {
        unimplemented!("nothing here allocates through NCCL")
    }

    fn free(&self, _: usize) -> Result<()> {
        unimplemented!("nothing here allocates through NCCL")
    }

    fn register(&self, comm: Comm, addr: usize, _: usize, symmetric: bool) -> Result<Registration> {
        if symmetric && self.gpu.paused().held.contains("register") {
            poll_for(Duration::MAX, || self.gpu.paused().giving_up.contains(&comm));
            return Err(Error::new(ErrorKind::Aborted, "the registration gave up"));
        }
        Ok(Registration { handle: addr, symmetric })
    }

    fn deregister(&self, _: Comm, _: Registration) -> Result<()> {
        unimplemented!("nothing here deregisters")
    }
}
