//! The norm behind an all-reduce: in the same kernel over peer memory, and else as a step of its own.

use super::algorithm::Algorithm;
use super::launcher::Launcher;
use super::peer_sum::{self, HEADERS, Job};
use crate::device::{Kernel, Module, Source, is_float};
use crate::link::peer::{ROW_BYTES, STAGING_ROWS};
use crate::sys::Grid;
use rsccl_core::{Kind, Op, ReduceOp, Result, RmsNorm};

const NORM: &str = include_str!("../../kernels/rms_norm.cuh");

static FUSED: Source = Source {
    name: "sum_rms_norm",
    files: &[HEADERS, NORM, include_str!("../../kernels/sum_rms_norm.cu")],
    takes: is_float,
};

pub static ALONE: Source = Source {
    name: "add_rms_norm",
    files: &[
        include_str!("../../kernels/words.cuh"),
        NORM,
        include_str!("../../kernels/add_rms_norm.cu"),
    ],
    takes: is_float,
};

/// Rows are padded to a multiple of this.
const GROUP_BYTES: usize = 32 * 16;
/// What a block holds in its registers, and the same where it comes as packets.
const WIDEST_ROW_BYTES: usize = 4 * ROW_BYTES;
const PACKED_TILE_BYTES: usize = 2 * ROW_BYTES;
/// Packets are twice as large, which between GPUs costs more than it saves beyond this.
const MOST_PACKED_BYTES: usize = 128 << 10;
/// Beyond this, over all ranks, the pipeline of a plain all-reduce gains more than fusing does.
const LARGEST_BYTES: usize = 4 << 20;

/// As in `kernels/rms_norm.cuh`.
#[repr(C)]
struct Norm {
    residual: usize,
    weight: usize,
    width: usize,
    epsilon: f32,
    inverse_width: f32,
}

impl From<RmsNorm> for Norm {
    fn from(RmsNorm { residual, weight, width, epsilon }: RmsNorm) -> Self {
        Self { residual, weight, width, epsilon, inverse_width: 1.0 / width as f32 }
    }
}

#[repr(C)]
struct Fused {
    job: Job,
    norm: Norm,
    divisors: [u32; 2],
    inverses: [u32; 2],
}

#[repr(C)]
struct Rows(Norm, usize);

pub struct SumRmsNorm;

impl Algorithm for SumRmsNorm {
    fn source(&self) -> Option<&'static Source> {
        Some(&FUSED)
    }

    fn objection(&self, op: &Op, size: usize) -> Option<&'static str> {
        let fits = |norm: RmsNorm| norm.width * op.dtype.size() <= WIDEST_ROW_BYTES;
        let is_small = op.input.whole().bytes(op.dtype) * size <= LARGEST_BYTES;
        let serves =
            op.epilogue.is_some_and(fits) && is_small && op.reduce == ReduceOp::Sum && size > 1;
        op.objection_to_float_sum(&[Kind::AllReduce])
            .or((!serves).then_some("it is for small norms"))
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn needs_gpu_memory(&self) -> bool {
        true
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn runs_epilogue(&self) -> bool {
        true
    }

    fn launch(&self, launcher: &Launcher, op: &Op, _: Option<usize>) -> Result<()> {
        let norm = op.epilogue.expect("it objects to other calls");
        let (ranks, link) = (launcher.member.size, launcher.peer().link);
        let Some(rows) = op.input.count().checked_div(norm.width).filter(|rows| *rows > 0) else {
            return Ok(());
        };
        let row_bytes = (norm.width * op.dtype.size()).next_multiple_of(GROUP_BYTES);
        let for_each_lane = rows.div_ceil(link.lanes);
        let is_packed = for_each_lane * row_bytes <= PACKED_TILE_BYTES
            && (link.shares_gpu || rows * row_bytes <= MOST_PACKED_BYTES);
        // Each rank's share of a tile is whole vectors.
        let deepest = STAGING_ROWS * ROW_BYTES / (16 * ranks) * (16 * ranks) / row_bytes;
        let depth = match is_packed {
            // A tile of packets travels whole, however few rows it has.
            true => (PACKED_TILE_BYTES / row_bytes).min(rows),
            false => for_each_lane.div_ceil(for_each_lane.div_ceil(deepest)),
        };
        let [input, output] = [&op.input, &op.output].map(|side| side.whole().addr);
        let unaligned =
            input | output | norm.residual | norm.weight | (norm.width * op.dtype.size());
        let entry = match (is_packed, unaligned.is_multiple_of(16)) {
            (true, true) => c"sum_rms_norm_packets",
            (true, false) => c"sum_rms_norm_packets_unaligned",
            (false, true) => c"sum_rms_norm",
            (false, false) => c"sum_rms_norm_unaligned",
        };
        let job = Job { count: rows, ..Job::new(launcher, op, depth) };
        let divisors =
            [row_bytes / 16, (depth * row_bytes / 16).div_ceil(ranks)].map(|it| it as u32);
        let inverses = divisors.map(|it| (1_u32 << 31).div_ceil(it));
        let fused = Fused { job, norm: norm.into(), divisors, inverses };
        let module = Module { source: &FUSED, dtype: op.dtype, ranks };
        peer_sum::run(launcher, module, entry, rows.div_ceil(depth), &job, &fused)
    }
}

/// Applies `norm` to the all-reduce's output.
pub fn launch_alone(launcher: &Launcher, op: &Op, norm: RmsNorm) -> Result<()> {
    let output = op.output.whole();
    let Some(blocks) = output.count.checked_div(norm.width).filter(|rows| *rows > 0) else {
        return Ok(());
    };
    let module = Module { source: &ALONE, dtype: op.dtype, ranks: 0 };
    let kernel = Kernel { module, entry: c"add_rms_norm", grid: Grid { blocks, threads: 1024 } };
    launcher.run_kernel(kernel, &Rows(norm.into(), output.addr))
}
