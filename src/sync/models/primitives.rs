//! Stands in for `src/sync/primitives.rs`, so that loom can try every interleaving.

use std::cell::{Cell, RefCell};
use std::task::Waker;

pub use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU8, AtomicU64, Ordering};
pub use std::sync::Arc;

pub struct AtomicWaker(loom::future::AtomicWaker);

impl AtomicWaker {
    pub fn new() -> Self {
        Self(loom::future::AtomicWaker::new())
    }

    pub fn register(&self, waker: &Waker) {
        self.0.register_by_ref(waker);
    }

    pub fn wake(&self) {
        self.0.wake();
    }
}

pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

const ALIVE: u64 = 0x5afe_5afe_5afe_5afe;

/// Every visit to a node uses its link, so a mark here shows up a use after free.
pub struct AtomicPtr<T> {
    pointer: loom::sync::atomic::AtomicPtr<T>,
    mark: u64,
}

impl<T> AtomicPtr<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self { pointer: loom::sync::atomic::AtomicPtr::new(pointer), mark: ALIVE }
    }
}

impl<T> std::ops::Deref for AtomicPtr<T> {
    type Target = loom::sync::atomic::AtomicPtr<T>;

    fn deref(&self) -> &Self::Target {
        assert_eq!(*std::hint::black_box(&self.mark), ALIVE, "a node was used after it was freed");
        &self.pointer
    }
}

impl<T> Drop for AtomicPtr<T> {
    fn drop(&mut self) {
        self.mark = 0;
        std::hint::black_box(&self.mark);
    }
}

// loom runs all of a model's threads on one real thread. So these are shared by them, and yet add
// no ordering that could hide a fault.
thread_local! {
    static PINNED: Cell<usize> = const { Cell::new(0) };
    static RETIRED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// An epoch that frees as early as it may: as soon as no thread is pinned.
pub struct Guard(());

pub fn pin() -> Guard {
    PINNED.set(PINNED.get() + 1);
    Guard(())
}

impl Guard {
    /// # Safety
    ///
    /// None is needed. The signature is that of the real one.
    pub unsafe fn defer_unchecked(&self, free: impl FnOnce() + 'static) {
        RETIRED.with_borrow_mut(|retired| retired.push(Box::new(free)));
    }

    pub fn flush(&self) {}
}

impl Drop for Guard {
    fn drop(&mut self) {
        PINNED.set(PINNED.get() - 1);
        if PINNED.get() == 0 && !std::thread::panicking() {
            RETIRED.take().into_iter().for_each(|free| free());
        }
    }
}
