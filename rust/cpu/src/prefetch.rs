//! Hints to the cache. They have no other effect, whatever the address, and none at all off x86-64.

#[inline(always)]
pub fn for_reading(_addr: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_addr as _);
    }
}

#[inline(always)]
pub fn for_writing(_addr: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _addr, options(nostack, readonly, preserves_flags));
    }
}
