use crate::watch::*;
use crate::{Buffer, DType, DeviceKind, Error, Kind, Op, Parts, Rank, Signature, Symptom};
use std::sync::Arc;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(10);
const LATENCY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    Stopped,
    /// Running, but on the far side of a partition.
    CutOff,
    Gone,
}

pub struct Node {
    pub monitor: HealthMonitor,
    pub journal: SharedJournal,
    pub elsewhere: Option<Elsewhere>,
    pub failure: Option<Error>,
    pub warnings: Vec<String>,
    pub blobs: Vec<(Rank, Blob)>,
    pub compared: usize,
    pub sent: usize,
    pub bytes_sent: usize,
    pub stack: Stack,
    pub status: Option<JobStatus>,
    naming: Arc<Naming>,
}

pub struct World {
    pub nodes: Vec<Node>,
    pub states: Vec<State>,
    time: Duration,
    /// From, to and what.
    in_flight: Vec<(Rank, Rank, Result<Message, Loss>)>,
}

struct View<'a> {
    time: Duration,
    journal: &'a SharedJournal,
    elsewhere: &'a Option<Elsewhere>,
    states: &'a [State],
    naming: &'a Naming,
    stack: &'a Stack,
    failure: &'a Option<Error>,
}

impl Environment for View<'_> {
    fn time(&self) -> Duration {
        self.time
    }

    fn now(&self) -> Now {
        Now { stamp: self.time.as_millis() as u64, seconds_per_tick: 1e-3 }
    }

    fn journal(&self) -> &SharedJournal {
        self.journal
    }

    fn elsewhere(&self) -> Option<Elsewhere> {
        self.elsewhere.clone()
    }

    fn stack(&self) -> Stack {
        self.stack.clone()
    }

    fn report(&self) -> Report {
        let (naming, journal, failure) = (self.naming, self.journal, self.failure.as_ref());
        let mut report = Report::of(&[GroupView { id: 1, naming, journal, failure }], self.now());
        report.stack = self.stack();
        report
    }

    fn probe(&self, rank: Rank) -> Silence {
        if self.states[rank] == State::Stopped { Silence::Frozen } else { Silence::Unreachable }
    }

    fn was_killed(&self, rank: Rank) -> bool {
        self.states[rank] == State::Gone
    }

    fn is_congested(&self, _: Rank) -> bool {
        false
    }

    fn location(&self, rank: Rank) -> String {
        format!("pid {rank}")
    }
}

pub fn naming(rank: Rank, size: usize) -> Arc<Naming> {
    Arc::new(Naming::new("g", rank, (0..size).collect()))
}

pub fn op(kind: Kind, count: usize) -> Op {
    let side = Parts::Whole(Buffer { addr: 64, count });
    Op { input: side.clone(), output: side, ..Op::new(kind, DType::F32) }
}

pub fn transfer(kind: Kind, peer: Rank, count: usize, tag: i32) -> Op {
    Op { peer: Some(peer), tag, ..op(kind, count) }
}

impl World {
    pub fn new(size: usize) -> Self {
        let node = |rank| Node {
            monitor: HealthMonitor::new(naming(rank, size), &[]),
            journal: SharedJournal::new(Journal::new(rank, size)),
            elsewhere: None,
            failure: None,
            warnings: Vec::new(),
            blobs: Vec::new(),
            compared: 0,
            sent: 0,
            bytes_sent: 0,
            stack: Stack::default(),
            status: None,
            naming: naming(rank, size),
        };
        let (nodes, states) = ((0..size).map(node).collect(), vec![State::Running; size]);
        let mut world = Self { nodes, states, time: Duration::ZERO, in_flight: Vec::new() };
        (0..size).for_each(|rank| world.drive(rank, |_, _| {}));
        world.pass(10);
        world.nodes.iter_mut().for_each(|node| (node.sent, node.bytes_sent) = (0, 0));
        world
    }

    pub fn running(&self) -> Vec<Rank> {
        (0..self.nodes.len()).filter(|&rank| self.states[rank] == State::Running).collect()
    }

    pub fn begin(&mut self, rank: Rank, device: DeviceKind, op: &Op) -> Ticket {
        self.nodes[rank].journal.lock().begin(device, op, TIMEOUT, self.time.as_millis() as u64)
    }

    pub fn end(&mut self, rank: Rank, ticket: Ticket) {
        self.nodes[rank].journal.lock().end(ticket, self.time.as_millis() as u64);
    }

    pub fn call(&mut self, rank: Rank, device: DeviceKind, op: &Op) {
        let ticket = self.begin(rank, device, op);
        self.end(rank, ticket);
    }

