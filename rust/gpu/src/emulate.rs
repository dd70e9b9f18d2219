//! Reductions that NCCL lacks. Each rank owns a part of the result: NCCL brings it every rank's
//! share of that part, a piece at a time, and a kernel reduces them.

use crate::kernels::{Kernel, Module, Source};
use crate::launch::{Launcher, Seat, Steps};
use crate::platform::Step;
use rsccl_core::{Buffer, DType, Error, Factor, Kind, Op, Parts, Rank, ReduceOp, Result};

/// The most scratch space that pieces take, whatever the size of the tensor.
const PIECES_BYTES: usize = 32 << 20;

/// The arguments of `kernels/reduce.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Reduction {
    /// `ranks` runs of `count` elements, end to end.
    inputs: usize,
    output: usize,
    /// One `f32` per rank, read only by PREMUL_SUM.
    factors: usize,
    count: usize,
    ranks: u32,
    dtype: DType,
    reduce: ReduceOp,
}

fn piece_count(op: &Op, size: usize) -> usize {
    (PIECES_BYTES / size / op.dtype.size()).max(1)
}

/// The room for one `f32` factor per rank, ahead of the pieces.
fn factors_bytes(size: usize) -> usize {
    (size * 4).next_multiple_of(16)
}

/// The part of `side` that `owner` reduces.
fn share(op: &Op, side: &Parts, owner: Rank, size: usize) -> Buffer {
    match op.kind {
        Kind::ReduceScatter => side.part(owner, size, op.dtype),
        Kind::Reduce if op.peer == Some(owner) => side.whole(),
        Kind::Reduce => Buffer::default(),
        _ => {
            let each = side.count().div_ceil(size);
            window(op, side.whole(), owner * each, each)
        }
    }
}

/// Up to `count` elements from `start`, cut off at the buffer's end.
fn window(op: &Op, buffer: Buffer, start: usize, count: usize) -> Buffer {
    let start = start.min(buffer.count);
    buffer.slice(start, count.min(buffer.count - start), op.dtype)
}

pub fn scratch_bytes(op: &Op, seat: &Seat) -> usize {
    let count = share(op, &op.input, seat.rank, seat.size).count.min(piece_count(op, seat.size));
    factors_bytes(seat.size) + seat.size * count * op.dtype.size()
}

pub fn reduce(launcher: &Launcher, op: &Op, scratch: usize) -> Result<()> {
    let Seat { rank, size, .. } = launcher.seat;
    if op.reduce == ReduceOp::PreMulSum {
        gather_factors(launcher, op.factor, scratch)?;
    }
    let inputs = scratch + factors_bytes(size);
    let result = match op.kind {
        Kind::ReduceScatter => op.output.whole(),
        _ => share(op, &op.output, rank, size),
    };
    let piece = piece_count(op, size);
    let longest = (0..size).map(|owner| share(op, &op.input, owner, size).count).max().unwrap_or(0);
    for start in (0..longest).step_by(piece) {
        let Buffer { addr: output, count } = window(op, result, start, piece);
        let mut steps = Steps::new();
        launcher.plan_exchange(op.dtype, &mut steps, |peer| {
            let incoming = Buffer { addr: inputs + peer * count * op.dtype.size(), count };
            (window(op, share(op, &op.input, peer, size), start, piece), incoming)
        })?;
        launcher.run(&steps)?;
        if count > 0 {
            let (ranks, dtype, reduce) = (size as u32, op.dtype, op.reduce);
            let job = Reduction { inputs, output, factors: scratch, count, ranks, dtype, reduce };
            let module = Module { source: Source::Reduce, dtype, ranks: 0 };
            let blocks = count.div_ceil(256).min(4096);
            launcher.run_kernel(Kernel { module, entry: c"reduce", blocks, threads: 256 }, &job)?;
        }
    }
    if op.kind != Kind::AllReduce {
        return Ok(());
    }
    let shares: Vec<_> = (0..size).map(|owner| share(op, &op.output, owner, size)).collect();
    let (input, output) = (Parts::Whole(result), Parts::PerRank(shares));
    let mut steps = Steps::new();
    launcher.plan_move(
        &Op { input, output, ..Op::new(Kind::AllGather, op.dtype) },
        None,
        &mut steps,
    )?;
    launcher.run(&steps)
}

fn gather_factors(launcher: &Launcher, factor: Factor, to: usize) -> Result<()> {
    let Factor::Host(factor) = factor else {
        return Err(Error::unsupported("PREMUL_SUM on 8-bit floats needs its factor on the host"));
    };
    let from = to + launcher.seat.rank * 4;
    launcher.seat.device.cuda.write_word(launcher.stream, from, (factor as f32).to_bits())?;
    launcher.run(&[Step::AllGather { from, to, bytes: 4 }])
}
