//! One subscriber's output, as its lane sees it.

use std::sync::Arc;
use std::task::Waker;

use super::backlog::Backlog;
use super::picks::{Menu, Picks};
use super::store::Store;
use crate::client::Client;
use crate::client::Sink;
use crate::log::Profile;
use crate::system::clock::Moment;

/// The fields that a delivery touches.
#[derive(Default)]
pub struct Outbox {
    pub backlog: Backlog,
    /// What follows the backlog. Only an outbox in the lane's queue has any.
    pub picks: Picks,
    /// A backlog above this needs a closer look. One comparison thus stands for all limits.
    pub watermark_bytes: u32,
    pub turn: Turn,
    pub is_resp3: bool,
    /// Whether it counts among those that stop the lane from taking up more of the log.
    pub is_heavy: bool,
    /// When the oldest message that waits for a write was published.
    pub waiting_since: Option<std::num::NonZeroU64>,
}

impl Outbox {
    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.backlog.len() + self.picks.bytes()
    }

    /// Comes before anything but a complete write is done with the backlog.
    pub fn move_picks_to_backlog(&mut self, menu: &Menu, store: &mut Store) {
        self.picks.for_each(menu, |span| {
            store.retain(span);
            self.backlog.push(span);
        });
        self.picks.clear();
    }
}

/// Where an outbox stands in the lane's round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// Nothing to write.
    Idle,
    /// In the lane's queue.
    Queued,
    /// Waits for room in its socket.
    Blocked,
    /// Takes no more output, or is not in use.
    #[default]
    Closed,
}

/// The fields that only a write or an order touches.
pub struct Connection {
    pub client: Arc<Client>,
    pub sink: Arc<dyn Sink>,
    pub profile: Profile,
    /// From a write that fell short until the backlog is empty.
    pub lag: Option<Box<Lag>>,
    /// The slot is given up as soon as the backlog is empty.
    pub is_detached: bool,
}

/// The state of a subscriber whose socket does not keep up.
pub struct Lag {
    /// Puts the outbox back in the lane's queue.
    pub waker: Waker,
    pub above_soft_limit_since: Option<Moment>,
    /// The backlog's own memory, as last added to the lane's charge.
    pub bookkeeping_bytes: usize,
}
