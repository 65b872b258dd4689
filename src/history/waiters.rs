//! The readers that wait for a message, and whom each change must wake.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use ahash::{HashMap, HashSet};
use atomic_waker::AtomicWaker;

use crate::routing::Name;

pub type WaiterId = u64;

#[derive(Default)]
pub struct Signal {
    is_set: AtomicBool,
    task: AtomicWaker,
}

impl Signal {
    pub fn set(&self) {
        self.is_set.store(true, Ordering::Release);
        self.task.wake();
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<()> {
        // Registering first means that a later `set` finds the waker.
        self.task.register(context.waker());
        if self.is_set.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// A waiter is woken once. It must be removed whether it was or not.
#[derive(Default)]
pub struct Waiters {
    next_id: WaiterId,
    signals: HashMap<WaiterId, Arc<Signal>>,
    by_channel: HashMap<Name, HashSet<WaiterId>>,
    /// Those who wait for the position to move, on whatever channel.
    behind: HashSet<WaiterId>,
    due: Vec<Arc<Signal>>,
}

impl Waiters {
    /// With no channels, it waits for the position to move.
    pub fn add(&mut self, channels: &[Name]) -> (WaiterId, Arc<Signal>) {
        self.next_id += 1;
        let (id, signal) = (self.next_id, Arc::<Signal>::default());
        self.signals.insert(id, Arc::clone(&signal));
        if channels.is_empty() {
            self.behind.insert(id);
        }
        for channel in channels {
            self.by_channel.entry(channel.clone()).or_default().insert(id);
        }
        (id, signal)
    }

    pub fn remove(&mut self, id: WaiterId, channels: &[Name]) {
        self.signals.remove(&id);
        if channels.is_empty() {
            self.behind.remove(&id);
        }
        for channel in channels {
            if self.by_channel.get_mut(&**channel).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.by_channel.remove(&**channel);
            }
        }
    }

    #[inline]
    pub fn note_message(&mut self, channel: &[u8]) {
        if !self.by_channel.is_empty()
            && let Some(ids) = self.by_channel.remove(channel)
        {
            self.make_due(ids);
        }
    }

    #[inline]
    pub fn note_progress(&mut self) {
        if !self.behind.is_empty() {
            let ids = std::mem::take(&mut self.behind);
            self.make_due(ids);
        }
    }

    /// The link went down or came up, which may change the answer for anyone.
    pub fn note_link_change(&mut self) {
        self.due.extend(self.signals.drain().map(|(_, signal)| signal));
    }

    fn make_due(&mut self, ids: HashSet<WaiterId>) {
        self.due.extend(ids.iter().filter_map(|id| self.signals.remove(id)));
    }

    /// Those to wake, once the store's lock is free for them.
    #[inline]
    pub fn take_due(&mut self) -> Vec<Arc<Signal>> {
        std::mem::take(&mut self.due)
    }

    /// Gives back the memory of a burst of waiters.
    pub fn shrink(&mut self) {
        self.signals.shrink_to(4 * self.signals.len());
        self.by_channel.shrink_to(4 * self.by_channel.len());
    }
}
