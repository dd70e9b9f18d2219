//! Codes a run of values as blocks. What is left after the last whole block follows as it is.

use super::planes::{self, HEADER, Plane, VALUES, advance};
use rsccl_core::DType;

/// The bytes of a value. Any bits come back unchanged, so a wrong width costs only the saving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Width {
    /// bfloat16 and float16.
    Half = 2,
    /// float32.
    Single = 4,
}

impl Width {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::BF16 | DType::F16 => Some(Self::Half),
            DType::F32 => Some(Self::Single),
            _ => None,
        }
    }
}

/// The room that [`Coder::encode`] needs for `bytes`.
pub const fn longest_code(bytes: usize) -> usize {
    bytes + bytes / VALUES * HEADER
}

/// The codec, compiled for an instruction set that this processor has. All give the same bytes.
#[derive(Clone, Copy)]
pub struct Coder {
    encode: unsafe fn(Width, &[u8], &mut [u8]) -> usize,
    decode: unsafe fn(Width, &[u8], &mut [u8]) -> Option<()>,
}

#[cfg(target_arch = "x86_64")]
macro_rules! coder_for {
    ($($feature:tt),+) => {{
        $(#[target_feature(enable = $feature)])+
        fn vector_encode(width: Width, values: &[u8], code: &mut [u8]) -> usize {
            encode(width, values, code)
        }
        $(#[target_feature(enable = $feature)])+
        fn vector_decode(width: Width, code: &[u8], values: &mut [u8]) -> Option<()> {
            decode(width, code, values)
        }
        let is_available = $(std::arch::is_x86_feature_detected!($feature))&&+;
        is_available.then_some(Coder { encode: vector_encode, decode: vector_decode })
    }};
}

impl Coder {
    /// From slowest to fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = [coder_for!("avx2", "bmi1"), coder_for!("avx512bw", "avx512vl", "bmi1")];
        #[cfg(not(target_arch = "x86_64"))]
        let vector: [Option<Self>; 0] = [];
        [Self { encode, decode }].into_iter().chain(vector.into_iter().flatten())
    }

    pub fn best() -> Self {
        Self::available().last().expect("one is portable")
    }

    /// Gives the length of the code.
    pub fn encode(self, width: Width, values: &[u8], code: &mut [u8]) -> usize {
        // SAFETY: the processor has the instructions.
        unsafe { (self.encode)(width, values, code) }
    }

    /// Fails unless `code` is that of just as many bytes as `values` has.
    pub fn decode(self, width: Width, code: &[u8], values: &mut [u8]) -> Option<()> {
        // SAFETY: as above.
        unsafe { (self.decode)(width, code, values) }
    }
}

#[inline(always)]
fn encode(width: Width, values: &[u8], code: &mut [u8]) -> usize {
    match width {
        Width::Half => encode_blocks::<2>(values, code),
        Width::Single => encode_blocks::<4>(values, code),
    }
}

#[inline(always)]
fn decode(width: Width, code: &[u8], values: &mut [u8]) -> Option<()> {
    match width {
        Width::Half => decode_blocks::<2>(code, values),
        Width::Single => decode_blocks::<4>(code, values),
    }
}

/// A value as the bytes of its planes, the first lowest. Turning its upper half left by a bit moves
/// the sign down, and leaves the exponent at the top of that half.
#[inline(always)]
fn to_planes<const N: usize>(bytes: [u8; N]) -> u32 {
    let mut word = [0; 4];
    word[4 - N..].copy_from_slice(&bytes);
    let word = u32::from_le_bytes(word);
    word << 16 | u32::from(((word >> 16) as u16).rotate_right(7))
}

#[inline(always)]
fn from_planes<const N: usize>(word: u32) -> [u8; N] {
    let value = word >> 16 | u32::from((word as u16).rotate_left(7)) << 16;
    *value.to_le_bytes().last_chunk().expect("a value has at most four bytes")
}

#[inline(always)]
fn encode_blocks<const N: usize>(values: &[u8], mut code: &mut [u8]) -> usize {
    let (room, (blocks, _)) = (code.len(), values.as_chunks::<N>().0.as_chunks::<VALUES>());
    let mut planes = Planes([[0; VALUES]; N]);
    for block in blocks {
        for (index, plane) in planes.0.iter_mut().enumerate() {
            for (byte, value) in plane.iter_mut().zip(block) {
                *byte = (to_planes(*value) >> (8 * index)) as u8;
            }
        }
        prefetch(block.as_ptr_range().end.cast(), size_of_val(block));
        planes::encode_exponents(&planes.0[0], &mut code);
        for plane in &planes.0[1..] {
            planes::encode_mantissas(plane, &mut code);
        }
    }
    let rest = &values[size_of_val(blocks)..];
    advance(&mut code, rest.len()).copy_from_slice(rest);
    room - code.len()
}

#[inline(always)]
fn decode_blocks<const N: usize>(mut code: &[u8], values: &mut [u8]) -> Option<()> {
    let (blocks, _) = values.as_chunks_mut::<N>().0.as_chunks_mut::<VALUES>();
    let (coded, mut planes) = (size_of_val(blocks), Planes([[0; VALUES]; N]));
    for block in blocks {
        planes::decode_exponents(&mut code, &mut planes.0[0])?;
        for plane in &mut planes.0[1..] {
            planes::decode_mantissas(&mut code, plane)?;
        }
        for (place, value) in block.iter_mut().enumerate() {
            let bytes = (0..N).map(|index| u32::from(planes.0[index][place]) << (8 * index));
            *value = from_planes(bytes.fold(0, |word, byte| word | byte));
        }
    }
    let rest = &mut values[coded..];
    (code.len() == rest.len()).then(|| rest.copy_from_slice(code))
}

/// A block is read in one burst, which the processor does not foresee.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(start: *const i8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset)) };
    }
}

/// Aligned, so that no vector spans two cache lines.
#[repr(align(64))]
struct Planes<const N: usize>([Plane; N]);
