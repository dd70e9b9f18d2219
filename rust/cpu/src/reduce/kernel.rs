//! The loop. It works on blocks that fit in registers, which the compiler turns into vectors, and
//! passes over every term and output once.

use super::Isa;
use super::numbers::Number;
use super::operators::Operator;
use crate::prefetch;
use rsccl_core::schedule::{Form, Reduction, Term};

const BLOCK: usize = 64;
const SHORT_BLOCK: usize = 8;
/// The processor's own prefetcher stops at every page boundary.
const PREFETCH_BYTES: usize = 1536;
const CACHE_LINE: usize = 64;

/// The arguments of [`Fabric::reduce`](rsccl_core::schedule::Fabric::reduce).
pub struct Job<'a> {
    pub reduction: Reduction,
    pub count: usize,
    pub terms: &'a [Term],
    pub form: Form,
    pub outputs: &'a [usize],
}

/// Has the conditions of [`Job::run`].
pub type Kernel = unsafe fn(&Job);

pub fn kernel<T: Number, O: Operator<T::Wide>>(isa: Isa) -> Kernel {
    match isa {
        Isa::Portable => run::<T, O>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => run_avx2::<T, O>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => run_avx512::<T, O>,
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn run_avx2<T: Number, O: Operator<T::Wide>>(job: &Job) {
    // SAFETY: the conditions are the same.
    unsafe { run::<T, O>(job) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
unsafe fn run_avx512<T: Number, O: Operator<T::Wide>>(job: &Job) {
    // SAFETY: the conditions are the same.
    unsafe { run::<T, O>(job) }
}

#[inline(always)]
unsafe fn run<T: Number, O: Operator<T::Wide>>(job: &Job) {
    debug_assert_eq!(size_of::<T::Wide>(), job.reduction.size(Form::Partial));
    let mut at = 0;
    // SAFETY: every block lies within the first `count` values.
    unsafe {
        while at + BLOCK <= job.count {
            prefetch_block::<T>(job, at + PREFETCH_BYTES / size_of::<T>());
            block::<T, O, BLOCK>(job, at);
            at += BLOCK;
        }
        while at + SHORT_BLOCK <= job.count {
            block::<T, O, SHORT_BLOCK>(job, at);
            at += SHORT_BLOCK;
        }
        for at in at..job.count {
            block::<T, O, 1>(job, at);
        }
    }
}

/// It stays within the terms, since what lies beyond may be in use by another rank.
#[inline(always)]
fn prefetch_block<T>(job: &Job, at: usize) {
    if at + BLOCK <= job.count {
        for term in job.terms.iter().filter(|term| term.form == Form::Element) {
            for line in 0..BLOCK * size_of::<T>() / CACHE_LINE {
                prefetch::for_reading(term.addr + at * size_of::<T>() + line * CACHE_LINE);
            }
        }
    }
}

/// Reduces the `N` values from index `at`. It reads them all before it writes any.
#[inline(always)]
unsafe fn block<T: Number, O: Operator<T::Wide>, const N: usize>(job: &Job, at: usize) {
    // SAFETY: the caller keeps the block within every term and output.
    unsafe {
        let mut sums = load::<T, O, N>(&job.terms[0], at);
        for term in &job.terms[1..] {
            let values = load::<T, O, N>(term, at);
            for lane in 0..N {
                sums[lane] = O::combine(sums[lane], values[lane]);
            }
        }
        match job.form {
            Form::Partial => store(job.outputs, at, sums),
            Form::Element => {
                for sum in &mut sums {
                    *sum = O::finish(*sum, job.reduction.ranks);
                }
                store(job.outputs, at, T::narrow_all(sums));
            }
        }
    }
}

#[inline(always)]
unsafe fn load<T: Number, O: Operator<T::Wide>, const N: usize>(
    term: &Term,
    at: usize,
) -> [T::Wide; N] {
    // SAFETY: the caller keeps the block within the term, and any bits make a number.
    unsafe {
        if term.form == Form::Partial {
            return read(term.addr, at);
        }
        let mut values = T::widen_all(read(term.addr, at));
        for value in &mut values {
            *value = O::prepare(*value, term.factor);
        }
        values
    }
}

#[inline(always)]
unsafe fn read<V, const N: usize>(addr: usize, at: usize) -> [V; N] {
    // SAFETY: the caller keeps the block within the term.
    unsafe { (addr as *const V).add(at).cast::<[V; N]>().read_unaligned() }
}

#[inline(always)]
unsafe fn store<V: Copy, const N: usize>(outputs: &[usize], at: usize, values: [V; N]) {
    for &addr in outputs {
        // SAFETY: the caller keeps the block within the output.
        unsafe { (addr as *mut V).add(at).cast::<[V; N]>().write_unaligned(values) };
    }
}
