//! One process's driver.

use super::memory::View;
use super::world::{Command, Planted, StandIn};
use super::{emulator, kernels, tcp_kernels};
use crate::device::poll_for;
use crate::sys::{
    Compiler, Cuda, Event, Function, GpuInfo, GraphRecord, Grid, LoadedModule, Stream,
};
use parking_lot::Mutex;
use rsccl_core::{Error, Rank, Result};
use std::any::Any;
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub struct Process {
    pub gpu: &'static StandIn,
    pub rank: Rank,
    info: GpuInfo,
    /// The entry of each function that was loaded, and the source of its module.
    functions: Mutex<Vec<(&'static str, usize)>>,
    modules: Mutex<Vec<String>>,
    /// What it last allocated for its peers to map.
    shared: Mutex<Option<usize>>,
}

impl Process {
    /// Processes with the same `uuid` share a GPU.
    pub fn new(gpu: &'static StandIn, rank: Rank, uuid: u128, under_mps: bool) -> &'static Self {
        let info = GpuInfo {
            name: "stand-in".into(),
            uuid,
            multiprocessors: 16,
            under_mps,
            ..GpuInfo::default()
        };
        let (functions, modules, shared) = Default::default();
        Box::leak(Box::new(Self { gpu, rank, info, functions, modules, shared }))
    }

    fn enqueue(&self, stream: Stream, command: Command) -> Result<()> {
        self.gpu.paused().push(self.rank, stream, [command]);
        Ok(())
    }

    fn has(&self, fault: Planted) -> bool {
        self.gpu.paused().planted == Some(fault)
    }
}

impl Compiler for Process {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, _: &str, source: &str, _: i32) -> Result<Vec<u8>> {
        assert!(source.contains("kDType = DType::F32"), "the models take only float32");
        Ok(source.into())
    }
}

impl Cuda for Process {
    fn enter(&self) -> Result<bool> {
        Ok(false)
    }

    fn leave(&self) {}

    fn ignore_captures(&self) {}

    fn capability(&self) -> i32 {
        90
    }

    fn info(&self) -> Result<GpuInfo> {
        Ok(self.info.clone())
    }

    fn gpus_in_sight(&self) -> usize {
        1
    }

    fn create_stream(&self, _: bool) -> Result<Stream> {
        Ok(Stream(1000 + self.gpu.paused().handle()))
    }

    fn create_event(&self, _: bool) -> Result<Event> {
        let mut world = self.gpu.paused();
        world.events_made += 1;
        Ok(Event(world.handle()))
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        self.gpu.paused().record(self.rank, event, stream);
        Ok(())
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        let waits =
            self.has(Planted::MissingWait) || self.gpu.paused().wait(self.rank, stream, event);
        waits.then_some(()).ok_or_else(|| Error::system("waiting", "it crosses a capture's edge"))
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        Ok(self.gpu.world().is_reached(event))
    }

    fn milliseconds_between(&self, _: Event, _: Event) -> Result<f32> {
        unimplemented!("nothing here is timed")
    }

    fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.gpu.paused().capture_id(self.rank, stream))
    }

    fn is_outside_capture(&self, stream: Stream) -> bool {
        let mut world = self.gpu.paused();
        world.capture(self.rank, stream).is_none()
            && !(stream == Stream::DEFAULT && world.blocks_default_stream)
    }

    fn wait_in_graph(&self, stream: Stream, event: Event) -> Result<()> {
        self.enqueue(stream, Command::WaitOnReplay(event))
    }

    fn record_in_graph(
        &self,
        event: Event,
        stream: Stream,
        _: Option<GraphRecord>,
    ) -> Result<GraphRecord> {
        self.gpu.paused().record_in_graph(self.rank, event, stream);
        Ok(GraphRecord { node: 0, after: Vec::new() })
    }

    fn tie_to_graph(&self, stream: Stream, token: Box<dyn Any + Send>) -> Result<()> {
        self.gpu.paused().capture(self.rank, stream).expect("it is capturing").tokens.push(token);
        Ok(())
    }

    fn shared_words(&self) -> Result<&'static [AtomicU32]> {
        Ok(self.gpu.paused().memory.host_page())
    }

    fn write_word(&self, stream: Stream, addr: usize, value: u32) -> Result<()> {
        let is_lost = value > kernels::ABORTED as u32 && self.has(Planted::LostAbort);
        let write = move |view: &mut View| view.set_word(addr, value as i32);
        if is_lost { Ok(()) } else { self.enqueue(stream, Command::once(write)) }
    }

    fn wait_for_word(&self, stream: Stream, addr: usize, least: i32) -> Result<()> {
        self.enqueue(stream, Command::until(move |view| view.word(addr) >= least))
    }

    fn copy(&self, stream: Stream, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.enqueue(stream, Command::once(move |view| view.copy(from, to, bytes)))?;
        self.enqueue(stream, Command::End("copy"))
    }

    fn load_module(&self, image: &[u8]) -> Result<LoadedModule> {
        let mut modules = self.modules.lock();
        modules.push(String::from_utf8(image.into()).unwrap());
        Ok(LoadedModule(modules.len() - 1))
    }

    fn function(&self, module: LoadedModule, entry: &CStr) -> Result<Function> {
        let mut functions = self.functions.lock();
        functions.push((entry.to_str().unwrap().to_owned().leak(), module.0));
        Ok(Function(functions.len() - 1))
    }

    fn run(
        &self,
        stream: Stream,
        function: Function,
        grid: Grid,
        argument: *const (),
    ) -> Result<()> {
        let ((entry, module), hears_abort) =
            (self.functions.lock()[function.0], !self.has(Planted::LostAbort));
        // SAFETY: whoever launches a kernel passes the struct that its entry takes.
        let mut commands = unsafe {
            match emulator::entries().contains(&entry) {
                true => vec![emulator::launch(
                    emulator::compile(&self.modules.lock()[module]),
                    entry,
                    grid,
                    argument,
                )],
                false => tcp_kernels::command(entry, argument, grid.blocks)
                    .map_or_else(|| kernels::model(entry, argument, hears_abort), |it| vec![it]),
            }
        };
        commands.push(Command::End(entry));
        self.gpu.paused().push_call(self.rank, stream, commands);
        if self.rank == 0 && self.has(Planted::EarlyFree) {
            self.shared.lock().iter().for_each(|addr| self.gpu.paused().memory.release(*addr));
        }
        Ok(())
    }

    /// The descriptor is a file whose length is the allocation's number.
    fn allocate(&self, bytes: usize, at: Option<usize>) -> Result<(usize, OwnedFd)> {
        let (addr, file) =
            (self.gpu.paused().memory.allocate(self.rank, bytes), tempfile::tempfile().unwrap());
        let addr = self.gpu.paused().memory.move_to(addr, at);
        let allocation = self.gpu.paused().memory.allocation_at(addr);
        self.gpu.paused().memory.shareable.insert(allocation);
        file.set_len(allocation as u64).unwrap();
        Ok((*self.shared.lock().insert(addr), file.into()))
    }

    fn import(&self, descriptor: BorrowedFd, _: usize, at: Option<usize>) -> Result<usize> {
        let offset = if self.has(Planted::WrongPeerOffset) { 16 } else { 0 };
        let file = File::from(descriptor.try_clone_to_owned().unwrap());
        let memory = &mut self.gpu.paused().memory;
        let addr = memory.map(self.rank, file.metadata().unwrap().len() as usize);
        Ok(memory.move_to(addr, at) + offset)
    }

    fn unmap(&self, addresses: &[usize], _: usize) -> Result<()> {
        self.gpu.paused().unmaps_begun += 1;
        poll_for(Duration::MAX, || self.gpu.world().is_idle(self.rank));
        addresses.iter().for_each(|addr| self.gpu.paused().memory.unmap(*addr));
        Ok(())
    }

    fn free_range(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn pin(&self, addr: usize, bytes: usize) -> Result<()> {
        self.gpu.paused().memory.pinned.insert(addr, (self.rank, bytes));
        Ok(())
    }

    fn unpin(&self, addr: usize) -> Result<()> {
        poll_for(Duration::MAX, || self.gpu.world().is_idle(self.rank));
        self.gpu.paused().memory.pinned.remove(&addr).expect("it is pinned");
        Ok(())
    }
}
