//! The passes of a quantized reduction. One loop is compiled for each type, format and instruction
//! set.

use super::Isa;
use super::blocks::{Codec, Fp8, Int4, Int8, Values};
use super::floats::{Bf16, F16};
use super::numbers::Number;
use crate::prefetch;
use rsccl_core::DType;
use rsccl_core::quantized::{BLOCK, Conversion, Format, Task};
use std::slice;

/// The processor's own prefetcher stops at every page boundary.
const BLOCKS_AHEAD: usize = 6;
const CACHE_LINE: usize = 64;

/// Has the conditions of [`convert`].
type Kernel = unsafe fn(&Conversion);

/// # Safety
/// The places that `job`'s task uses are valid and apart, and `isa` is available.
pub unsafe fn convert(job: &Conversion, isa: Isa) {
    let kernel = match job.dtype {
        DType::F32 => select::<f32>(job.format, isa),
        DType::BF16 => select::<Bf16>(job.format, isa),
        #[cfg(target_arch = "x86_64")]
        DType::F16 if isa != Isa::Portable => select::<super::floats::F16c>(job.format, isa),
        DType::F16 => select::<F16>(job.format, isa),
        dtype => unreachable!("{dtype} is not quantized"),
    };
    // SAFETY: the conditions are the same.
    unsafe { kernel(job) }
}

fn select<T: Number<Wide = f32>>(format: Format, isa: Isa) -> Kernel {
    match format {
        Format { is_float: true, .. } => kernel::<T, Fp8>(isa),
        Format { bits: 8, .. } => kernel::<T, Int8>(isa),
        _ => kernel::<T, Int4>(isa),
    }
}

fn kernel<T: Number<Wide = f32>, C: Codec>(isa: Isa) -> Kernel {
    match isa {
        Isa::Portable => each_block::<T, C>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => each_block_avx2::<T, C>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => each_block_avx512::<T, C>,
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn each_block_avx2<T: Number<Wide = f32>, C: Codec>(job: &Conversion) {
    // SAFETY: the conditions are the same.
    unsafe { each_block::<T, C>(job) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
unsafe fn each_block_avx512<T: Number<Wide = f32>, C: Codec>(job: &Conversion) {
    // SAFETY: the conditions are the same.
    unsafe { each_block::<T, C>(job) }
}

#[inline(always)]
unsafe fn each_block<T: Number<Wide = f32>, C: Codec>(job: &Conversion) {
    let block_bytes = C::FORMAT.bytes(BLOCK);
    for index in 0..job.count.div_ceil(BLOCK) {
        let (offset, count) = (index * block_bytes, BLOCK.min(job.count - index * BLOCK));
        let elements = (job.elements as *mut T).wrapping_add(index * BLOCK);
        for line in (0..BLOCK * size_of::<T>()).step_by(CACHE_LINE) {
            prefetch::for_reading(elements.wrapping_add(BLOCKS_AHEAD * BLOCK) as usize + line);
        }
        let mut values = [0.; BLOCK];
        // SAFETY: the block lies within the elements, each run and the target.
        unsafe {
            if job.task == Task::Encode {
                values = load(elements, count);
            }
            for run in 0..job.runs as usize {
                let source = (job.sources + run * job.stride + offset) as *const u8;
                C::add(slice::from_raw_parts(source, block_bytes), &mut values);
            }
            if job.task != Task::Encode && job.divisor != 1. {
                for value in &mut values {
                    *value /= job.divisor;
                }
            }
            if job.task != Task::Decode {
                let target = slice::from_raw_parts_mut((job.target + offset) as _, block_bytes);
                C::encode(&mut values, target, job.keeps_loss);
                if !job.keeps_loss {
                    continue;
                }
            }
            if job.task == Task::Recode {
                let earlier = load(elements, count);
                for lane in 0..BLOCK {
                    values[lane] = earlier[lane] + values[lane] * job.divisor;
                }
            }
            store(elements, count, values);
        }
    }
}

/// Up to a block of elements, padded with zeros.
#[inline(always)]
unsafe fn load<T: Number<Wide = f32>>(from: *const T, count: usize) -> Values {
    let mut elements = [T::default(); BLOCK];
    // SAFETY: the caller vouches for `count` elements.
    unsafe {
        match count {
            BLOCK => elements = from.cast::<[T; BLOCK]>().read(),
            _ => from.copy_to_nonoverlapping(elements.as_mut_ptr(), count),
        }
    }
    T::widen_all(elements)
}

#[inline(always)]
unsafe fn store<T: Number<Wide = f32>>(to: *mut T, count: usize, values: Values) {
    let elements = T::narrow_all(values);
    // SAFETY: the caller vouches for `count` elements.
    unsafe {
        match count {
            BLOCK => to.cast::<[T; BLOCK]>().write(elements),
            _ => to.copy_from_nonoverlapping(elements.as_ptr(), count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Encodes `elements`, recodes the sum of two copies and decodes that. Returns all three.
    fn passes(isa: Isa, format: Format, dtype: DType, words: &[u32]) -> [Vec<u32>; 3] {
        let count = 4 * words.len() / dtype.size();
        let (mut loss, mut result) = (words.to_vec(), words.to_vec());
        let mut blocks = vec![0u32; 2 * format.bytes(count) / 4];
        let first = blocks.as_mut_ptr() as usize;
        let second = first + format.bytes(count);
        let job = |task, elements: &mut [u32], sources, runs, target| Conversion {
            elements: elements.as_mut_ptr() as usize,
            count,
            sources,
            stride: 0,
            target,
            runs,
            divisor: runs as f32,
            format,
            task,
            dtype,
            keeps_loss: true,
        };
        // SAFETY: each vector has room for `count` elements, and the instruction set is available.
        unsafe {
            convert(&job(Task::Encode, &mut loss, 0, 0, first), isa);
            convert(&job(Task::Recode, &mut loss, first, 2, second), isa);
            convert(&job(Task::Decode, &mut result, second, 1, 0), isa);
        }
        [loss, blocks, result]
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn every_instruction_set_gives_the_same_bits(
            format in prop::sample::select(&[Format::FP8, Format::INT8, Format::INT4]),
            dtype in prop::sample::select(&[DType::F32, DType::F16, DType::BF16]),
            words in prop::collection::vec(any::<u32>(), 1..300),
            mask in prop::sample::select(&[u32::MAX, 0x87ff_87ff, 0x8001_8001]),
        ) {
            let words: Vec<_> = words.iter().map(|word| word & mask).collect();
            let portable = passes(Isa::Portable, format, dtype, &words);
            for isa in Isa::available() {
                prop_assert_eq!(&passes(isa, format, dtype, &words), &portable, "{:?}", isa);
            }
        }
    }
}
