//! The streams, events and graphs of all processes, and the order in which they run.

use super::memory::{Memory, View, bytes_of, floats};
use crate::sys::{Comm, Event, Stream};
use parking_lot::{Mutex, MutexGuard};
use rsccl_core::{Rank, Symptom};
use std::any::Any;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A fault that the stand-in acts out, as if the code above it had that fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    /// No stream waits for an event.
    MissingWait,
    /// Rank 0 frees its peer memory once it has launched a kernel on it.
    EarlyFree,
    /// A peer's memory is taken to start a little later than it does.
    WrongPeerOffset,
    /// An abort never reaches the GPU.
    LostAbort,
    /// Rank 0's first two calls trade places.
    SwappedOrder,
}

/// Says whether it has finished. It is tried again until it has.
pub type Action = Arc<dyn Fn(&mut View) -> bool + Send + Sync>;

#[derive(Clone)]
pub enum Command {
    Mark(usize),
    WaitFor(usize),
    /// In a graph: each replay waits for the event as it then stands, or records it.
    WaitOnReplay(Event),
    RecordOnReplay(Event),
    Act(Action),
    /// Ends the kernel of this name, unless a test holds it.
    End(&'static str),
    /// The same, but it is passed over once the flag is up.
    EndUnless(&'static str, &'static AtomicBool),
}

impl Command {
    pub fn once(act: impl Fn(&mut View) + Send + Sync + 'static) -> Self {
        Self::until(move |view| (act(view), true).1)
    }

    pub fn until(act: impl Fn(&mut View) -> bool + Send + Sync + 'static) -> Self {
        Self::Act(Arc::new(act))
    }
}

/// What a capture recorded. Dropping it destroys the graph.
#[derive(Default)]
pub struct Graph {
    id: u64,
    origin: usize,
    /// Each stream that took part, with its commands.
    branches: BTreeMap<usize, Vec<Command>>,
    marks: HashSet<usize>,
    pub tokens: Vec<Box<dyn Any + Send>>,
}

#[derive(Default)]
pub struct World {
    pub memory: Memory,
    pub planted: Option<Planted>,
    /// Kernels and NCCL calls of these names do not finish. "connect" does not return, nor do
    /// "launch" and "register" until they are told to give up.
    pub held: HashSet<&'static str>,
    /// Those that have finished, in order, with their process.
    ran: Vec<(Rank, &'static str)>,
    /// A stream that synchronises with the default one is capturing.
    pub blocks_default_stream: bool,
    pub events_made: usize,
    /// The events that were recorded in a capture.
    pub captured: HashSet<Event>,
    /// The communicators in whose launch a thread is held, and those that were told to give up.
    pub launching: HashSet<Comm>,
    pub giving_up: HashSet<Comm>,
    pub nccl_error: Option<Symptom>,
    /// How many communicators were made, aborted and destroyed, in all processes.
    pub comms_made: usize,
    /// How many of them by splitting, and the most roots that one had.
    pub comms_split: usize,
    pub most_roots: usize,
    pub aborted: usize,
    pub destroyed: usize,
    pub unmaps_begun: usize,
    streams: BTreeMap<(Rank, usize), VecDeque<Command>>,
    captures: HashMap<Rank, Graph>,
    marks: HashMap<Event, usize>,
    reached: HashSet<usize>,
    captured_marks: HashSet<usize>,
    put_aside: Option<Vec<Command>>,
    handles: usize,
    random: u64,
}

impl World {
    pub fn handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    pub fn capture(&mut self, process: Rank, stream: Stream) -> Option<&mut Graph> {
        self.captures.get_mut(&process).filter(|graph| graph.branches.contains_key(&stream.0))
    }

    pub fn capture_id(&mut self, process: Rank, stream: Stream) -> Option<u64> {
        self.capture(process, stream).map(|graph| graph.id)
    }

    pub fn push(&mut self, process: Rank, stream: Stream, commands: impl Into<Vec<Command>>) {
        match self.capture(process, stream) {
            Some(graph) => graph.branches.get_mut(&stream.0).unwrap().extend(commands.into()),
            None => self.streams.entry((process, stream.0)).or_default().extend(commands.into()),
        }
    }

    /// The same for a call that communicates.
    pub fn push_call(&mut self, process: Rank, stream: Stream, mut commands: Vec<Command>) {
        if process == 0 && self.planted == Some(Planted::SwappedOrder) {
            let Some(first) = self.put_aside.take() else { return self.put_aside = Some(commands) };
            self.planted = None;
            commands.extend(first);
        }
        self.push(process, stream, commands);
    }

    pub fn record(&mut self, process: Rank, event: Event, stream: Stream) {
        if stream == Stream::DEFAULT && self.blocks_default_stream {
            self.memory.faults.push("a use of the default stream broke a capture".into());
        }
        let mark = self.handle();
        self.marks.insert(event, mark);
        if let Some(graph) = self.capture(process, stream) {
            graph.marks.insert(mark);
            self.captured.insert(event);
            self.captured_marks.insert(mark);
        }
        self.push(process, stream, [Command::Mark(mark)]);
    }

    pub fn record_in_graph(&mut self, process: Rank, event: Event, stream: Stream) {
        let branches = &mut self.capture(process, stream).expect("it is capturing").branches;
        let is_earlier = |it: &Command| matches!(it, Command::RecordOnReplay(of) if *of == event);
        branches.values_mut().for_each(|commands| commands.retain(|it| !is_earlier(it)));
        self.push(process, stream, [Command::RecordOnReplay(event)]);
    }

