//! Launches the kernels of `kernels/all_reduce.cu`.

use super::region::{Addresses, Region, Regions};
use crate::device::Pooled;
use crate::exchange::Exchange;
use crate::kernels::{Kernel, Module, Source};
use crate::launch::{Launcher, Seat};
use rsccl_core::{Algorithm, MOST_PEERS, Op, ReduceOp, Result};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const THREADS: usize = 512;
const MOST_LANES: usize = 128;
/// The bytes that a block moves when each thread moves one 16-byte vector.
const ROW_BYTES: usize = 16 * THREADS;
/// The rows in one half of a lane's staging space.
const STAGING_ROWS: usize = 8;

/// As `Job` in `kernels/lanes.cuh`.
#[repr(C)]
struct Job {
    arenas: Addresses,
    inputs: Addresses,
    outputs: Addresses,
    count: usize,
    abort: usize,
    stalled: usize,
    call: u32,
    rank: u32,
    depth: u32,
    divisor: f32,
}

/// The flags and staging space through which a group's kernels meet.
pub struct Arena {
    region: Region,
    lanes: usize,
    abort: Pooled<&'static AtomicU32>,
}

impl Arena {
    /// The errors are those of [`Region::share`].
    pub fn share(exchange: &Exchange, waiting_blocks: usize) -> Result<Result<Self>> {
        let abort = exchange.seat.device.word()?;
        abort.get().store(0, Relaxed);
        let lanes = waiting_blocks.min(MOST_LANES);
        // The size of `Lane` in `kernels/lanes.cuh`.
        let lane_bytes = 256 + 2 * (STAGING_ROWS + exchange.seat.size) * ROW_BYTES;
        Ok(Region::share(exchange, lanes * lane_bytes)?.map(|region| Self { region, lanes, abort }))
    }

    /// Ends every wait, now and later.
    pub fn abort(&self) {
        self.abort.get().store(1, Relaxed);
    }

    pub fn all_reduce(&self, launcher: &Launcher, regions: &Regions, op: &Op) -> Result<()> {
        let Seat { rank, size, .. } = launcher.seat;
        let (input, output) = (op.input.whole(), op.output.whole());
        if input.count == 0 {
            return Ok(());
        }
        let shared = |buffer| (op.placement != 0).then(|| regions.addresses(buffer, op.dtype))?;
        let (inputs, outputs) = (shared(input), shared(output));
        // The bytes that a block takes at depth one, and the greatest depth.
        let (entry, tile_bytes, deepest) = match op.algorithm {
            Algorithm::BroadcastSum => (c"broadcast_sum", ROW_BYTES / 2, 1),
            Algorithm::GatherSum if inputs.is_some() => (c"gather_sum_direct", ROW_BYTES, 4),
            Algorithm::GatherSum => (c"gather_sum", ROW_BYTES, STAGING_ROWS),
            Algorithm::Ring => (c"ring", size * ROW_BYTES, 1),
            _ if inputs.is_some() && outputs.is_some() => (c"two_shot_direct", size * ROW_BYTES, 1),
            _ => (c"two_shot", size * ROW_BYTES, STAGING_ROWS / size),
        };
        let tiles = input.bytes(op.dtype).div_ceil(tile_bytes);
        let depth = tiles.div_ceil(self.lanes).min(deepest);
        let job = Job {
            arenas: self.region.addresses,
            inputs: inputs.unwrap_or([input.addr; MOST_PEERS]),
            outputs: outputs.unwrap_or([output.addr; MOST_PEERS]),
            count: input.count,
            abort: self.abort.get().as_ptr() as usize,
            stalled: launcher.channel.replays.word_addr(),
            call: launcher.replay_number,
            rank: rank as u32,
            depth: depth as u32,
            divisor: if op.reduce == ReduceOp::Avg { size as f32 } else { 1.0 },
        };
        let module = Module { source: Source::AllReduce, dtype: op.dtype, ranks: size };
        let blocks = tiles.div_ceil(depth).min(self.lanes);
        launcher.run_kernel(Kernel { module, entry, blocks, threads: THREADS }, &job)
    }
}
