//! Reductions that NCCL lacks, or must not reorder.
//!
//! Each rank owns a part of the result. The link brings it every rank's share of that part, a piece
//! at a time, and a kernel reduces them in rank order.

use super::algorithm::Algorithm;
use super::launcher::{Launcher, Steps};
use crate::bootstrap::Member;
use crate::device::{Kernel, KernelFactor, Module, Source, is_arithmetic};
use crate::link::outbox;
use crate::sys::{Grid, Step};
use rsccl_core::{Buffer, Kind, Op, Parts, Rank, ReduceOp, Result};
use std::ffi::CStr;

static SOURCE: Source = Source {
    name: "reduce",
    files: &[include_str!("../../kernels/arithmetic.cuh"), include_str!("../../kernels/reduce.cu")],
    takes: is_arithmetic,
};

/// The most scratch space that pieces take in each direction, whatever the size of the tensor.
const PIECES_BYTES: usize = 32 << 20;

/// As in `kernels/reduce.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reduction {
    pub inputs: usize,
    pub stride: usize,
    pub output: usize,
    pub factors: usize,
    pub count: usize,
    pub ranks: u32,
    pub reduce: ReduceOp,
}

#[repr(C)]
struct FactorStore {
    factor: KernelFactor,
    to: usize,
}

/// Pieces lie a multiple of this many elements apart, so that each is aligned for wide loads.
const STRIDE_STEP: usize = 16;

fn kernel(op: &Op, entry: &'static CStr, count: usize) -> Kernel {
    let module = Module { source: &SOURCE, dtype: op.dtype, ranks: 0 };
    let grid = Grid { blocks: count.div_ceil(1024).min(4096), threads: count.min(256) };
    Kernel { module, entry, grid }
}

fn piece_count(op: &Op, size: usize) -> usize {
    (PIECES_BYTES / size / op.dtype.size()).max(1)
}

/// The room for one `f64` factor per rank, ahead of the pieces.
fn factors_bytes(size: usize) -> usize {
    (size * 8).next_multiple_of(16)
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

/// The room for a piece of `owner`'s share.
fn piece_bytes(op: &Op, owner: Rank, size: usize) -> usize {
    let count = share(op, &op.input, owner, size).count.min(piece_count(op, size));
    count.next_multiple_of(STRIDE_STEP) * op.dtype.size()
}

pub struct RankOrder;

impl Algorithm for RankOrder {
    fn source(&self) -> Option<&'static Source> {
        Some(&SOURCE)
    }

    fn is_made_of_transfers(&self, _: &Op) -> bool {
        true
    }

    fn scratch_bytes(&self, op: &Op, &Member { rank, size, .. }: &Member) -> usize {
        let outgoing = (0..size).filter(|it| *it != rank).map(|it| piece_bytes(op, it, size));
        factors_bytes(size) + size * piece_bytes(op, rank, size) + outgoing.sum::<usize>()
    }

    fn launch(&self, launcher: &Launcher, op: &Op, scratch: Option<usize>) -> Result<()> {
        reduce(launcher, op, scratch.unwrap_or_default())
    }
}

fn reduce(launcher: &Launcher, op: &Op, scratch: usize) -> Result<()> {
    let Member { rank, size, .. } = launcher.member;
    if op.reduce == ReduceOp::PreMulSum {
        let from = scratch + rank * 8;
        let job = FactorStore { factor: op.factor.into(), to: from };
        launcher.run_kernel(kernel(op, c"store_factor", 1), &job)?;
        launcher.run(&[Step::AllGather { from, to: scratch, bytes: 8 }])?;
    }
    let inputs = scratch + factors_bytes(size);
    let outbox = inputs + size * piece_bytes(op, rank, size);
    let result = match op.kind {
        Kind::ReduceScatter => op.output.whole(),
        _ => share(op, &op.output, rank, size),
    };
    let piece = piece_count(op, size);
    let longest = (0..size).map(|owner| share(op, &op.input, owner, size).count).max().unwrap_or(0);
    for start in (0..longest).step_by(piece) {
        let Buffer { addr: output, count } = window(op, result, start, piece);
        let (mut steps, stride) = (Steps::new(), count.next_multiple_of(STRIDE_STEP));
        launcher.plan_exchange(op.dtype, &mut steps, |peer| {
            let incoming = Buffer { addr: inputs + peer * stride * op.dtype.size(), count };
            (window(op, share(op, &op.input, peer, size), start, piece), incoming)
        })?;
        if launcher.may_register && launcher.links.outermost().nccl_comm().is_some() {
            outbox::stage(launcher.member.device.cuda, launcher.stream, &mut steps, outbox)?;
        }
        launcher.run(&steps)?;
        if count > 0 {
            let (ranks, reduce) = (size as u32, op.reduce);
            let job = Reduction { inputs, stride, output, factors: scratch, count, ranks, reduce };
            launcher.run_kernel(kernel(op, c"reduce", count), &job)?;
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