    pub fn time_out(&mut self, rank: Rank, device: DeviceKind, op: &Op) {
        let symptom = Symptom::stalled(device, Signature::of(op), TIMEOUT);
        self.drive(rank, |monitor, local| monitor.diagnose(symptom, local));
    }

    /// Puts the rank's main thread at `line` of the user's program, inside a library.
    pub fn stand_at(&mut self, rank: Rank, line: u32) {
        let frame = |file: &str, line| Frame { file: file.into(), line, function: "f".into() };
        let frames = vec![
            frame("/lib/python3.12/threading.py", 1),
            frame("train.py", line),
            frame("main.py", 2),
        ];
        self.nodes[rank].stack =
            Stack::new(vec![RawThread { is_main: true, holds_gil: false, frames }]);
    }

    /// Asks through `rank`, and gives the answer with the milliseconds that it took.
    pub fn status(&mut self, rank: Rank) -> (JobStatus, u32) {
        self.drive(rank, |monitor, local| monitor.survey(local));
        for milliseconds in 0..1100 {
            if let Some(status) = self.nodes[rank].status.take() {
                return (status, milliseconds);
            }
            self.pass(1);
        }
        panic!("no answer came");
    }

    pub fn leave(&mut self, rank: Rank) {
        self.drive(rank, |monitor, local| monitor.leave(local));
        self.kill(rank);
    }

    pub fn kill(&mut self, rank: Rank) {
        self.states[rank] = State::Gone;
        let links = self.nodes[rank].monitor.links();
        self.in_flight.extend(links.map(|peer| (rank, peer, Err(Loss::Closed))));
    }

    /// All ranks are suspended together.
    pub fn pause(&mut self, length: Duration) {
        self.time += length;
        for node in &self.nodes {
            node.journal.lock().note_pause(self.time.as_millis() as u64, length);
        }
    }

    pub fn pass(&mut self, milliseconds: u32) {
        for _ in 0..milliseconds {
            self.time += LATENCY;
            for (from, to, delivery) in std::mem::take(&mut self.in_flight) {
                let is_cut = |rank: Rank| self.states[rank] == State::CutOff;
                match (self.states[to], delivery) {
                    (State::Gone, Ok(_)) => self.in_flight.push((to, from, Err(Loss::Absent))),
                    (State::Gone | State::Stopped, _) => {}
                    _ if is_cut(from) != is_cut(to) => {}
                    (_, Ok(message)) => {
                        self.drive(to, |it, local| it.receive(from, message, local))
                    }
                    (_, Err(loss)) => self.drive(to, |it, local| it.lost(from, loss, local)),
                }
            }
            // Ranks tick out of step.
            let period = TICK.as_millis() as usize;
            for rank in (self.time.as_millis() as usize % period..self.nodes.len()).step_by(period)
            {
                if matches!(self.states[rank], State::Running | State::CutOff) {
                    self.drive(rank, |monitor, local| monitor.tick(local));
                }
            }
        }
    }

    /// Checks that every running rank has failed with all of `phrases`.
    #[track_caller]
    pub fn expect(&self, phrases: &[&str]) {
        for rank in self.running() {
            let error = self.nodes[rank].failure.as_ref();
            let says = |phrase| error.is_some_and(|error| error.message.contains(phrase));
            assert!(phrases.iter().all(says), "rank {rank} has {error:?}");
        }
    }

    #[track_caller]
    pub fn expect_calm(&self) {
        for (rank, node) in self.nodes.iter().enumerate() {
            assert_eq!((rank, &node.failure, &node.warnings), (rank, &None, &vec![]));
        }
    }

    pub fn drive(&mut self, rank: Rank, step: impl FnOnce(&mut HealthMonitor, &dyn Environment)) {
        let Node {
            monitor,
            journal,
            elsewhere,
            failure,
            warnings,
            blobs,
            compared,
            sent,
            bytes_sent,
            stack,
            status,
            naming,
        } = &mut self.nodes[rank];
        step(
            monitor,
            &View {
                time: self.time,
                journal,
                elsewhere,
                states: &self.states,
                naming,
                stack,
                failure,
            },
        );
        for action in monitor.actions() {
            match action {
                Action::Send(to, message) => {
                    *sent += 1;
                    *bytes_sent += postcard::to_stdvec(&message).unwrap().len();
                    self.in_flight.push((rank, to, Ok(message)));
                }
                Action::Fail(error) => assert_eq!(failure.replace(error), None),
                Action::Deliver(from, blob) => blobs.push((from, blob)),
                Action::Compared(_) => *compared += 1,
                Action::Warn(text) => warnings.push(text),
                Action::Status(found) => *status = Some(*found),
                Action::Close(_) | Action::Explain(_) | Action::WriteTrace => {}
            }
        }
    }
}
