//! Thousands of ranks in one thread, on a memory in which sums record how they were bracketed.

use super::*;
use crate::quantized::Conversion;
use crate::{DType, Op, Rank, ReduceOp};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

/// Small enough that a few hundred elements reach every branch.
pub const SMALL: Sizes = Sizes {
    one_round: 128,
    min_piece: 64,
    stream_above: 1024,
    halve_above: 64,
    network_piece: 128,
    scratch: 1024,
};
/// An element is a `u32`, and a partial result a `u64`.
pub const DTYPE: DType = DType::I32;
pub const REDUCE: ReduceOp = ReduceOp::Avg;

/// Commutative, like the addition of floats, and as far from associative as can be.
pub fn add(a: u32, b: u32) -> u32 {
    let mixed = a.wrapping_add(b).wrapping_mul(0x9e37_79b1);
    mixed ^ mixed >> 15
}

/// Changes every value, so that rounding twice shows.
pub fn round(sum: u32) -> u32 {
    sum.wrapping_add(0x5bd1_e995).rotate_left(7)
}

#[derive(Default)]
pub struct World {
    memory: Vec<u8>,
    notes: Vec<[(u64, RoundHeader); 2]>,
    streams: HashMap<(Rank, Rank), VecDeque<(Envelope, Span)>>,
    /// How many messages of each rank have yet to be received. Streams buffer nothing, which is
    /// the case most prone to deadlock.
    unsent: Vec<usize>,
    moves: u64,
    pub links: Vec<HashSet<Rank>>,
    pub network_bytes: usize,
    pub messages: usize,
}

impl World {
    pub fn allocate(&mut self, bytes: usize) -> usize {
        let addr = self.memory.len().max(1);
        self.memory.resize(addr + bytes, 0xee);
        addr
    }

    pub fn get(&self, addr: usize) -> u32 {
        u32::from_le_bytes(self.memory[addr..addr + 4].try_into().unwrap())
    }

    pub fn set(&mut self, addr: usize, value: u32) {
        self.memory[addr..addr + 4].copy_from_slice(&value.to_le_bytes());
    }

    fn copy(&mut self, to: usize, from: Span) {
        if from.len > 0 {
            assert!(to + from.len <= from.addr || from.addr + from.len <= to, "overlapping copy");
            self.memory.copy_within(from.addr..from.addr + from.len, to);
        }
    }
}

pub struct Simulated {
    world: Rc<RefCell<World>>,
    topology: Topology,
    awaited: Vec<(Rank, Envelope, usize)>,
}

impl Fabric for Simulated {
    fn copy(&mut self, to: usize, from: Span) {
        self.world.borrow_mut().copy(to, from);
    }

    fn store_word(&mut self, addr: usize, word: u64) {
        self.world.borrow_mut().memory[addr..addr + 8].copy_from_slice(&word.to_le_bytes());
    }

    fn load_word(&self, addr: usize) -> u64 {
        u64::from_le_bytes(self.world.borrow().memory[addr..addr + 8].try_into().unwrap())
    }

    fn reduce(
        &mut self,
        reduction: Reduction,
        count: usize,
        terms: impl Iterator<Item = Term>,
        form: Form,
        outputs: impl Iterator<Item = usize>,
    ) {
        let (terms, outputs): (Vec<_>, Vec<_>) = (terms.collect(), outputs.collect());
        let mut world = self.world.borrow_mut();
        for index in 0..count {
            let values = terms.iter().map(|t| world.get(t.addr + index * reduction.size(t.form)));
            let sum = values.reduce(add).unwrap();
            let value = if form == Form::Element { round(sum) } else { sum };
            for output in &outputs {
                world.set(output + index * reduction.size(form), value);
            }
        }
    }

    /// Only the moves of a quantized reduction are simulated.
    fn convert(&mut self, _: &Conversion) {}

    fn workspace(&mut self, bytes: usize) -> usize {
        self.world.borrow_mut().allocate(bytes)
    }

    fn publish(&mut self, round: u64, header: RoundHeader) {
        let mut world = self.world.borrow_mut();
        world.notes[self.topology.rank()][round as usize % 2] = (round, header);
        world.moves += 1;
    }

