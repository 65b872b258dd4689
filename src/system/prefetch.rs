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

/// Asks for the memory just after `bytes`, to be read or written next. A write that has to wait for
/// memory holds up all later writes, and a hint holds up nothing.
#[inline(always)]
pub fn prefetch_after(bytes: &[u8]) {
    for line in 0..VALUE_LINES_MAX {
        prefetch(bytes.as_ptr_range().end.wrapping_add(line * CACHE_LINE_BYTES));
    }
}

/// Asks for the memory that one more short item after `items` will take.
#[inline(always)]
pub fn prefetch_end_of<T>(items: &[T]) {
    prefetch(items.as_ptr_range().end.cast());
}

/// Asks for a value of up to a kilobyte or so, and for its two reference counts, which lie just before it.
#[inline(always)]
pub fn prefetch_shared<T: ?Sized>(shared: &Arc<T>) {
    const COUNTS_BYTES: usize = 2 * size_of::<usize>();
    let start = Arc::as_ptr(shared).cast::<u8>().wrapping_sub(COUNTS_BYTES);
    for offset in (0..COUNTS_BYTES + size_of_val(&**shared) + CACHE_LINE_BYTES - 1).step_by(CACHE_LINE_BYTES)
    {
        prefetch(start.wrapping_add(offset));
    }
}
