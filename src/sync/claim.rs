//! Exclusive access that nobody waits for.
//!
//! Whoever has work for the value calls [`Claim::notify`]. That one atomic operation either grants
//! access, or leaves a mark that stops the holder from letting go before it has looked again. A
//! holder with more work than it wants to do hands the claim to a task.
//!
//! Invariant: while `HELD` is set there is exactly one [`Held`], or `HANDED` is set and there is
//! none. Every change of state is a read-modify-write with `AcqRel`, so each holder sees what the
//! holders and notifiers before it wrote.

use std::task::{Context, Poll};

use super::primitives::{AtomicU8, AtomicWaker, Ordering, UnsafeCell};

const HELD: u8 = 1;
const NOTIFIED: u8 = 2;
const HANDED: u8 = 4;

pub struct Claim<T> {
    state: AtomicU8,
    task: AtomicWaker,
    value: UnsafeCell<T>,
}

// SAFETY: only the one `Held` reaches the value, so it moves between threads but is never shared.
unsafe impl<T: Send> Sync for Claim<T> {}

/// Access to the value. Dropping it without [`Held::release`] leaves the claim taken for good.
#[must_use]
pub struct Held<'a, T>(&'a Claim<T>);

impl<T> Claim<T> {
    pub fn new(value: T) -> Self {
        Self { state: AtomicU8::new(0), task: AtomicWaker::new(), value: UnsafeCell::new(value) }
    }

    /// Says that there is work. Returns access if nobody had it; otherwise the holder will do it.
    #[inline]
    pub fn notify(&self) -> Option<Held<'_, T>> {
        if self.state.fetch_or(HELD | NOTIFIED, Ordering::AcqRel) & HELD != 0 {
            return None;
        }
        self.state.fetch_and(!NOTIFIED, Ordering::AcqRel);
        Some(Held(self))
    }

    /// Waits for [`Held::hand_over`]. Only one task may wait.
    pub fn poll_handed(&self, context: &mut Context<'_>) -> Poll<Held<'_, T>> {
        // Registering first means that a hand-over after the check finds the waker.
        self.task.register(context.waker());
        if self.state.fetch_and(!HANDED, Ordering::AcqRel) & HANDED != 0 {
            Poll::Ready(Held(self))
        } else {
            Poll::Pending
        }
    }
}

impl<T> Held<'_, T> {
    #[inline]
    pub fn with<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: this is the only `Held`, and it is borrowed mutably for the whole call.
        self.0.value.with_mut(|value| work(unsafe { &mut *value }))
    }

    /// Lets go, unless work was announced since the claim was taken or last kept.
    #[inline]
    pub fn release(self) -> Result<(), Self> {
        if self.0.state.compare_exchange(HELD, 0, Ordering::AcqRel, Ordering::Relaxed).is_ok() {
            return Ok(());
        }
        self.0.state.fetch_and(!NOTIFIED, Ordering::AcqRel);
        Err(self)
    }

    /// Passes the claim to the waiting task. It stays taken meanwhile, so notifiers leave it alone.
    pub fn hand_over(self) {
        self.0.state.fetch_or(HANDED, Ordering::AcqRel);
        self.0.task.wake();
    }
}