    fn poll_round(&mut self, round: u64) -> Poll<Step> {
        let world = self.world.borrow();
        let neighbours = self.topology.neighbours();
        let arrived = |&rank: &Rank| world.notes[rank][round as usize % 2].0 == round;
        let finished = neighbours.len() == 1 || neighbours.iter().all(arrived);
        if finished { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn header(&self, member: usize, round: u64) -> RoundHeader {
        self.world.borrow().notes[self.topology.neighbours()[member]][round as usize % 2].1
    }

    fn send(&mut self, peer: Rank, envelope: Envelope, addr: usize) {
        assert_ne!(self.topology.place(peer).0, self.topology.domain());
        let (rank, mut world) = (self.topology.rank(), self.world.borrow_mut());
        let span = Span { addr, len: envelope.bytes as usize };
        world.streams.entry((rank, peer)).or_default().push_back((envelope, span));
        world.unsent[rank] += 1;
        world.links[rank].insert(peer);
        world.network_bytes += span.len;
        world.messages += 1;
        world.moves += 1;
    }

    fn receive(&mut self, peer: Rank, envelope: Envelope, addr: usize) {
        self.awaited.push((peer, envelope, addr));
    }

    fn poll_messages(&mut self) -> Poll<Step> {
        let (rank, mut world) = (self.topology.rank(), self.world.borrow_mut());
        for (peer, expected, addr) in std::mem::take(&mut self.awaited) {
            let Some(stream) = world.streams.get_mut(&(peer, rank)) else {
                self.awaited.push((peer, expected, addr));
                continue;
            };
            let (envelope, span) = stream.pop_front().unwrap();
            if stream.is_empty() {
                world.streams.remove(&(peer, rank));
            }
            expected.check(rank, peer, envelope)?;
            world.copy(addr, span);
            world.unsent[peer] -= 1;
            world.moves += 1;
        }
        let finished = self.awaited.is_empty() && world.unsent[rank] == 0;
        if finished { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

pub struct Job {
    pub world: Rc<RefCell<World>>,
    pub topology: Topology,
    schedules: Vec<Schedule<Simulated>>,
}

impl Job {
    /// Rank `r` is on `hosts[r]`.
    pub fn new(hosts: &[usize], sizes: Sizes) -> Self {
        let topology = Topology::new(0, hosts.iter().map(Some));
        let mut world = World {
            notes: vec![Default::default(); hosts.len()],
            unsent: vec![0; hosts.len()],
            links: vec![HashSet::new(); hosts.len()],
            ..World::default()
        };
        let layouts: Vec<_> = (0..topology.domains())
            .map(|domain| {
                let members = topology.members(domain).len();
                let layout = Layout::new(1024 + 4096 * members, members, sizes).unwrap();
                let segments = (0..members).map(|_| world.allocate(layout.segment_bytes()));
                Layout { segments: segments.collect(), ..layout }
            })
            .collect();
        let world = Rc::new(RefCell::new(world));
        let schedules = (0..hosts.len()).map(|rank| {
            let topology = topology.seen_from(rank);
            let scratch = world.borrow_mut().allocate(Layout::SCRATCH_AREAS * sizes.scratch);
            let layout = Layout { scratch, ..layouts[topology.domain()].clone() };
            let fabric =
                Simulated { world: world.clone(), topology: topology.clone(), awaited: vec![] };
            Schedule::new(fabric, topology, layout)
        });
        Self { schedules: schedules.collect(), world, topology }
    }

    /// Runs each rank's operations, in an order that `seed` picks, until nothing moves any more.
    /// A rank that is left waiting has no outcome.
    pub fn run(&mut self, ops: &[Vec<Op>], mut seed: u32) -> Vec<Option<Step>> {
        type Task<'a> = (Rank, Pin<Box<dyn Future<Output = Step> + 'a>>);
        let mut tasks: Vec<Task> = Vec::new();
        for (rank, (schedule, ops)) in self.schedules.iter_mut().zip(ops).enumerate() {
            let task = async move {
                for op in ops {
                    schedule.run(op).await?;
                }
                Ok(())
            };
            tasks.push((rank, Box::pin(task)));
        }
        let mut outcomes = vec![None; ops.len()];
        let mut context = Context::from_waker(Waker::noop());
        loop {
            let moves = self.world.borrow().moves;
            for index in 1..tasks.len() {
                seed = add(seed, index as u32);
                tasks.swap(index, seed as usize % (index + 1));
            }
            tasks.retain_mut(|(rank, task)| match task.as_mut().poll(&mut context) {
                Poll::Ready(outcome) => outcomes[*rank].replace(outcome).is_some(),
                Poll::Pending => true,
            });
            if self.world.borrow().moves == moves {
                return outcomes;
            }
        }
    }
}
