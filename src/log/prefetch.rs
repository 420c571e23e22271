//! Asks the processor for memory that is about to be used.

pub(super) const CACHE_LINE_SIZE: usize = 64;

/// Fetches up to `size` bytes of the buffer's spare capacity. Writes that miss the cache would wait one after another.
#[inline(always)]
pub(super) fn prefetch_spare(buffer: &mut Vec<u8>, size: usize) {
    let spare = buffer.spare_capacity_mut();
    for byte in spare[..size.min(spare.len())].iter().step_by(CACHE_LINE_SIZE) {
        prefetch(byte);
    }
}

/// Fetches as much of a packed message as usually has its routing key and its first headers.
#[inline(always)]
pub fn prefetch_start(message: &[u8]) {
    for byte in message.iter().step_by(CACHE_LINE_SIZE).take(3) {
        prefetch(byte);
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(unsafe_code, reason = "the standard library has no stable call for this")]
pub fn prefetch<Value>(value: &Value) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch is only a hint, and every x86-64 processor has it.
    unsafe { _mm_prefetch(std::ptr::from_ref(value).cast(), _MM_HINT_T0) };
}

#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch<Value>(_: &Value) {}
