//! What the all-reduces over peer memory share. Their kernels' side is `kernels/sum.cuh`.

use super::algorithm::{Algorithm, objection_to_size, whole_bytes};
use super::launcher::Launcher;
use crate::bootstrap::MemoryKind;
use crate::device::{Kernel, Module, Source, is_float};
use crate::link::{THREADS, Watch};
use crate::memory::Addresses;
use crate::sys::Grid;
use rsccl_core::{Kind, MOST_PEERS, Op, ReduceOp, Result};
use std::ffi::CStr;

/// The source whose `files` are [`HEADERS`] and then a kernel.
pub const fn source(name: &'static str, files: &'static [&'static str; 2]) -> Source {
    Source { name, files, takes: is_float }
}

pub const HEADERS: &str = concat!(
    include_str!("../../kernels/ptx.cuh"),
    include_str!("../../kernels/waiting.cuh"),
    include_str!("../../kernels/lanes.cuh"),
    include_str!("../../kernels/words.cuh"),
    include_str!("../../kernels/sum.cuh")
);

/// As `Job` in `kernels/lanes.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Job {
    pub arenas: Addresses,
    pub inputs: Addresses,
    pub outputs: Addresses,
    pub count: usize,
    pub watch: Watch,
    pub stamp: u32,
    pub rank: u32,
    pub depth: u32,
    pub divisor: f32,
}

impl Job {
    /// For tensors that peers do not reach.
    pub fn new(launcher: &Launcher, op: &Op, depth: usize) -> Self {
        Self {
            arenas: launcher.peer().link.arenas(),
            inputs: [op.input.whole().addr; MOST_PEERS],
            outputs: [op.output.whole().addr; MOST_PEERS],
            count: op.input.count(),
            watch: launcher.peer().watch(),
            stamp: launcher.call.stamp(),
            rank: launcher.member.rank as u32,
            depth: depth as u32,
            divisor: if op.reduce == ReduceOp::Avg { launcher.member.size as f32 } else { 1.0 },
        }
    }
}

/// Launches a block for each tile, as far as there are lanes. `argument` starts with `job`.
pub fn run<T>(
    launcher: &Launcher,
    module: Module,
    entry: &'static CStr,
    tiles: usize,
    job: &Job,
    argument: &T,
) -> Result<()> {
    let link = launcher.peer().link;
    let grid = Grid { blocks: tiles.min(link.lanes), threads: THREADS };
    if link.is_crowded && grid.blocks > 1 {
        // Loading waits for the device, which must not be waiting for a peer by then.
        launcher.member.device.kernels.load(Kernel { module, entry, grid })?;
        let grid = Grid { blocks: 1, ..grid };
        launcher.run_kernel(Kernel { module, entry: c"await_peers", grid }, job)?;
    }
    launcher.run_kernel(Kernel { module, entry, grid }, argument)
}

/// What the choice among an algorithm's kernels may depend on. It is equal on all ranks.
pub struct Shape {
    pub ranks: usize,
    /// Peers can read the input where it lies.
    pub shares_input: bool,
    /// They can write the output too.
    pub shares_output: bool,
}

/// A kernel, and how its blocks divide a tensor.
pub struct Tiling {
    pub entry: &'static CStr,
    /// The bytes that a block takes at depth one.
    pub tile_bytes: usize,
    pub deepest: usize,
}

/// An all-reduce that is one kernel over peer memory. That makes it an [`Algorithm`].
pub struct PeerSum {
    /// As [`Algorithm::names`].
    pub names: &'static [&'static str],
    pub source: &'static Source,
    /// Whether it adds in rank order.
    pub is_deterministic: bool,
    /// As [`Algorithm::link_bytes`], from the tensor's bytes and the number of ranks.
    pub link_bytes: fn(usize, usize) -> usize,
    pub tiling: fn(Shape) -> Tiling,
}

impl Algorithm for PeerSum {
    fn names(&self) -> &'static [&'static str] {
        self.names
    }

    fn source(&self) -> Option<&'static Source> {
        Some(self.source)
    }

    fn objection(&self, op: &Op, size: usize) -> Option<&'static str> {
        op.objection_to_float_sum(&[Kind::AllReduce]).or(objection_to_size(size))
    }

    fn is_deterministic(&self) -> bool {
        self.is_deterministic
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn needs_gpu_memory(&self) -> bool {
        true
    }

    fn link_bytes(&self, op: &Op, size: usize, _: MemoryKind) -> Option<usize> {
        Some((self.link_bytes)(whole_bytes(op), size))
    }

    fn launch(&self, launcher: &Launcher, op: &Op, _: Option<usize>) -> Result<()> {
        let (ranks, peer) = (launcher.member.size, launcher.peer());
        let (input, output) = (op.input.whole(), op.output.whole());
        if input.count == 0 {
            return Ok(());
        }
        let shared =
            |buffer| (op.placement != 0).then(|| peer.regions.addresses(buffer, op.dtype))?;
        let (inputs, outputs) = (shared(input), shared(output));
        let shape =
            Shape { ranks, shares_input: inputs.is_some(), shares_output: outputs.is_some() };
        let Tiling { entry, tile_bytes, deepest } = (self.tiling)(shape);
        let tiles = input.bytes(op.dtype).div_ceil(tile_bytes);
        let depth = tiles.div_ceil(peer.link.lanes).min(deepest);
        let mut job = Job::new(launcher, op, depth);
        (job.inputs, job.outputs) = (inputs.unwrap_or(job.inputs), outputs.unwrap_or(job.outputs));
        let module = Module { source: self.source, dtype: op.dtype, ranks };
        run(launcher, module, entry, tiles.div_ceil(depth), &job, &job)
    }
}
