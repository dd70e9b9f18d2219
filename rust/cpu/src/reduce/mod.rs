//! Vector reductions. One generic loop is compiled for each type, operator and instruction set.

mod blocks;
mod convert;
mod floats;
mod isa;
mod kernel;
mod numbers;
mod operators;
#[cfg(test)]
mod tests;

pub use convert::convert;
pub use isa::Isa;
pub use kernel::Job;

use floats::{Bf16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F16};
use kernel::{Kernel, kernel};
use numbers::{Bool, Widened};
use operators::{And, Max, Mean, Min, Or, Product, ScaledSum, Sum, Xor};
use rsccl_core::schedule::Reduction;
use rsccl_core::{DType, ReduceOp};

impl Job<'_> {
    /// # Safety
    /// Each term is readable and each output writable for `count` values, and `isa` is available.
    pub unsafe fn run(&self, isa: Isa) {
        let Reduction { dtype, op, .. } = self.reduction;
        // SAFETY: the caller's promises are the kernel's conditions.
        unsafe { select(dtype, op, isa)(self) }
    }
}

fn select(dtype: DType, op: ReduceOp, isa: Isa) -> Kernel {
    macro_rules! float {
        ($number:ty) => {
            match op {
                ReduceOp::Sum => kernel::<$number, Sum>(isa),
                ReduceOp::Avg => kernel::<$number, Mean>(isa),
                ReduceOp::PreMulSum => kernel::<$number, ScaledSum>(isa),
                ReduceOp::Product => kernel::<$number, Product>(isa),
                ReduceOp::Min => kernel::<$number, Min>(isa),
                ReduceOp::Max => kernel::<$number, Max>(isa),
                _ => unreachable!("{op} is not defined for {dtype}"),
            }
        };
    }
    // Where the sign makes no difference to the bits, both types share the unsigned kernel.
    macro_rules! integer {
        ($number:ty, $unsigned:ty) => {
            match op {
                ReduceOp::Sum => kernel::<$unsigned, Sum>(isa),
                ReduceOp::Product => kernel::<$unsigned, Product>(isa),
                ReduceOp::BitAnd => kernel::<$unsigned, And>(isa),
                ReduceOp::BitOr => kernel::<$unsigned, Or>(isa),
                ReduceOp::BitXor => kernel::<$unsigned, Xor>(isa),
                ReduceOp::Avg => kernel::<Widened<$number>, Mean>(isa),
                ReduceOp::Min => kernel::<$number, Min>(isa),
                ReduceOp::Max => kernel::<$number, Max>(isa),
                ReduceOp::PreMulSum => unreachable!("{op} is not defined for {dtype}"),
            }
        };
    }
    match dtype {
        DType::Bool => match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::BitOr => kernel::<Bool, Or>(isa),
            ReduceOp::Product | ReduceOp::Min | ReduceOp::BitAnd => kernel::<Bool, And>(isa),
            ReduceOp::BitXor => kernel::<Bool, Xor>(isa),
            _ => unreachable!("{op} is not defined for {dtype}"),
        },
        DType::U8 => integer!(u8, u8),
        DType::I8 => integer!(i8, u8),
        DType::U16 => integer!(u16, u16),
        DType::I16 => integer!(i16, u16),
        DType::U32 => integer!(u32, u32),
        DType::I32 => integer!(i32, u32),
        DType::U64 => integer!(u64, u64),
        DType::I64 => integer!(i64, u64),
        DType::F8E4M3 => float!(F8E4M3),
        DType::F8E5M2 => float!(F8E5M2),
        DType::F8E4M3Fnuz => float!(F8E4M3Fnuz),
        DType::F8E5M2Fnuz => float!(F8E5M2Fnuz),
        #[cfg(target_arch = "x86_64")]
        DType::F16 if isa != Isa::Portable => float!(floats::F16c),
        DType::F16 => float!(F16),
        DType::BF16 => float!(Bf16),
        DType::F32 => float!(f32),
        DType::F64 => float!(f64),
        _ => unreachable!("{dtype} has no arithmetic of its own"),
    }
}
