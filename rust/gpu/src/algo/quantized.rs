//! The reductions with a lossy codec: kernels convert, and the link moves the encoded bytes.

use super::algorithm::Algorithm;
use super::launcher::{Launcher, Steps};
use crate::bootstrap::Member;
use crate::device::{Kernel, Module, Source, is_float};
use crate::sys::Grid;
use rsccl_core::quantized::{BLOCK, Conversion, Plan, Stage};
use rsccl_core::{Op, Result};

static SOURCE: Source = Source {
    name: "quantize",
    files: &[include_str!("../../kernels/quantize.cu")],
    takes: is_float,
};

/// The elements encoded at a time. It bounds the scratch space at 66 MiB.
const ROW: usize = 32 << 20;
/// A warp converts one block at a time.
const WARP: usize = 32;
const WARPS: usize = 8;

pub struct Quantized;

impl Algorithm for Quantized {
    fn source(&self) -> Option<&'static Source> {
        Some(&SOURCE)
    }

    fn is_made_of_transfers(&self, _: &Op) -> bool {
        true
    }

    fn scratch_bytes(&self, op: &Op, member: &Member) -> usize {
        Plan::new(op, member.rank, member.size, ROW).scratch_bytes()
    }

    fn launch(&self, launcher: &Launcher, op: &Op, scratch: Option<usize>) -> Result<()> {
        let Member { rank, size, .. } = launcher.member;
        let convert = &|job: &Conversion| launcher.run_kernel(kernel(job), job);
        if let Some(launched) =
            launcher.links.outermost().launch_quantized(launcher.stream, op, convert)
        {
            return launched;
        }
        let mut stages = Plan::new(op, rank, size, ROW).stages(scratch.unwrap_or_default());
        stages.try_for_each(|stage| match stage {
            Stage::Convert(conversion) => convert(&conversion),
            Stage::Move(bytes) => {
                let mut steps = Steps::new();
                launcher.plan_move(&bytes, None, &mut steps)?;
                launcher.run(&steps)
            }
        })
    }
}

fn kernel(conversion: &Conversion) -> Kernel {
    let blocks = conversion.count.div_ceil(BLOCK * WARPS).min(4096);
    Kernel {
        module: Module { source: &SOURCE, dtype: conversion.dtype, ranks: 0 },
        entry: c"convert",
        grid: Grid { blocks, threads: WARP * WARPS },
    }
}
