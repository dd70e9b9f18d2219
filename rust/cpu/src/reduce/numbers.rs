//! Element types, each with the type that it accumulates in.

pub trait Number: Copy + Default {
    type Wide: Copy + Default;

    fn widen(self) -> Self::Wide;

    /// Rounds to nearest, ties to even. All NaNs become one, because which operand's payload an
    /// addition keeps is up to the compiler, and ranks must end with the same bits.
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all<const N: usize>(values: [Self; N]) -> [Self::Wide; N] {
        convert(values, Self::widen)
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(values: [Self::Wide; N]) -> [Self; N] {
        convert(values, Self::narrow)
    }
}

/// Unlike `array::map`, this is sure to be compiled with the instructions of its caller.
#[inline(always)]
fn convert<A: Copy, B: Copy + Default, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::default(); N];
    for lane in 0..N {
        to[lane] = f(from[lane]);
    }
    to
}

/// Implements [`Number`] from the two conversions.
macro_rules! number {
    ($number:ty => $wide:ty, |$value:ident| $widen:expr, |$sum:ident| $narrow:expr) => {
        impl Number for $number {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                let $value = self;
                $widen
            }

            #[inline(always)]
            fn narrow($sum: $wide) -> Self {
                $narrow
            }
        }
    };
}
pub(super) use number;

/// Any byte but zero is true.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bool(u8);

/// An integer that is summed in a type too wide to overflow.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Widened<T>(T);

macro_rules! integers {
    ($($integer:ty => $wide:ty),*) => {$(
        number!($integer => $integer, |value| value, |sum| sum);
        number!(Widened<$integer> => $wide, |value| value.0.into(), |sum| Self(sum as $integer));
    )*};
}

integers!(u8 => i64, i8 => i64, u16 => i64, i16 => i64, u32 => i64, i32 => i64);
integers!(u64 => i128, i64 => i128);
number!(Bool => u8, |value| (value.0 != 0).into(), |sum| Self(sum));
number!(f32 => f32, |value| value, |sum| if sum.is_nan() { f32::NAN } else { sum });
number!(f64 => f64, |value| value, |sum| if sum.is_nan() { f64::NAN } else { sum });
