//! Vector instructions, chosen at run time, so that one binary runs on any processor.

/// Runs `work`, compiled for AVX2 and BMI2 if the processor has them. Only what is inlined into it gains.
#[inline(always)]
pub fn widely<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has both.
        return unsafe { wide(work) };
    }
    work()
}

/// Asks for the start of some bytes to be brought into the cache.
#[inline(always)]
pub fn prefetch(_bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction, and it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_bytes.as_ptr().cast());
        _mm_prefetch::<_MM_HINT_T0>(_bytes.as_ptr().wrapping_add(63).cast());
    }
}
