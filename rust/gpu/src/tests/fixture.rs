//! A job of several ranks in one process, each with a transport on the stand-in.

use super::stand_in::{ControlLinks, Graph, Planted, Process, StandIn};
use crate::device::{Device, Devices, DiskCache, Kernels, poll_for};
use crate::{Config, Journal, Mode, Stream, Submission, Transport, Work};
use parking_lot::Mutex;
use rsccl_core::*;
use std::sync::Arc;
use std::time::Duration;

pub const CALLER: Stream = Stream(1);
pub const OTHER: Stream = Stream(2);
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Where the ranks are, which decides their links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Two ranks a host, over NCCL. Only here does nobody but rsccl use the GPUs.
    Hosts,
    /// One host with a GPU for each rank: NCCL, and peer memory for a call that asks.
    Gpus,
    /// One GPU in time slices: mailboxes.
    SharedGpu,
    /// One GPU under MPS: peer memory.
    Mps,
    /// Two ranks a host, who share its GPU. Only pairs can connect.
    SharedGpus,
}

pub const LAYOUTS: [Layout; 4] = [Layout::Hosts, Layout::Gpus, Layout::SharedGpu, Layout::Mps];

/// A journal that counts the operations which have begun and not ended well, and lists all.
#[derive(Default)]
struct Unfinished(Mutex<usize>, Mutex<Vec<Signature>>);

impl Supervisor for Unfinished {
    fn diagnose(&self, symptom: Symptom) -> Error {
        symptom.into_error()
    }
}

impl Journal for Unfinished {
    fn begin(&self, op: &Op, _: Duration) -> u64 {
        self.1.lock().push(Signature::of(op));
        *self.0.lock() += 1;
        0
    }

    fn end(&self, _: u64) {
        *self.0.lock() -= 1;
    }
}

pub struct Job {
    pub gpu: &'static StandIn,
    pub ranks: Vec<Member>,
}

/// One rank.
pub struct Member {
    pub rank: Rank,
    pub size: usize,
    /// Its rank in the whole job.
    process: Rank,
    /// The stream that its calls are made on.
    pub caller: Stream,
    pub gpu: &'static StandIn,
    pub transport: Arc<Transport>,
    unfinished: Arc<Unfinished>,
}

impl Job {
    pub fn new(layout: Layout, size: usize) -> Self {
        Self::with(layout, size, Config::default(), 0, None)
    }

    pub fn with(
        layout: Layout,
        size: usize,
        config: Config,
        seed: u64,
        planted: Option<Planted>,
    ) -> Self {
        let gpu = StandIn::new(seed, planted);
        let in_use = if layout == Layout::Hosts { Vec::new } else { || vec![0] };
        let process = |rank| {
            let uuid = match layout {
                Layout::Hosts | Layout::Gpus => rank as u128,
                Layout::SharedGpu | Layout::Mps => 0,
                Layout::SharedGpus => rank as u128 / 2,
            };
            let process = Process::new(gpu, rank, uuid, layout == Layout::Mps);
            let open = move |ordinal| {
                Ok(Device::new(
                    ordinal,
                    process,
                    process,
                    Kernels::new(process, process, DiskCache(None)),
                ))
            };
            let host = if matches!(layout, Layout::Hosts | Layout::SharedGpus) {
                rank as u32 / 2
            } else {
                0
            };
            (rank, host, &*Box::leak(Box::new(Devices::new(in_use, Box::new(open)))))
        };
        Self::of(gpu, (0..size).map(process).collect(), config)
    }

    /// Another group, of some of the same processes.
    pub fn subgroup(&self, ranks: &[Rank]) -> Self {
        let process = |&rank: &Rank| {
            let (me, group) = (&self.ranks[rank], &self.ranks[rank].transport.group);
            (me.process, group.hosts[rank], group.devices)
        };
        Self::of(self.gpu, ranks.iter().map(process).collect(), Config::default())
    }

    /// A group of the same processes, as if they were on `hosts`.
    pub fn on_hosts(&self, hosts: &[u32], config: Config) -> Self {
        let process = |(me, host): (&Member, &u32)| (me.process, *host, me.transport.group.devices);
        Self::of(self.gpu, self.ranks.iter().zip(hosts).map(process).collect(), config)
    }

