//! A stand-in for the driver and NCCL: streams are queues that run until something holds them up.

use crate::kernels::Kernel;
use crate::pace::poll_for;
use crate::platform::*;
use parking_lot::{Mutex, MutexGuard};
use rsccl_core::{Error, ErrorKind, Rank, Result, Symptom};
use rsccl_nccl_sys::UniqueId;
use std::any::Any;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Copy)]
enum Command {
    Mark(usize),
    WaitFor(usize),
    Kernel(&'static str),
    Communicate(&'static str, Comm),
    Write(usize, u32),
}

#[derive(Default)]
pub struct World {
    /// Kernels and NCCL calls of these names do not finish. "connect" does not return, nor does
    /// "launch" until it is told to give up.
    pub held: HashSet<&'static str>,
    /// The names of those that have finished, in order.
    pub ran: Vec<&'static str>,
    /// How many threads are held in a launch.
    pub launching: usize,
    is_giving_up: bool,
    pub aborted: Vec<Comm>,
    pub destroyed: Vec<Comm>,
    pub nccl_error: Option<Symptom>,
    pub events_made: usize,
    pub is_capturing: bool,
    /// The events that were recorded in a capture.
    pub captured: HashSet<Event>,
    pub graph_tokens: Vec<Box<dyn Any + Send>>,
    graph: Vec<Command>,
    streams: BTreeMap<usize, VecDeque<Command>>,
    marks: HashMap<Event, usize>,
    reached: HashSet<usize>,
    words: &'static [AtomicU32],
    handles: usize,
}

impl World {
    fn handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    fn push(&mut self, stream: Stream, command: Command) {
        if self.is_capturing {
            self.graph.push(command);
        } else {
            self.streams.entry(stream.0).or_default().push_back(command);
        }
    }

    pub fn kernel(&mut self, stream: Stream, name: &'static str) {
        self.push(stream, Command::Kernel(name));
    }

    pub fn replay(&mut self, stream: Stream) {
        self.streams.entry(stream.0).or_default().extend(&self.graph);
    }

    fn try_run(&mut self, command: Command) -> bool {
        match command {
            Command::Mark(mark) => _ = self.reached.insert(mark),
            Command::WaitFor(mark) => return self.reached.contains(&mark),
            Command::Communicate(_, comm) if self.aborted.contains(&comm) => {}
            Command::Kernel(name) | Command::Communicate(name, _) => {
                if self.held.contains(name) {
                    return false;
                }
                self.ran.push(name);
            }
            Command::Write(addr, value) => {
                let word = self.words.iter().find(|word| word.as_ptr() as usize == addr);
                word.unwrap().store(value, Relaxed);
            }
        }
        true
    }

    fn run(&mut self) {
        let mut streams = std::mem::take(&mut self.streams);
        while streams.values_mut().any(|queue| {
            let ran = queue.front().is_some_and(|command| self.try_run(*command));
            ran && queue.pop_front().is_some()
        }) {}
        self.streams = streams;
    }
}

#[derive(Default)]
pub struct Fake(Mutex<World>);

impl Fake {
    /// The world, once the GPU has run all that it can.
    pub fn world(&self) -> MutexGuard<'_, World> {
        let mut world = self.0.lock();
        world.run();
        world
    }

    fn enqueue(&self, stream: Stream, command: Command) -> Result<()> {
        self.world().push(stream, command);
        Ok(())
    }
}

impl Cuda for Fake {
    fn enter(&self) -> Result<bool> {
        Ok(false)
    }

    fn leave(&self) {}

    fn ignore_captures(&self) {}

    fn reduces_fp8(&self) -> bool {
        true
    }

    fn info(&self) -> Result<GpuInfo> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn wait_for_word(&self, _: Stream, _: usize, _: i32) -> Result<()> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn allocate(&self, _: usize) -> Result<usize> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn free(&self, _: usize) -> Result<()> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn export(&self, _: usize) -> Result<Vec<u8>> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn import(&self, _: &[u8]) -> Result<usize> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn unmap(&self, _: usize) -> Result<()> {
        unimplemented!("the ranks here are on different hosts")
    }

