//! The GPU kernels, which are compiled on first use for the dtype and number of ranks at hand.

use crate::platform::compile;
use rsccl_core::{DType, Factor, ReduceOp, Result};
use std::ffi::CStr;
use std::fmt::Debug;

/// A file in `kernels/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    AllReduce,
    Mailbox,
    Quantize,
    Reduce,
}

impl Source {
    pub const ALL: &[Self] = &[Self::AllReduce, Self::Mailbox, Self::Quantize, Self::Reduce];

    fn text(self) -> &'static str {
        match self {
            Self::AllReduce => concat!(
                include_str!("../kernels/lanes.cuh"),
                include_str!("../kernels/all_reduce.cu")
            ),
            Self::Mailbox => concat!(
                include_str!("../kernels/arithmetic.cuh"),
                include_str!("../kernels/mailbox.cu")
            ),
            Self::Quantize => include_str!("../kernels/quantize.cu"),
            Self::Reduce => concat!(
                include_str!("../kernels/arithmetic.cuh"),
                include_str!("../kernels/reduce.cu")
            ),
        }
    }
}

/// One compilation of a source, which sees the other two fields as `kDType` and `kRanks`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    pub source: Source,
    pub dtype: DType,
    pub ranks: usize,
}

/// A kernel with its grid. It takes one `#[repr(C)]` struct, by value.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub module: Module,
    pub entry: &'static CStr,
    pub blocks: usize,
    pub threads: usize,
}

/// As `Factor` in `kernels/arithmetic.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelFactor {
    on_host: f64,
    on_device: usize,
}

impl From<Factor> for KernelFactor {
    fn from(factor: Factor) -> Self {
        match factor {
            Factor::Host(on_host) => Self { on_host, on_device: 0 },
            Factor::Device(on_device) => Self { on_host: 0.0, on_device },
        }
    }
}

impl Module {
    /// Machine code for a compute capability, such as 90. It needs NVRTC, but no GPU.
    pub fn compile(self, capability: i32) -> Result<Vec<u8>> {
        let Self { source, dtype, ranks } = self;
        let text = enumeration("DType", DType::ALL)
            + &enumeration("ReduceOp", ReduceOp::ALL)
            + &format!("constexpr DType kDType = DType::{dtype:?};\n")
            + &format!("constexpr unsigned kRanks = {ranks};\n")
            + include_str!("../kernels/common.cuh")
            + "#line 1\n"
            + source.text();
        compile(&format!("{source:?}"), &text, capability)
    }
}

/// A C++ enumeration with the names and values of a Rust one, so that the two cannot drift.
fn enumeration(name: &str, variants: &[impl Debug]) -> String {
    let variants: Vec<_> = variants.iter().map(|variant| format!("{variant:?}")).collect();
    format!("enum class {name} : unsigned char {{ {} }};\n", variants.join(", "))
}

/// Compiles every source for each type that it is used with, and returns how many modules that is.
pub fn compile_all(capability: i32, ranks: usize) -> Result<usize> {
    let floats = [DType::F32, DType::F16, DType::BF16];
    let is_used = |source: Source, dtype: DType| match source {
        Source::Mailbox | Source::Reduce => {
            dtype.real_part().is_none() && dtype.supports(ReduceOp::Sum)
        }
        _ => floats.contains(&dtype),
    };
    let modules = Source::ALL.iter().flat_map(|&source| {
        let dtypes = DType::ALL.iter().filter(move |dtype| is_used(source, **dtype));
        dtypes.map(move |&dtype| Module { source, dtype, ranks })
    });
    modules.map(|module| module.compile(capability).map(|_| 1)).sum()
}