    fn of(
        gpu: &'static StandIn,
        processes: Vec<(Rank, u32, &'static Devices)>,
        config: Config,
    ) -> Self {
        let (size, hosts) = (processes.len(), processes.iter().map(|it| it.1).collect::<Vec<_>>());
        let member = |(rank, control): (Rank, Arc<ControlLinks>)| {
            let (process, _, devices) = processes[rank];
            let roster =
                Roster { id: 1, secret: [0; 32], rank, hosts: hosts.clone(), peer_info: vec![] };
            let unfinished = Arc::<Unfinished>::default();
            let transport =
                Transport::on(devices, &roster, config.clone(), control, unfinished.clone());
            Member {
                rank,
                size,
                process,
                caller: CALLER,
                gpu,
                transport: transport.into(),
                unfinished,
            }
        };
        Self {
            gpu,
            ranks: ControlLinks::between(size).into_iter().enumerate().map(member).collect(),
        }
    }

    /// One rank, whose kernels and NCCL calls of the `held` names do not finish.
    pub fn alone(held: &[&'static str]) -> Member {
        let mut job = Self::new(Layout::Hosts, 1);
        job.gpu.paused().held.extend(held);
        job.ranks.remove(0)
    }

    /// Runs `act` for all ranks at once.
    pub fn each<T: Send>(&self, act: impl Fn(&Member) -> T + Sync) -> Vec<T> {
        std::thread::scope(|scope| {
            let threads: Vec<_> = self.ranks.iter().map(|me| scope.spawn(|| act(me))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Runs the GPU, and says what went wrong on it.
    pub fn finish(&self) -> Result<(), String> {
        poll_for(TIMEOUT, || self.gpu.world().memory.kernels_running == 0);
        let mut world = self.gpu.world();
        let stuck = self.ranks.iter().position(|me| !world.is_idle(me.process));
        // Or else freeing its memory would wait for ever.
        stuck.inspect(|_| world.drop_work());
        let stuck = stuck.map(|rank| format!("rank {rank} is stuck"));
        world.memory.faults.first().cloned().or(stuck).map_or(Ok(()), Err)
    }
}

impl Member {
    pub fn device(&self) -> &'static Device {
        self.transport.group.devices.open(0).unwrap()
    }

    /// Room for `count` floats.
    pub fn buffer(&self, count: usize) -> Buffer {
        Buffer { addr: self.gpu.paused().memory.allocate(self.process, 4 * count), count }
    }

    /// Has the caller's stream write `values` to `buffer`.
    pub fn fill(&self, buffer: Buffer, values: &[f32]) -> Buffer {
        self.gpu.paused().produce(self.process, self.caller, buffer.addr, values);
        buffer
    }

    pub fn tensor(&self, values: &[f32]) -> Buffer {
        self.fill(self.buffer(values.len()), values)
    }

    pub fn values(&self, buffer: Buffer) -> Vec<f32> {
        self.gpu.world().floats(self.process, buffer.addr, buffer.count)
    }

    pub fn with_call<T>(
        &self,
        mode: Mode,
        timeout: Duration,
        act: impl FnOnce(&Submission) -> T,
    ) -> T {
        let scratch = &|bytes| Ok(self.gpu.paused().memory.allocate(self.process, bytes));
        let (stream, interrupt) = (self.caller, &|| false);
        act(&Submission { device: 0, stream, mode, timed: false, timeout, scratch, interrupt })
    }

    pub fn try_submit(
        &self,
        ops: &[Op],
        mode: Mode,
        timeout: Duration,
    ) -> Result<Option<Arc<Work>>> {
        let mut ops = ops.to_vec();
        for op in &mut ops {
            op.validate(self.rank, self.size)?;
            if op.kind == Kind::AllReduce {
                op.placement = self.transport.placement(op);
            }
        }
        // SAFETY: the stand-in checks every address.
        self.with_call(mode, timeout, |call| unsafe { self.transport.submit(&ops, call) })
    }

    /// On the caller's stream.
    pub fn run(&self, op: Op) {
        self.try_submit(&[op], Mode::Inline, TIMEOUT).unwrap();
    }

    /// On the group's own stream.
    pub fn start(&self, op: Op) -> Arc<Work> {
        self.try_submit(&[op], Mode::Async, TIMEOUT).unwrap().unwrap()
    }

    /// An operation in place on four zeros.
    pub fn op(&self, kind: Kind, peer: Option<Rank>) -> Op {
        Op { peer, ..in_place(kind, self.buffer(4)) }
    }

    pub fn all_reduce(&self) {
        let work = self.try_submit(&[self.op(Kind::AllReduce, None)], Mode::Inline, TIMEOUT);
        assert!(work.unwrap().is_none());
    }

    pub fn capture(&self, calls: impl FnOnce()) -> Graph {
        self.gpu.paused().begin_capture(self.process, self.caller);
        calls();
        self.gpu.paused().end_capture(self.process)
    }

    pub fn replay(&self, graph: &Graph) {
        self.replay_on(self.caller, graph);
    }

    pub fn replay_on(&self, stream: Stream, graph: &Graph) {
        self.gpu.paused().replay(self.process, graph, stream);
    }

    pub fn kernel(&self, stream: Stream, name: &'static str) {
        self.gpu.paused().kernel(self.process, stream, name);
    }

    pub fn hold(&self, name: &'static str) {
        self.gpu.world().held.insert(name);
    }

    pub fn release(&self, name: &str) {
        self.gpu.world().held.remove(name);
    }

    pub fn ran(&self) -> Vec<&'static str> {
        self.gpu.world().ran(self.process)
    }

    /// What the other ranks would compare their calls with.
    pub fn signatures(&self) -> Vec<String> {
        self.unfinished.1.lock().iter().map(Signature::to_string).collect()
    }

    pub fn unfinished(&self) -> usize {
        *self.unfinished.0.lock()
    }
}

pub fn apart(kind: Kind, input: Buffer, output: Buffer) -> Op {
    Op { input: Parts::Whole(input), output: Parts::Whole(output), ..Op::new(kind, DType::F32) }
}

pub fn in_place(kind: Kind, buffer: Buffer) -> Op {
    apart(kind, buffer, buffer)
}

pub fn transfer(kind: Kind, buffer: Buffer, peer: Rank) -> Op {
    Op { peer: Some(peer), ..in_place(kind, buffer) }
}

/// An all-reduce in place that asks for an algorithm.
pub fn sum_by(algorithm: &str, buffer: Buffer) -> Op {
    Op { algorithm: AlgorithmName::new(algorithm), ..in_place(Kind::AllReduce, buffer) }
}
