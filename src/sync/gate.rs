//! Lets tasks wait for a condition, and pass one at a time in the order in which they came.
//!
//! Only the first in line watches the condition. So a change wakes one task however many wait, and
//! each that passes has seen the condition hold after the one before it left.

use std::future::poll_fn;
use std::task::Poll;

use super::line::{Arrival, Line, Permit};
use super::primitives::{AtomicU64, AtomicWaker, Ordering};

pub struct Gate {
    line: Line,
    first: AtomicWaker,
    /// Only a hint for newcomers, so it orders nothing.
    waiters: AtomicU64,
}

/// Counts a waiter until it passes or gives up.
struct Waiter<'a>(&'a AtomicU64);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Default for Gate {
    fn default() -> Self {
        Self { line: Line::new(1), first: AtomicWaker::new(), waiters: AtomicU64::new(0) }
    }
}

impl Gate {
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// The next in line looks at the condition once the result is dropped.
    pub async fn pass(&self, arrival: Arrival, is_open: impl Fn() -> bool) -> Permit {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let _waiter = Waiter(&self.waiters);
        let first = self.line.enter(arrival).await;
        poll_fn(|context| {
            // Registering first means that a change after the check finds the waker.
            self.first.register(context.waker());
            if is_open() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        first
    }

    /// Call it after each change that may have made the condition true.
    #[inline]
    pub fn look_again(&self) {
        self.first.wake();
    }
}
