//! NCCL with its rules: connecting blocks until all ranks have come, a communicator runs its calls
//! in the order of their launch, and a send ends only once it is received.

use super::driver::Process;
use super::kernels::reduce;
use super::memory::View;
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

/// What the ranks of one communicator share.
#[derive(Default)]
struct Wires {
    joined: AtomicUsize,
    messages: Mutex<HashMap<Route, VecDeque<Vec<u8>>>>,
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
        for &step in steps {
            let is_collective = !matches!(step, Step::Send { .. } | Step::Recv { .. });
            let mut give =
                |peer, from, bytes| plan.outgoing.push(((rank, peer, is_collective), from, bytes));
            let mut take = |peers: std::ops::Range<Rank>, to, bytes, reduce| {
                let routes = peers.map(|peer| (peer, rank, is_collective)).collect();
                plan.incoming.push(Incoming { routes, to, bytes, reduce });
            };
            match step {
                Step::Send { from, bytes, peer } => give(peer, from, bytes),
                Step::Recv { to, bytes, peer } => take(peer..peer + 1, to, bytes, None),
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

impl Nccl for Process {
    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        let wires = Box::into_raw(Box::<Wires>::default());
        id.0[..8].copy_from_slice(&(wires as usize).to_le_bytes());
        Ok(id)
    }

    fn connect(&self, id: UniqueId, rank: Rank, size: usize, _: &NcclConfig) -> Result<Comm> {
        // SAFETY: the id holds the address of wires that were leaked.
        let wires =
            unsafe { &*(usize::from_le_bytes(id.0[..8].try_into().unwrap()) as *const Wires) };
        wires.joined.fetch_add(1, Relaxed);
        poll_for(Duration::MAX, || {
            wires.joined.load(Relaxed) == size && !self.gpu.paused().held.contains("connect")
        });
        let mut world = self.gpu.paused();
        world.comms_made += 1;
        let (is_aborted, awaited) = Default::default();
        let last_launch = Event(world.handle());
        let made = Communicator { wires, rank, size, is_aborted, last_launch, awaited };
        Ok(Comm(Box::into_raw(Box::new(made)) as usize))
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
            [Step::Send { .. }] => Some("send"),
            [Step::Recv { .. }] => Some("recv"),
            _ => Some("group"),
        };
        let comm = communicator(comm);
        let plan = Arc::new(comm.plan(steps));
        let started = plan.clone();
        let mut commands = vec![
            Command::once(move |view| comm.start(&started, view)),
            Command::until(move |view| comm.has_finished(&plan, view)),
        ];
        commands.extend(name.map(|name| Command::EndUnless(name, &comm.is_aborted)));
        let mut world = self.gpu.paused();
        let is_eager = world.capture_id(self.rank, stream).is_none();
        if is_eager {
            world.wait(self.rank, stream, comm.last_launch);
        }
        world.push_call(self.rank, stream, commands);
        if is_eager {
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
        self.gpu.paused().destroyed += 1;
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<usize> {
        unimplemented!("nothing here allocates through NCCL")
    }

    fn free(&self, _: usize) -> Result<()> {
        unimplemented!("nothing here allocates through NCCL")
    }

    fn register(&self, _: Comm, _: usize, _: usize, _: bool) -> Result<Registration> {
        unimplemented!("nothing here registers")
    }

    fn deregister(&self, _: Comm, _: Registration) -> Result<()> {
        unimplemented!("nothing here registers")
    }
}
