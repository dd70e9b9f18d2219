//! What the all-reduces over peer memory share. Their kernels' side is `kernels/sum.cuh`.

use super::algorithm::Algorithm;
use super::launcher::Launcher;
use crate::bootstrap::Member;
use crate::device::{Kernel, Module, Source, is_float};
use crate::link::peer::THREADS;
use crate::memory::Addresses;
use crate::sys::Grid;
use rsccl_core::{Kind, MOST_PEERS, Op, ReduceOp, Result};
use std::ffi::CStr;

/// The source whose `files` are [`HEADERS`] and then a kernel.
pub const fn source(name: &'static str, files: &'static [&'static str; 2]) -> Source {
    Source { name, files, takes: is_float }
}

pub const HEADERS: &str =
    concat!(include_str!("../../kernels/lanes.cuh"), include_str!("../../kernels/sum.cuh"));

/// As `Job` in `kernels/lanes.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Job {
    pub arenas: Addresses,
    pub inputs: Addresses,
    pub outputs: Addresses,
    pub count: usize,
    pub abort: usize,
    pub stalled: usize,
    pub call: u32,
    pub rank: u32,
    pub depth: u32,
    pub divisor: f32,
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
        let too_many = || (size > MOST_PEERS).then_some("it takes at most 8 ranks");
        op.objection_to_float_sum(&[Kind::AllReduce]).or_else(too_many)
    }

    fn is_deterministic(&self) -> bool {
        self.is_deterministic
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn launch(&self, launcher: &Launcher, op: &Op, _: Option<usize>) -> Result<()> {
        let Member { rank, size: ranks, .. } = launcher.member;
        let peer = launcher.peer.as_ref().expect("the batch uses peer memory");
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
        let job = Job {
            arenas: peer.link.arenas(),
            inputs: inputs.unwrap_or([input.addr; MOST_PEERS]),
            outputs: outputs.unwrap_or([output.addr; MOST_PEERS]),
            count: input.count,
            abort: peer.link.abort_word(),
            stalled: peer.replay_word,
            call: peer.replay_number,
            rank: rank as u32,
            depth: depth as u32,
            divisor: if op.reduce == ReduceOp::Avg { ranks as f32 } else { 1.0 },
        };
        let module = Module { source: self.source, dtype: op.dtype, ranks };
        let grid = Grid { blocks: tiles.div_ceil(depth).min(peer.link.lanes), threads: THREADS };
        if peer.link.is_crowded && grid.blocks > 1 {
            // Loading waits for the device, which must not be waiting for a peer by then.
            launcher.member.device.kernels.load(Kernel { module, entry, grid })?;
            let grid = Grid { blocks: 1, ..grid };
            launcher.run_kernel(Kernel { module, entry: c"await_peers", grid }, &job)?;
        }
        launcher.run_kernel(Kernel { module, entry, grid }, &job)
    }
}
