//! The part of a lane that others reach without its claim.

use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam_queue::SegQueue;

use crate::client::Gauge;

/// Work for a lane that does not come from the log.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Chore {
    /// Hold the backlogs against the limits, which time or `CONFIG SET` may have changed.
    CheckLimits = 1,
    /// Give back memory that was kept for reuse.
    Shrink = 2,
}

/// Whoever leaves work here notifies the lane's claim next, and the claim's ordering publishes it.
#[derive(Debug, Default)]
pub struct Mailbox {
    /// Subscribers whose wakers were called.
    woken: SegQueue<u32>,
    chores: AtomicU8,
    /// Slot indexes that the lane has let go of, for the control plane to reuse.
    pub free_indexes: SegQueue<u32>,
    /// Subscribers whose sockets do not keep up. Written by the lane.
    pub lagging: Gauge,
    /// The time of a round in the last second. Written by the lane.
    pub(super) round_micros: Gauge,
}

impl Mailbox {
    pub(super) fn add_woken(&self, index: usize) {
        self.woken.push(index as u32);
    }

    #[inline]
    pub(super) fn take_woken(&self) -> Option<usize> {
        self.woken.pop().map(|index| index as usize)
    }

    pub(super) fn add(&self, chore: Chore) {
        self.chores.fetch_or(chore as u8, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn has_chores(&self) -> bool {
        self.chores.load(Ordering::Relaxed) != 0
    }

    /// Returns whether the chore was asked for.
    pub(super) fn take(&self, chore: Chore) -> bool {
        self.chores.fetch_and(!(chore as u8), Ordering::Relaxed) & chore as u8 != 0
    }
}
