//! What reductions do to accumulators. Every operator is commutative bit for bit, NaN payloads
//! aside, which is what lets either of two ranks do an addition.

pub trait Operator<W> {
    /// Applies to each rank's input.
    #[inline(always)]
    fn prepare(value: W, _factor: f64) -> W {
        value
    }

    fn combine(a: W, b: W) -> W;

    /// Applies to the result, before it is rounded.
    #[inline(always)]
    fn finish(value: W, _ranks: usize) -> W {
        value
    }
}

pub struct Sum;
pub struct Mean;
pub struct ScaledSum;
pub struct Product;
pub struct Min;
pub struct Max;
pub struct And;
pub struct Or;
pub struct Xor;

macro_rules! operator {
    ($operator:ty, [$($wide:ty),*], $methods:tt) => {$(operator!(@one $operator, $wide, $methods);)*};
    (@one $operator:ty, $wide:ty, {
        $($method:ident($value:ident, $other:ident $(: $type:ty)?) => $body:expr;)*
    }) => {
        const _: () = {
            type W = $wide;
            impl Operator<W> for $operator {$(
                #[inline(always)]
                fn $method($value: W, $other: operator!(@or W $(, $type)?)) -> W {
                    $body
                }
            )*}
        };
    };
    (@or $default:ty) => { $default };
    (@or $default:ty, $type:ty) => { $type };
}

operator!(Sum, [u8, u16, u32, u64], { combine(a, b) => a.wrapping_add(b); });
operator!(Product, [u8, u16, u32, u64], { combine(a, b) => a.wrapping_mul(b); });
operator!(And, [u8, u16, u32, u64], { combine(a, b) => a & b; });
operator!(Or, [u8, u16, u32, u64], { combine(a, b) => a | b; });
operator!(Xor, [u8, u16, u32, u64], { combine(a, b) => a ^ b; });
operator!(Min, [u8, i8, u16, i16, u32, i32, u64, i64], { combine(a, b) => a.min(b); });
operator!(Max, [u8, i8, u16, i16, u32, i32, u64, i64], { combine(a, b) => a.max(b); });
operator!(Mean, [i64, i128], {
    combine(a, b) => a.wrapping_add(b);
    finish(sum, ranks: usize) => sum / ranks as W;
});

operator!(Sum, [f32, f64], { combine(a, b) => a + b; });
operator!(Product, [f32, f64], { combine(a, b) => a * b; });
operator!(Mean, [f32, f64], {
    combine(a, b) => a + b;
    finish(sum, ranks: usize) => sum / ranks as W;
});
operator!(ScaledSum, [f32, f64], {
    prepare(value, factor: f64) => value * factor as W;
    combine(a, b) => a + b;
});
// NaN wins, and negative zero is the smaller zero.
operator!(Min, [f32, f64], {
    combine(a, b) => {
        let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
        W::from_bits(one.to_bits() | other.to_bits())
    };
});
operator!(Max, [f32, f64], { combine(a, b) => -Min::combine(-a, -b); });