    /// As in CUDA, waiting for an event of a capture draws the stream into it. False where CUDA
    /// refuses the wait, because it would cross the edge of a capture.
    pub fn wait(&mut self, process: Rank, stream: Stream, event: Event) -> bool {
        let Some(&mark) = self.marks.get(&event) else { return true };
        let own = self.captures.get_mut(&process).filter(|graph| graph.marks.contains(&mark));
        if let Some(graph) = own {
            graph.branches.entry(stream.0).or_default();
        } else if self.capture(process, stream).is_some() || self.captured_marks.contains(&mark) {
            return false;
        }
        self.push(process, stream, [Command::WaitFor(mark)]);
        true
    }

    /// As in CUDA, an event that was never recorded counts as reached.
    pub fn is_reached(&self, event: Event) -> bool {
        self.marks.get(&event).is_none_or(|mark| self.reached.contains(mark))
    }

    pub fn begin_capture(&mut self, process: Rank, stream: Stream) {
        let (id, branches) = (self.handle() as u64, [(stream.0, Vec::new())].into());
        self.captures.insert(process, Graph { id, origin: stream.0, branches, ..Graph::default() });
    }

    pub fn end_capture(&mut self, process: Rank) -> Graph {
        self.captures.remove(&process).expect("the process is capturing")
    }

    /// Each branch runs on a stream of its own, and with events of its own.
    pub fn replay(&mut self, process: Rank, graph: &Graph, stream: Stream) {
        let marks: HashMap<_, _> = graph.marks.iter().map(|mark| (*mark, self.handle())).collect();
        let (before, mut recorded) = (self.marks.clone(), Vec::new());
        for (&branch, commands) in &graph.branches {
            let stream = if branch == graph.origin { stream } else { Stream(1000 + self.handle()) };
            let renewed = commands.iter().map(|command| match command {
                Command::Mark(mark) => Command::Mark(marks[mark]),
                Command::WaitFor(mark) => Command::WaitFor(marks[mark]),
                Command::WaitOnReplay(event) => match before.get(event) {
                    Some(mark) => Command::WaitFor(*mark),
                    None => Command::once(|_| ()),
                },
                Command::RecordOnReplay(event) => {
                    recorded.push((*event, self.handle()));
                    Command::Mark(recorded[recorded.len() - 1].1)
                }
                other => other.clone(),
            });
            let renewed: Vec<_> = renewed.collect();
            self.push(process, stream, renewed);
        }
        self.marks.extend(recorded);
    }

    /// A kernel of the caller's that does nothing.
    pub fn kernel(&mut self, process: Rank, stream: Stream, name: &'static str) {
        self.push(process, stream, [Command::End(name)]);
    }

    /// A kernel of the caller's, called "produce", that writes `values`.
    pub fn produce(&mut self, process: Rank, stream: Stream, addr: usize, values: &[f32]) {
        let bytes = bytes_of(values);
        let write = Command::once(move |view| view.write(addr, &bytes));
        self.push(process, stream, [Command::End("produce"), write]);
    }

    pub fn floats(&mut self, process: Rank, addr: usize, count: usize) -> Vec<f32> {
        floats(&self.memory.read(process, addr, 4 * count))
    }

    pub fn ran(&self, process: Rank) -> Vec<&'static str> {
        self.ran.iter().filter(|(by, _)| *by == process).map(|(_, name)| *name).collect()
    }

    pub fn is_idle(&self, process: Rank) -> bool {
        self.streams.iter().all(|((of, _), queue)| *of != process || queue.is_empty())
    }

    pub fn drop_work(&mut self) {
        self.streams.clear();
    }

    /// Tries the first command of a stream, and says whether that changed anything.
    fn step(&mut self, process: Rank, queue: &mut VecDeque<Command>) -> bool {
        let mut view = View { memory: &mut self.memory, process, has_progressed: false };
        let has_finished = match &queue[0] {
            Command::Mark(mark) => self.reached.insert(*mark),
            Command::WaitFor(mark) => self.reached.contains(mark),
            Command::WaitOnReplay(_) | Command::RecordOnReplay(_) => {
                unreachable!("outside a graph")
            }
            Command::Act(act) => act(&mut view),
            Command::EndUnless(_, is_aborted) if is_aborted.load(Relaxed) => true,
            Command::End(name) | Command::EndUnless(name, _) => {
                let is_free = !self.held.contains(name);
                self.ran.extend(is_free.then_some((process, *name)));
                is_free
            }
        };
        has_finished && queue.pop_front().is_some() || view.has_progressed
    }

    fn run(&mut self) {
        let mut streams = std::mem::take(&mut self.streams);
        loop {
            let mut busy: Vec<_> = streams.iter_mut().filter(|(_, it)| !it.is_empty()).collect();
            self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1);
            let first = (self.random >> 33) as usize % busy.len().max(1);
            busy.rotate_left(first);
            if !busy.into_iter().any(|((process, _), queue)| self.step(*process, queue)) {
                break;
            }
        }
        self.streams = streams;
    }
}

pub struct StandIn(Mutex<World>);

impl StandIn {
    pub fn new(seed: u64, planted: Option<Planted>) -> &'static Self {
        Box::leak(Box::new(Self(Mutex::new(World { random: seed, planted, ..World::default() }))))
    }

    /// The world as it is, with all that was enqueued still to run.
    pub fn paused(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }

    /// The world, once the GPU has run all that it can.
    pub fn world(&self) -> MutexGuard<'_, World> {
        let mut world = self.paused();
        world.run();
        world
    }
}
