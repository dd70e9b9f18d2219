//! Floats narrower than `f32`. The conversions are free of branches, so that they vectorize.

use super::numbers::{Number, number};

const F32_SIGN: u32 = 1 << 31;
const F32_INFINITY: u32 = 0xff << 23;

/// How a format spells what is not a finite number. What overflows without an infinity is NaN.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    Ieee,
    /// No infinity. NaN has every bit of the magnitude set.
    Finite,
    /// No infinity. NaN takes the place of negative zero.
    FiniteUnsignedZero,
}

#[derive(Clone, Copy)]
struct Format {
    bits: u32,
    mantissa: u32,
    bias: u32,
    specials: Specials,
}

impl Format {
    #[inline(always)]
    const fn sign(self) -> u32 {
        1 << (self.bits - 1)
    }

    #[inline(always)]
    const fn infinity(self) -> u32 {
        self.sign() - (1 << self.mantissa)
    }

    /// The smallest subnormal, times two to the power of `scale`.
    #[inline(always)]
    const fn unit(self, scale: u32) -> f32 {
        f32::from_bits((128 + scale - self.bias - self.mantissa) << 23)
    }

    #[inline(always)]
    fn widen(self, code: u32) -> f32 {
        let magnitude = code & (self.sign() - 1);
        let shifted = magnitude << (23 - self.mantissa);
        let subnormal = (magnitude as i32 as f32 * self.unit(0)).to_bits();
        let normal = shifted + ((127 - self.bias) << 23);
        let finite = if magnitude < 1 << self.mantissa { subnormal } else { normal };
        let bits = match self.specials {
            Specials::Ieee if magnitude >= self.infinity() => shifted | F32_INFINITY,
            Specials::Finite if magnitude == self.sign() - 1 => f32::NAN.to_bits(),
            Specials::FiniteUnsignedZero if code == self.sign() => f32::NAN.to_bits(),
            _ => finite,
        };
        f32::from_bits(bits | (code & self.sign()) << (32 - self.bits))
    }

    #[inline(always)]
    fn narrow(self, value: f32) -> u32 {
        let sign = (value.to_bits() & F32_SIGN) >> (32 - self.bits);
        let bits = value.to_bits() & !F32_SIGN;
        // Beside a number this large, the addition itself rounds to a whole number of units.
        let anchor = self.unit(23);
        let subnormal = (f32::from_bits(bits) + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let normal = round_off(bits.wrapping_sub((127 - self.bias) << 23), 23 - self.mantissa);
        let magnitude = if bits < (128 - self.bias) << 23 { subnormal } else { normal };
        match self.specials {
            Specials::Ieee if value.is_nan() => self.infinity() | 1 << (self.mantissa - 1),
            Specials::Ieee => magnitude.min(self.infinity()) | sign,
            Specials::Finite if magnitude >= self.sign() - 1 => self.sign() - 1,
            Specials::FiniteUnsignedZero if magnitude >= self.sign() => self.sign(),
            Specials::FiniteUnsignedZero if magnitude == 0 => 0,
            _ => magnitude | sign,
        }
    }
}

/// Drops the lowest `dropped` bits, rounding to nearest with ties to even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

macro_rules! formats {
    ($($name:ident($code:ty): $mantissa:literal, $bias:literal, $specials:ident;)*) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(pub $code);

        impl $name {
            const FORMAT: Format = Format {
                bits: <$code>::BITS,
                mantissa: $mantissa,
                bias: $bias,
                specials: Specials::$specials,
            };
        }

        number!(
            $name => f32,
            |value| Self::FORMAT.widen(value.0.into()),
            |sum| Self(Self::FORMAT.narrow(sum) as $code)
        );
    )*};
}

formats! {
    F16(u16): 10, 15, Ieee;
    F8E5M2(u8): 2, 15, Ieee;
    F8E4M3(u8): 3, 7, Finite;
    F8E5M2Fnuz(u8): 2, 16, FiniteUnsignedZero;
    F8E4M3Fnuz(u8): 3, 8, FiniteUnsignedZero;
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

number!(
    Bf16 => f32,
    |value| f32::from_bits(u32::from(value.0) << 16),
    |sum| Self(round_off(f32::narrow(sum).to_bits(), 16) as u16)
);

/// [`F16`], converted by the processor. It is for kernels whose instruction set has F16C.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F16c(u16);

#[cfg(target_arch = "x86_64")]
impl Number for F16c {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        F16(self.0).widen()
    }

    #[inline(always)]
    fn narrow(sum: f32) -> Self {
        Self(F16::narrow(sum).0)
    }

    #[inline(always)]
    fn widen_all<const N: usize>(values: [Self; N]) -> [f32; N] {
        use std::arch::x86_64::*;
        let mut wide = [0.0; N];
        for at in (0..N / 8).map(|vector| 8 * vector) {
            // SAFETY: eight values follow `at` in both arrays, and the processor has F16C.
            unsafe {
                let halves = _mm_loadu_si128(values.as_ptr().add(at).cast());
                _mm256_storeu_ps(wide.as_mut_ptr().add(at), _mm256_cvtph_ps(halves));
            }
        }
        for lane in N / 8 * 8..N {
            wide[lane] = values[lane].widen();
        }
        wide
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(sums: [f32; N]) -> [Self; N] {
        use std::arch::x86_64::*;
        let (sums, mut values) = (f32::narrow_all(sums), [Self(0); N]);
        for at in (0..N / 8).map(|vector| 8 * vector) {
            // SAFETY: eight values follow `at` in both arrays, and the processor has F16C.
            unsafe {
                let wide = _mm256_loadu_ps(sums.as_ptr().add(at));
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                _mm_storeu_si128(values.as_mut_ptr().add(at).cast(), halves);
            }
        }
        for lane in N / 8 * 8..N {
            values[lane] = Self::narrow(sums[lane]);
        }
        values
    }
}
