//! Stores that go past the cache, for long transfers to another core.
//!
//! AMD's cores have a last-level cache for each few of them. A line takes three times as long from
//! another of those as from memory, and a rank cannot know where its peer runs.

use rsccl_core::schedule::Span;

/// A later releasing store publishes the bytes, as after any other copy.
///
/// # Safety
/// `from` is readable, and as many bytes at `to` are writable and apart from it.
pub unsafe fn copy(to: usize, from: Span) {
    #[cfg(target_arch = "x86_64")]
    if *x86::IS_AMD {
        // SAFETY: the conditions are the same.
        return unsafe { x86::stream(to, from) };
    }
    // SAFETY: as above.
    unsafe { copy_plainly(to, from) }
}

/// # Safety
/// As for [`copy`].
#[inline]
pub unsafe fn copy_plainly(to: usize, from: Span) {
    // SAFETY: the caller vouches for both.
    unsafe { (to as *mut u8).copy_from_nonoverlapping(from.addr as _, from.len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Span, copy_plainly};
    use std::arch::x86_64::{__cpuid, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    use std::sync::LazyLock;

    const LINE: usize = 64;

    // The older Rust that rsccl supports has `__cpuid` as unsafe.
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 processor has the instruction.
    pub static IS_AMD: LazyLock<bool> =
        LazyLock::new(|| unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Auth");

    pub unsafe fn stream(to: usize, from: Span) {
        let start = (to.wrapping_neg() % LINE).min(from.len);
        let end = from.len - (from.len - start) % LINE;
        // SAFETY: all ranges lie within the caller's, the stores are aligned, and the fence orders
        // them before any later one.
        unsafe {
            copy_plainly(to, from.window(0, start));
            copy_plainly(to + end, from.window(end, LINE));
            for line in (start..end).step_by(LINE) {
                for at in [0, 16, 32, 48].map(|offset| line + offset) {
                    _mm_stream_si128((to + at) as _, _mm_loadu_si128((from.addr + at) as _));
                }
            }
            _mm_sfence();
        }
    }

    #[test]
    fn any_length_and_alignment_is_copied_and_nothing_else() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..70).flat_map(|start| (0..250).map(move |len| (start, len))) {
            let (mut room, from) = (vec![0_u8; 400], &source[start % 5..][..len]);
            let span = Span { addr: from.as_ptr() as usize, len };
            // SAFETY: both are long enough.
            unsafe { stream(room.as_mut_ptr() as usize + start, span) };
            assert_eq!(room, [&vec![0; start], from, &vec![0; 400 - start - len]].concat());
        }
    }
}
