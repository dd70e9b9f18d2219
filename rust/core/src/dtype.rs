//! Element types and the reductions defined on them.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// An element type. The `Bits` types stand for anything that moves but has no arithmetic.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum DType { $($variant,)* }

        impl DType {
            /// Every type, indexed by its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// The name that torch gives the type.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    U8 "uint8" 1,
    I8 "int8" 1,
    U16 "uint16" 2,
    I16 "int16" 2,
    U32 "uint32" 4,
    I32 "int32" 4,
    U64 "uint64" 8,
    I64 "int64" 8,
    F8E4M3 "float8_e4m3fn" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    C32 "complex32" 4,
    C64 "complex64" 8,
    C128 "complex128" 16,
    Bits8 "bits8" 1,
    Bits16 "bits16" 2,
    Bits32 "bits32" 4,
}

impl DType {
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64)
    }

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

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How the ranks' elements combine. Integers wrap, and their average rounds toward zero.
/// On `bool`, sum and maximum are OR; product and minimum are AND.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum ReduceOp {
    #[default]
    Sum,
    Avg,
    Product,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
    /// Each rank scales its input by its own [`Factor`], then the ranks sum.
    PreMulSum,
}

impl ReduceOp {
    /// Every reduction, indexed by its discriminant.
    pub const ALL: &[Self] = {
        use ReduceOp::*;
        &[Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor, PreMulSum]
    };
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "SUM",
            Self::Avg => "AVG",
            Self::Product => "PRODUCT",
            Self::Min => "MIN",
            Self::Max => "MAX",
            Self::BitAnd => "BAND",
            Self::BitOr => "BOR",
            Self::BitXor => "BXOR",
            Self::PreMulSum => "PREMUL_SUM",
        })
    }
}

/// The scale of [`ReduceOp::PreMulSum`]. Ranks may pass different ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    Host(f64),
    /// The address of one element of the operation's type in GPU memory.
    Device(usize),
}