    fn create_stream(&self, _: bool) -> Result<Stream> {
        Ok(Stream(1000 + self.world().handle()))
    }

    fn create_event(&self, _: bool) -> Result<Event> {
        let mut world = self.world();
        world.events_made += 1;
        Ok(Event(world.handle()))
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        let mut world = self.world();
        let mark = world.handle();
        world.marks.insert(event, mark);
        if world.is_capturing {
            world.captured.insert(event);
        }
        world.push(stream, Command::Mark(mark));
        Ok(())
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        let mark = self.world().marks[&event];
        self.enqueue(stream, Command::WaitFor(mark))
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        let world = self.world();
        // As in CUDA, an event that was never recorded counts as reached.
        Ok(world.marks.get(&event).is_none_or(|mark| world.reached.contains(mark)))
    }

    fn milliseconds_between(&self, _: Event, _: Event) -> Result<f32> {
        unimplemented!("nothing here is timed")
    }

    fn capture(&self, _: Stream) -> Result<Option<u64>> {
        Ok(self.world().is_capturing.then_some(1))
    }

    fn tie_to_graph(&self, _: Stream, token: Box<dyn Any + Send>) -> Result<()> {
        self.world().graph_tokens.push(token);
        Ok(())
    }

    fn shared_words(&self) -> Result<&'static [AtomicU32]> {
        let words = Vec::leak((0..64).map(|_| AtomicU32::new(0)).collect());
        self.world().words = words;
        Ok(words)
    }

    fn write_word(&self, stream: Stream, addr: usize, value: u32) -> Result<()> {
        self.enqueue(stream, Command::Write(addr, value))
    }

    fn copy(&self, stream: Stream, _: usize, _: usize, _: usize) -> Result<()> {
        self.enqueue(stream, Command::Kernel("copy"))
    }

    fn load(&self, _: Kernel) -> Result<()> {
        Ok(())
    }

    fn run(&self, stream: Stream, kernel: Kernel, _: *const ()) -> Result<()> {
        self.enqueue(stream, Command::Kernel(kernel.entry.to_str().unwrap()))
    }
}

impl Nccl for Fake {
    fn unique_id(&self) -> Result<UniqueId> {
        Ok(UniqueId([0; 128]))
    }

    fn connect(&self, _: UniqueId, _: Rank, _: usize, _: &NcclConfig) -> Result<Comm> {
        while self.world().held.contains("connect") {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Comm(self.world().handle()))
    }

    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()> {
        if self.world().held.contains("launch") {
            self.world().launching += 1;
            poll_for(Duration::MAX, || self.world().is_giving_up);
            std::thread::sleep(Duration::from_millis(50));
            self.world().launching -= 1;
            return Err(Error::new(ErrorKind::Aborted, "the launch gave up"));
        }
        let name = match steps {
            [] | [Step::Send { bytes: 1, .. }, Step::Recv { bytes: 1, .. }] => return Ok(()),
            [Step::AllReduce { .. }] => "all_reduce",
            [Step::AllGather { .. }] => "all_gather",
            [Step::Send { .. }] => "send",
            [Step::Recv { .. }] => "recv",
            _ => "group",
        };
        self.enqueue(stream, Command::Communicate(name, comm))
    }

    fn async_error(&self, _: Comm) -> Option<Symptom> {
        self.world().nccl_error.clone()
    }

    fn abort(&self, comm: Comm) -> Result<()> {
        let mut world = self.world();
        assert_eq!(world.launching, 0, "a communicator was freed under a call");
        world.aborted.push(comm);
        Ok(())
    }

    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()> {
        self.world().is_giving_up = true;
        wait_for_them();
        self.abort(comm)
    }

    fn destroy(&self, comm: Comm) -> Result<()> {
        self.world().destroyed.push(comm);
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<usize> {
        unimplemented!("nothing here allocates")
    }

    fn free(&self, _: usize) -> Result<()> {
        unimplemented!("nothing here allocates")
    }

    fn register(&self, _: Comm, _: usize, _: usize, _: bool) -> Result<Registration> {
        unimplemented!("nothing here registers")
    }

    fn deregister(&self, _: Comm, _: Registration) -> Result<()> {
        unimplemented!("nothing here registers")
    }
}
