//! One block of [`Format`]. The arithmetic is that of the GPU's kernel, operation for operation.

use super::floats::F8E4M3;
use super::numbers::Number;
use rsccl_core::quantized::{BLOCK, Format};

pub type Values = [f32; BLOCK];

const SCALE_BYTES: usize = size_of::<f32>();
/// A little under the largest float, so that the scale times the top level cannot overflow.
const MOST_MAGNITUDE: f32 = f32::from_bits(0x7f7f_fff0);
/// Adding this rounds to an integer, with ties to even, and leaves it in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// A format as a type, so that each gets its own vector loops.
pub trait Codec {
    const FORMAT: Format;

    /// Adds the values of `block` to `sums`.
    #[inline(always)]
    fn add(block: &[u8], sums: &mut Values) {
        let (scale, bytes) = block.split_first_chunk::<SCALE_BYTES>().expect("a block has a scale");
        let (format, scale) = (Self::FORMAT, f32::from_le_bytes(*scale));
        let codes = unpack(format, bytes);
        if scale > 0. {
            for lane in 0..BLOCK {
                sums[lane] += level_of(format, codes[lane]) * scale;
            }
        } else {
            add_special(format, -scale, &codes, sums);
        }
    }

    /// Fills `block`. With `keeps_loss`, it leaves in `values` what rounding lost.
    #[inline(always)]
    fn encode(values: &mut Values, block: &mut [u8], keeps_loss: bool) {
        let format = Self::FORMAT;
        // As integers, infinity and NaN are the largest magnitudes, and the search vectorizes.
        let mut most = 0;
        for value in values.iter() {
            most = most.max(value.abs().to_bits());
        }
        let most = f32::from_bits(most);
        let mut codes = [0; BLOCK];
        let scale = if most.is_finite() {
            round(format, scale_for(most, format.top), values, &mut codes, keeps_loss)
        } else {
            -round_special(format, values, &mut codes)
        };
        block[..SCALE_BYTES].copy_from_slice(&scale.to_le_bytes());
        pack(format, &codes, &mut block[SCALE_BYTES..]);
    }
}

pub struct Fp8;
pub struct Int8;
pub struct Int4;

impl Codec for Fp8 {
    const FORMAT: Format = Format::FP8;
}

impl Codec for Int8 {
    const FORMAT: Format = Format::INT8;
}

impl Codec for Int4 {
    const FORMAT: Format = Format::INT4;
}

/// It is at least the smallest normal float, so its inverse is finite.
#[inline(always)]
fn scale_for(most: f32, top: f32) -> f32 {
    (most.min(MOST_MAGNITUDE) / top).max(f32::MIN_POSITIVE)
}

/// Finds the codes of finite values, and returns `scale`.
#[inline(always)]
fn round(
    format: Format,
    scale: f32,
    values: &mut Values,
    codes: &mut [u8; BLOCK],
    keeps_loss: bool,
) -> f32 {
    let inverse = 1. / scale;
    for lane in 0..BLOCK {
        codes[lane] = code_of(format, values[lane] * inverse);
    }
    if keeps_loss {
        for lane in 0..BLOCK {
            values[lane] -= level_of(format, codes[lane]) * scale;
        }
    }
    scale
}

/// [`round`] for a block with an infinity or a NaN. Those lose nothing.
#[cold]
fn round_special(format: Format, values: &mut Values, codes: &mut [u8; BLOCK]) -> f32 {
    let given = *values;
    *values = given.map(|value| if value.is_finite() { value } else { 0. });
    let most = values.iter().fold(0., |most, value| value.abs().max(most));
    let scale = round(format, scale_for(most, format.below_top), values, codes, true);
    for (code, value) in codes.iter_mut().zip(given) {
        if value.is_nan() {
            *code = format.nan;
        } else if value.is_infinite() {
            *code = code_of(format, format.top.copysign(value));
        }
    }
    scale
}

#[cold]
fn add_special(format: Format, scale: f32, codes: &[u8; BLOCK], sums: &mut Values) {
    for (sum, &code) in sums.iter_mut().zip(codes) {
        *sum += match level_of(format, code) {
            _ if code == format.nan => f32::NAN,
            level if level.abs() == format.top => level * f32::INFINITY,
            level => level * scale,
        };
    }
}

#[inline(always)]
fn code_of(format: Format, level: f32) -> u8 {
    if format.is_float {
        F8E4M3::narrow(level).0
    } else {
        (level + ROUNDER).to_bits() as u8 & u8::MAX >> (8 - format.bits)
    }
}

#[inline(always)]
fn level_of(format: Format, code: u8) -> f32 {
    if format.is_float {
        F8E4M3(code).widen()
    } else {
        let unused = 32 - format.bits;
        (i32::from(code) << unused >> unused) as f32
    }
}

#[inline(always)]
fn pack(format: Format, codes: &[u8; BLOCK], bytes: &mut [u8]) {
    if format.bits == 8 {
        return bytes[..BLOCK].copy_from_slice(codes);
    }
    for (index, byte) in bytes[..BLOCK / 2].iter_mut().enumerate() {
        *byte = codes[index] | codes[index + BLOCK / 2] << 4;
    }
}

#[inline(always)]
fn unpack(format: Format, bytes: &[u8]) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    if format.bits == 8 {
        codes.copy_from_slice(&bytes[..BLOCK]);
        return codes;
    }
    for (index, byte) in bytes[..BLOCK / 2].iter().enumerate() {
        (codes[index], codes[index + BLOCK / 2]) = (byte & 0xf, byte >> 4);
    }
    codes
}
