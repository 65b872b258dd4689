//! What the structures of this folder are built from. For loom, `models/primitives.rs` takes this
//! module's place.

pub use std::sync::Arc;
pub use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, Ordering};

pub use atomic_waker::AtomicWaker;
pub use crossbeam_epoch::pin;
pub use parking_lot::Mutex;

/// [`std::cell::UnsafeCell`] with loom's interface.
#[derive(Debug)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Frees what waits on the epoch, which would otherwise stay until there is traffic again.
pub fn collect_garbage() {
    // Garbage is freed two epochs after it was retired, and a flush advances one.
    for _ in 0..3 {
        pin().flush();
    }
}
