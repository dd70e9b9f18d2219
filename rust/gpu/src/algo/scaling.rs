//! The step before or after a sum that makes it NCCL's PreMulSum or average of integers.

use crate::device::{Device, Kernel, Module, Source};
use crate::sys::{Grid, Stream};
use rsccl_core::{DType, Result};

pub static SOURCE: Source = Source {
    name: "scale",
    files: &[include_str!("../../kernels/arithmetic.cuh"), include_str!("../../kernels/scale.cu")],
    takes: DType::is_integer,
};

/// `output = input * factor / divisor`, where the product wraps. As in `kernels/scale.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scaling {
    /// Where the elements are.
    pub input: usize,
    /// Where the results go. It may be `input`.
    pub output: usize,
    /// How many there are, at least one.
    pub count: usize,
    /// Its low bits are the factor.
    pub factor: u64,
    /// Unless it is zero, the address of the factor, which is read when the kernel runs.
    pub factor_on_device: usize,
    /// The quotient rounds toward zero.
    pub divisor: u64,
}

impl Scaling {
    pub(crate) fn launch(&self, device: &Device, stream: Stream, dtype: DType) -> Result<()> {
        let module = Module { source: &SOURCE, dtype, ranks: 0 };
        let grid = Grid { blocks: self.count.div_ceil(1024).min(4096), threads: 256 };
        device.kernels.run(stream, Kernel { module, entry: c"scale", grid }, self)
    }
}
