//! Element types and the reductions defined on them.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

/// An element type. The `Bits` types stand for anything that moves but has no arithmetic.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[allow(missing_docs, reason = "each is the type that torch gives this name")]
pub enum DType {
    Bool,
    #[strum(to_string = "uint8")]
    U8,
    #[strum(to_string = "int8")]
    I8,
    #[strum(to_string = "uint16")]
    U16,
    #[strum(to_string = "int16")]
    I16,
    #[strum(to_string = "uint32")]
    U32,
    #[strum(to_string = "int32")]
    I32,
    #[strum(to_string = "uint64")]
    U64,
    #[strum(to_string = "int64")]
    I64,
    #[strum(to_string = "float8_e4m3fn")]
    F8E4M3,
    #[strum(to_string = "float8_e5m2")]
    F8E5M2,
    #[strum(to_string = "float8_e4m3fnuz")]
    F8E4M3Fnuz,
    #[strum(to_string = "float8_e5m2fnuz")]
    F8E5M2Fnuz,
    #[strum(to_string = "float16")]
    F16,
    #[strum(to_string = "bfloat16")]
    BF16,
    #[strum(to_string = "float32")]
    F32,
    #[strum(to_string = "float64")]
    F64,
    #[strum(to_string = "complex32")]
    C32,
    #[strum(to_string = "complex64")]
    C64,
    #[strum(to_string = "complex128")]
    C128,
    Bits8,
    Bits16,
    Bits32,
}

impl DType {
    /// Every type, indexed by its discriminant.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// Bytes per element.
    pub const fn size(self) -> usize {
        use DType::*;
        match self {
            Bool | U8 | I8 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | Bits8 => 1,
            U16 | I16 | F16 | BF16 | Bits16 => 2,
            U32 | I32 | F32 | C32 | Bits32 => 4,
            U64 | I64 | F64 | C64 => 8,
            C128 => 16,
        }
    }

    /// The name that torch gives the type.
    pub const fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }

    /// Whether it is a signed or unsigned integer, which `bool` is not.
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64)
    }

    /// Whether it is a real floating-point type.
    pub const fn is_float(self) -> bool {
        use DType::*;
        matches!(self, F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F16 | BF16 | F32 | F64)
    }

    /// The type of a complex number's two halves.
    pub const fn real_part(self) -> Option<Self> {
        match self {
            Self::C32 => Some(Self::F16),
            Self::C64 => Some(Self::F32),
            Self::C128 => Some(Self::F64),
            _ => None,
        }
    }

    /// Whether `reduce` has a meaning on this type.
    pub const fn supports(self, reduce: ReduceOp) -> bool {
        use ReduceOp::*;
        let exact = self.is_integer() || matches!(self, Self::Bool);
        let complex = self.real_part().is_some();
        match reduce {
            Sum => exact || self.is_float() || complex,
            Avg => self.is_integer() || self.is_float() || complex,
            PreMulSum => self.is_float() || complex,
            Product | Min | Max => exact || self.is_float(),
            BitAnd | BitOr | BitXor => exact,
        }
    }
}

/// How the ranks' elements combine. Integers wrap, and their average rounds toward zero.
/// On `bool`, sum and maximum are OR; product and minimum are AND.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[strum(serialize_all = "UPPERCASE")]
#[repr(u8)]
#[allow(missing_docs, reason = "each is the reduction that torch gives this name")]
pub enum ReduceOp {
    #[default]
    Sum,
    Avg,
    Product,
    Min,
    Max,
    #[strum(to_string = "BAND")]
    BitAnd,
    #[strum(to_string = "BOR")]
    BitOr,
    #[strum(to_string = "BXOR")]
    BitXor,
    /// Each rank scales its input by its own [`Factor`], then the ranks sum.
    #[strum(to_string = "PREMUL_SUM")]
    PreMulSum,
}

impl ReduceOp {
    /// Every reduction, indexed by its discriminant.
    pub const ALL: &[Self] = Self::VARIANTS;
}

/// The scale of [`ReduceOp::PreMulSum`]. Ranks may pass different ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    /// The value itself.
    Host(f64),
    /// The address of one element of the operation's type in GPU memory.
    Device(usize),
}
