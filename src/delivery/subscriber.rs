//! One subscriber, as its lane sees it.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use super::backlog::Backlog;
use super::replaying::Replaying;
use crate::client::{Client, Sink};
use crate::log::Profile;
use crate::system::clock::Moment;
use crate::system::prefetch::prefetch_value;

/// A connection from its `Attach` until the lane lets go of it.
pub struct Subscriber {
    pub client: Arc<Client>,
    pub sink: Arc<dyn Sink>,
    pub profile: Profile,
    pub state: State,
    pub condition: Condition,
    /// The slot is given up as soon as the backlog is empty.
    pub is_detached: bool,
    pub backlog: Backlog,
    /// When the oldest message that waits for a write was published.
    pub waiting_since: Option<Moment>,
    /// When messages were last written to it.
    pub last_write: Option<Moment>,
    /// The length of its backlog when it last became [`State::Held`].
    pub len_when_held: u32,
    /// For how many more writes only the settings can hold it.
    pub spared_writes: u8,
}

/// What a subscriber waits for.
///
/// | From | Event | To |
/// |---|---|---|
/// | `Idle` | It is given messages within the write interval of its last ones | `Held` |
/// | `Idle` | It is given any other output | `Queued` |
/// | `Held` | The interval passes, it is given a reply, it becomes heavy, or it is detached | `Queued` |
/// | `Queued` | A write empties the backlog | `Idle` |
/// | `Queued` | A write leaves some of it | `Queued`, behind the others |
/// | `Queued` | The sink or a replay is not ready | `Blocked` |
/// | `Blocked` | Its waker is called | `Queued` |
/// | Any | Its client is closed, it passes a limit, or it is detached and idle | `Closed` |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// For output. Its backlog is empty, and it keeps up.
    Idle,
    /// For the write interval to pass. Its backlog is only messages, and it keeps up.
    Held,
    /// For its turn in the lane's queue.
    Queued,
    /// For its waker. It lags.
    Blocked,
    /// For its `Detach`. Its backlog is empty, and takes nothing more.
    Closed,
}

/// Whose fault a subscriber's backlog is. Each backlog starts as `KeepsUp`, and can only move down
/// this list until it is empty again.
pub enum Condition {
    /// The lane's: the subscriber merely waits for its turn.
    KeepsUp,
    /// Also the lane's, and so large that the lane takes up nothing more until it is written.
    Heavy,
    /// Its own: a write fell short, or it has a replay. The limits apply, and nobody waits for it.
    Lagging(Box<Lag>),
}

pub struct Lag {
    /// Puts the subscriber back in the lane's queue.
    pub waker: Waker,
    pub above_soft_limit_since: Option<Moment>,
    /// One for each placeholder in the backlog, in order.
    pub replays: VecDeque<Replaying>,
}

impl Subscriber {
    #[inline]
    pub fn is_lagging(&self) -> bool {
        matches!(self.condition, Condition::Lagging(_))
    }
}

/// All that a delivery touches of a subscriber. These lie together, so that thousands fit the cache.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// The length of the backlog.
    pub bytes: usize,
    /// A backlog above this needs a closer look. One comparison thus stands for all limits.
    pub watermark: usize,
}

/// A lane's subscribers, by slot index. Indexing one that is not there panics.
#[derive(Default)]
pub struct SubscriberTable(Vec<Option<Subscriber>>);

impl SubscriberTable {
    pub fn insert(&mut self, index: usize, subscriber: Subscriber) {
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        assert!(self.0[index].replace(subscriber).is_none(), "a slot is reused only after it was given up");
    }

    pub fn remove(&mut self, index: usize) -> Subscriber {
        self.0[index].take().expect("the slot is in use")
    }

    #[inline]
    pub fn prefetch(&self, index: usize) {
        prefetch_value(&self.0[index]);
    }

    /// A slot that is not in use counts as closed.
    #[inline]
    pub fn state(&self, index: usize) -> State {
        self.0[index].as_ref().map_or(State::Closed, |subscriber| subscriber.state)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut Subscriber> {
        self.0[index].as_mut()
    }

    #[inline]
    pub fn get_open(&mut self, index: usize) -> Option<&mut Subscriber> {
        self.get_mut(index).filter(|subscriber| subscriber.state != State::Closed)
    }
}

impl Index<usize> for SubscriberTable {
    type Output = Subscriber;

    #[inline(always)]
    fn index(&self, index: usize) -> &Subscriber {
        self.0[index].as_ref().expect("the slot is in use")
    }
}

impl IndexMut<usize> for SubscriberTable {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Subscriber {
        self.0[index].as_mut().expect("the slot is in use")
    }
}
