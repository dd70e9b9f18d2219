//! The quantized reductions: kernels convert, and NCCL moves the encoded bytes.

use crate::kernels::{Kernel, Module, Source};
use crate::launch::{Launcher, Seat, Steps};
use rsccl_core::quantized::{BLOCK, Conversion, Plan, Stage};
use rsccl_core::{Op, Result};

/// The elements encoded at a time. It bounds the scratch space at 66 MiB.
const ROW: usize = 32 << 20;
/// A warp converts one block at a time.
const WARP: usize = 32;
const WARPS: usize = 8;

pub fn scratch_bytes(op: &Op, seat: &Seat) -> usize {
    Plan::new(op, seat.rank, seat.size, ROW).scratch_bytes()
}

pub fn reduce(launcher: &Launcher, op: &Op, scratch: usize) -> Result<()> {
    let Seat { rank, size, .. } = launcher.seat;
    Plan::new(op, rank, size, ROW).stages(scratch).try_for_each(|stage| match stage {
        Stage::Convert(conversion) => launcher.run_kernel(kernel(&conversion), &conversion),
        Stage::Move(bytes) => {
            let mut steps = Steps::new();
            launcher.plan_move(&bytes, None, &mut steps)?;
            launcher.run(&steps)
        }
    })
}

fn kernel(conversion: &Conversion) -> Kernel {
    Kernel {
        module: Module { source: Source::Quantize, dtype: conversion.dtype, ranks: 0 },
        entry: c"convert",
        blocks: conversion.count.div_ceil(BLOCK * WARPS).min(4096),
        threads: WARP * WARPS,
    }
}
