//! NCCL's types and reductions, in the engine's terms.

use crate::failure::{Failure, Result};
use crate::pointers::In;
use half::{bf16, f16};
use parking_lot::Mutex;
use rsccl_engine::{DType, Factor, ReduceOp};
use rsccl_nccl_sys::{DataType, RedOp, SCALAR_ON_DEVICE, SCALAR_ON_HOST};
use slab::Slab;
use std::ffi::c_int;

/// The handle of a communicator's first PreMulSum.
const FIRST_HANDLE: c_int = RedOp::AVG.0 + 1;

pub fn dtype(given: DataType) -> Result<DType> {
    Ok(match given {
        DataType::I8 => DType::I8,
        DataType::U8 => DType::U8,
        DataType::I32 => DType::I32,
        DataType::U32 => DType::U32,
        DataType::I64 => DType::I64,
        DataType::U64 => DType::U64,
        DataType::F16 => DType::F16,
        DataType::F32 => DType::F32,
        DataType::F64 => DType::F64,
        DataType::BF16 => DType::BF16,
        DataType::F8E4M3 => DType::F8E4M3,
        DataType::F8E5M2 => DType::F8E5M2,
        DataType(other) => return Err(Failure::argument(format_args!("there is no type {other}"))),
    })
}

#[derive(Clone, Copy)]
pub enum Scalar {
    /// In the low bits.
    Host(u64),
    Device(usize),
}

#[derive(Clone, Copy)]
pub enum Reduction {
    Engine(ReduceOp, Factor),
    /// NCCL's sum of integers wraps before it is divided, and the engine's does not.
    IntegerAverage,
    /// The engine scales only floats.
    IntegerPreMulSum(Scalar),
}

/// The PreMulSums that one communicator has.
#[derive(Default)]
pub struct Reductions(Mutex<Slab<(DType, Scalar)>>);

impl Reductions {
    pub fn create(&self, scalar: In<u8>, given: DataType, residence: c_int) -> Result<RedOp> {
        let dtype = dtype(given)?;
        let address = scalar.raw().ok_or_else(|| Failure::argument("the scalar is null"))?;
        let scalar = match residence {
            SCALAR_ON_DEVICE => Scalar::Device(address as usize),
            SCALAR_ON_HOST => {
                let bytes = scalar.array(dtype.size() as c_int, "bytes")?;
                Scalar::Host(bytes.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte)))
            }
            _ => return Err(Failure::argument(format_args!("there is no residence {residence}"))),
        };
        Ok(RedOp(FIRST_HANDLE + self.0.lock().insert((dtype, scalar)) as c_int))
    }

    pub fn destroy(&self, op: RedOp) -> Result {
        self.0.lock().try_remove(index(op)).map(drop).ok_or_else(|| unknown(op))
    }

    #[inline]
    pub fn find(&self, op: RedOp, dtype: DType) -> Result<Reduction> {
        let built_in = match op {
            RedOp::SUM => ReduceOp::Sum,
            RedOp::PROD => ReduceOp::Product,
            RedOp::MAX => ReduceOp::Max,
            RedOp::MIN => ReduceOp::Min,
            RedOp::AVG if dtype.is_integer() => return Ok(Reduction::IntegerAverage),
            RedOp::AVG => ReduceOp::Avg,
            _ => return self.pre_mul_sum(op, dtype),
        };
        Ok(Reduction::Engine(built_in, Factor::Host(1.0)))
    }

    fn pre_mul_sum(&self, op: RedOp, dtype: DType) -> Result<Reduction> {
        let (made_for, scalar) = *self.0.lock().get(index(op)).ok_or_else(|| unknown(op))?;
        let factor = match scalar {
            _ if made_for != dtype => {
                let message = format!("the PreMulSum was made for {made_for}, not for {dtype}");
                return Err(Failure::argument(message));
            }
            _ if dtype.is_integer() => return Ok(Reduction::IntegerPreMulSum(scalar)),
            Scalar::Host(bits) => Factor::Host(float(bits, dtype)),
            Scalar::Device(addr) => Factor::Device(addr),
        };
        Ok(Reduction::Engine(ReduceOp::PreMulSum, factor))
    }
}

fn index(op: RedOp) -> usize {
    op.0.wrapping_sub(FIRST_HANDLE) as usize
}

fn unknown(op: RedOp) -> Failure {
    Failure::argument(format_args!("the communicator has no PreMulSum {}", op.0))
}

fn float(bits: u64, dtype: DType) -> f64 {
    let (low, half) = (bits as u16, |bits| f16::from_bits(bits).to_f64());
    match dtype {
        DType::F8E4M3 if low & 0x7f == 0x7f => f64::NAN,
        // As a float16 its exponent has a bias that is too large by 8.
        DType::F8E4M3 => half((low & 0x80) << 8 | (low & 0x7f) << 7) * 256.0,
        DType::F8E5M2 => half(low << 8),
        DType::F16 => half(low),
        DType::BF16 => bf16::from_bits(low).to_f64(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}
