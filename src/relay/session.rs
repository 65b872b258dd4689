//! The clients' side of one link: how their commands reach it. A new link gets a new session.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};

use super::interest::{Interest, Key, Leftover};
use super::link::{DOWN, Publish, Receipt};
use crate::broker::upstream::{Forwarded, Refusal};

/// Publishers wait while this much is on its way to the upstream and back. It fills a 10 Gbit/s link with a
/// round trip of over a millisecond, and several copies of it fit in an upstream's default backlog.
const ROOM_BYTES: usize = 4 * 1024 * 1024;
/// No publish asks for this last part of the room, so a link may be slow to give back less than it.
pub const SPARE_BYTES: usize = 256 * 1024;
/// What a message costs beyond its channel and payload.
const MESSAGE_OVERHEAD_BYTES: usize = 128;
/// Publishes that the link has not picked up yet.
const QUEUED_PUBLISHES_MAX: usize = 1024;
/// The control plane needs the table's lock too, so a long list of names takes it in turns.
const NAMES_PER_LOCK: usize = 512;

pub struct Session {
    pub interest: Mutex<Interest>,
    /// Tells the keeper that there are names to ask for.
    pub wanted: Notify,
    publishes: mpsc::Sender<Publish>,
    room: Arc<Semaphore>,
}

/// Keeps names in the table until it is dropped.
pub struct Held {
    session: Arc<Session>,
    keys: Vec<Key>,
}

impl Session {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<Publish>) {
        let (publishes, receiver) = mpsc::channel(QUEUED_PUBLISHES_MAX);
        let interest = Mutex::new(Interest::new(Instant::now()));
        let room = Arc::new(Semaphore::new(ROOM_BYTES));
        (Arc::new(Self { interest, wanted: Notify::new(), publishes, room }), receiver)
    }

    /// Resolves once the upstream has confirmed or refused each name.
    pub async fn hold(self: Arc<Self>, keys: Vec<Key>) -> Result<Held, Refusal> {
        let mut must_wait = false;
        for chunk in keys.chunks(NAMES_PER_LOCK) {
            let mut interest = self.interest.lock();
            chunk.iter().for_each(|key| must_wait |= interest.hold(key));
        }
        let held = Held { session: self, keys };
        if must_wait {
            let answers = held.session.interest.lock().answers();
            held.session.wanted.notify_one();
            answers.await.map_err(|_| down())?;
        }
        Ok(held)
    }

    /// An error here is for all the messages.
    pub async fn publish(
        &self,
        messages: Vec<Forwarded>,
        atomic: bool,
    ) -> Result<Vec<Result<(), Refusal>>, Refusal> {
        let bytes: usize = messages.iter().map(weight_of_copies).fold(0, usize::saturating_add);
        let share = bytes.min(ROOM_BYTES - SPARE_BYTES) as u32;
        let room = self.room.clone().acquire_many_owned(share).await.map_err(|_| down())?;
        let (done, results) = oneshot::channel();
        let receipt = Receipt { done, room };
        self.publishes.send(Publish { messages, atomic, receipt }).await.map_err(|_| down())?;
        results.await.map_err(|_| {
            Refusal(format!(
                "{DOWN} the link broke before the upstream answered: the message may have been published"
            ))
        })
    }

    /// Resolves once no publish, and no copy of one, is on its way. Later ones fail.
    pub async fn drain(&self) {
        let _all = self.room.acquire_many(ROOM_BYTES as u32).await;
        self.room.close();
    }

    /// Fails all who wait, and returns every name that local subscribers may have.
    pub fn close(&self) -> impl Iterator<Item = Leftover> + use<> {
        self.room.close();
        self.interest.lock().close()
    }
}

impl Held {
    pub fn refusals(&self) -> impl Iterator<Item = (&Key, Refusal)> {
        self.keys.chunks(NAMES_PER_LOCK).flat_map(|chunk| {
            let interest = self.session.interest.lock();
            chunk.iter().filter_map(|key| Some((key, interest.refusal(key)?.clone()))).collect::<Vec<_>>()
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let now = Instant::now();
        for chunk in self.keys.chunks(NAMES_PER_LOCK) {
            let mut interest = self.session.interest.lock();
            chunk.iter().for_each(|key| interest.release(key, now));
        }
    }
}

/// The bytes that a message takes in a queue, here or in the upstream.
pub fn weight(message: &Forwarded) -> usize {
    message.channel.len() + message.payload.len() + MESSAGE_OVERHEAD_BYTES
}

/// The bytes that a message adds to this node's backlog at the upstream, and at least its own.
pub fn weight_of_copies(message: &Forwarded) -> usize {
    weight(message).saturating_mul(message.reach.names.max(1))
}

pub fn down() -> Refusal {
    Refusal(format!("{DOWN} this node has no link to its upstream: try again later"))
}
