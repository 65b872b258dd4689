//! Asks the processor for memory ahead of its use. A write to a socket empties the caches, so the
//! work after it would otherwise wait for one miss after another.
#![allow(unsafe_code)]

use std::sync::Arc;

const CACHE_LINE_BYTES: usize = 64;
const VALUE_LINES_MAX: usize = 3;

/// A hint, for which any address will do. It does nothing on other processors than x86-64.
#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, which reads nothing and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for the start of `value`.
#[inline(always)]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    let (start, len) = (std::ptr::from_ref(value).cast::<u8>(), size_of_val(value));
    // A fixed number of hints has no branch to mispredict.
    for line in 0..VALUE_LINES_MAX {
        prefetch(start.wrapping_add(len.saturating_sub(1).min(line * CACHE_LINE_BYTES)));
    }
}

/// Asks for the two reference counts, which lie just before the value.
#[inline(always)]
pub fn prefetch_counts<T: ?Sized>(shared: &Arc<T>) {
    prefetch(Arc::as_ptr(shared).cast::<u8>().wrapping_sub(2 * size_of::<usize>()));
}
