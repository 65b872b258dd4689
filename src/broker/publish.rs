//! The data plane: routes messages by a snapshot and appends them to the log, with no lock.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Hub, Output, off_worker};
use crate::budget::{Budget, Exhausted};
use crate::log::{Entry, Snapshot};
use crate::protocol::Replies;
use crate::protocol::frame::{Frame, Via};
use crate::routing::{Kind, LaneSet, Routes, Slot, Subscribers, WARMED_LOOKUPS};
use crate::system::clock::Moment;

/// About a millisecond of pattern matching. A batch that needs more starts again off the worker.
pub(super) const WORKER_EFFORT: Budget = Budget::steps(300_000);

/// The effort of one delivery to a pattern's list, beside that of copying its frame.
const MATCH_EFFORT: usize = 16;

/// After this many route changes in a row got in first, a publisher takes the control lock.
const CONFLICTS_MAX: usize = 4;

/// The size of an entry is guessed from this many messages.
const SAMPLE_MESSAGES: usize = 2;

/// A batch that may be divided ends here, which bounds the time a lane spends on one entry.
const BATCH_BYTES_MAX: usize = 256 * 1024;

/// A connection adds about this much to the log before it is asked whether that has room.
const TURN_BYTES_MAX: usize = 2 * BATCH_BYTES_MAX;

/// Frames are addressed with 32 bits, whatever the settings allow.
const ENTRY_BYTES_MAX: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// [`Kind::Channel`] or [`Kind::Shard`].
    pub kind: Kind,
    pub channel: &'a [u8],
    pub payload: &'a [u8],
}

/// Whether a batch of messages must take effect at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    Atomic,
    Divisible,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the messages and their matches are larger than client-query-buffer-limit")]
    TooLarge,
}

/// The deliveries queued for each message.
pub type Counts = SmallVec<[usize; 16]>;

/// Writes the replies to `messages` messages, from their counts. It may be called again for the
/// same messages, when the earlier replies have been taken back.
pub trait Answer: Fn(&mut Replies, usize, Result<&[usize], PublishError>) {}
impl<F: Fn(&mut Replies, usize, Result<&[usize], PublishError>)> Answer for F {}

enum Unrouted {
    TooCostly,
    Refused(PublishError),
}

impl From<Exhausted> for Unrouted {
    fn from(_: Exhausted) -> Self {
        Self::TooCostly
    }
}

/// Visits each list that a message goes to, the channel's before the patterns'.
#[inline]
pub fn for_each_list<'r>(
    routes: &'r Routes,
    message: &Message<'_>,
    effort: &mut Budget,
    mut visit: impl FnMut(Via<'r>, &'r Subscribers),
) -> Result<(), Exhausted> {
    if let Some(list) = routes.get(message.kind, message.channel) {
        visit(if message.kind == Kind::Shard { Via::Shard } else { Via::Channel }, list);
    }
    if message.kind == Kind::Shard {
        return Ok(());
    }
    routes
        .patterns
        .for_each_match(message.channel, effort, |pattern, list| visit(Via::Pattern(pattern), list))
}

/// One try at turning messages into an entry.
struct Routing<'a> {
    hub: &'a Hub,
    snapshot: &'a Snapshot,
    batch: Batch,
    /// The publisher, if it is a subscriber too.
    own_slot: Option<Slot>,
}

impl Routing<'_> {
    /// Adds messages to `entry`: all of an atomic batch, and at least one of another.
    #[inline]
    fn route(
        &self,
        messages: &[Message<'_>],
        entry: &mut Entry,
        mut effort: Budget,
    ) -> Result<Counts, Unrouted> {
        if self.snapshot.is_sealed {
            return Err(Unrouted::Refused(PublishError::ShuttingDown));
        }
        let bytes_max = self.hub.config().settings.client_query_buffer_limit.min(ENTRY_BYTES_MAX);
        let mut counts = Counts::with_capacity(messages.len());
        // A publisher that is a subscriber may end its batch at any message.
        let is_warmed = messages.len() > 1 && self.own_slot.is_none();
        for (at, message) in messages.iter().enumerate() {
            if is_warmed && at % WARMED_LOOKUPS == 0 {
                self.snapshot
                    .routes
                    .warm(messages[at..].iter().take(WARMED_LOOKUPS).map(|next| next.channel));
            }
            let (mut count, mut matches, mut reaches_publisher) = (0, 0, false);
            let Message { channel, payload, .. } = *message;
            for_each_list(&self.snapshot.routes, message, &mut effort, |via, list| {
                // The first frame is no larger than the request, which has passed the same limit.
                if matches == 0 || entry.bytes() <= bytes_max {
                    entry.message(list, Frame { via, channel, payload }, None, &self.hub.meter);
                }
                (count, matches) = (count + list.count(), matches + 1);
                reaches_publisher |= self.own_slot.is_some_and(|slot| list.contains(slot));
            })?;
            effort.spend(MATCH_EFFORT * matches.max(1))?;
            counts.push(count);
            if entry.bytes() > bytes_max && (matches > 1 || self.batch == Batch::Atomic) {
                return Err(Unrouted::Refused(PublishError::TooLarge));
            }
            // An entry's replies precede its messages, and a client's own message precedes its next reply.
            if self.batch == Batch::Divisible && (reaches_publisher || entry.bytes() > BATCH_BYTES_MAX) {
                break;
            }
            if counts.len() == SAMPLE_MESSAGES {
                entry.expect_more((messages.len() - 1) / SAMPLE_MESSAGES);
            }
        }
        entry.trim();
        Ok(counts)
    }

    #[inline]
    fn route_anywhere(&self, messages: &[Message<'_>], now: Moment) -> Result<(Entry, Counts), PublishError> {
        let attempt = |effort| {
            let mut entry = Entry::new(now);
            self.route(messages, &mut entry, effort).map(|counts| (entry, counts))
        };
        match attempt(WORKER_EFFORT).or_else(|unrouted| match unrouted {
            Unrouted::TooCostly => off_worker(|| attempt(Budget::UNLIMITED)),
            refused => Err(refused),
        }) {
            Ok(routed) => Ok(routed),
            Err(Unrouted::Refused(error)) => Err(error),
            Err(Unrouted::TooCostly) => Err(PublishError::TooLarge),
        }
    }
}

impl Hub {
    /// Publishes `messages` in order and answers them in `output`. Returns the lanes to notify, and
    /// how many at the end of a divisible batch are left for a later turn.
    #[must_use]
    pub fn publish(
        &self,
        mut messages: &[Message<'_>],
        batch: Batch,
        now: Moment,
        output: &mut Output,
        answer: impl Answer,
    ) -> (LaneSet, usize) {
        let (mut lanes, mut appended_bytes) = (LaneSet::default(), 0);
        let (mut conflicts, mut messages_max) = (0, usize::MAX);
        while !messages.is_empty() && appended_bytes < TURN_BYTES_MAX {
            let _control = (conflicts >= CONFLICTS_MAX).then(|| self.lock_out_changes());
            let offered = &messages[..messages.len().min(messages_max)];
            let snapshot = self.log.snapshot();
            let routing = Routing { hub: self, snapshot: &snapshot, batch, own_slot: output.slot };
            let done = match routing.route_anywhere(offered, now) {
                Ok((entry, counts)) => {
                    let (unanswered, entry_bytes) = (output.replies.bytes.len(), entry.bytes());
                    answer(&mut output.replies, counts.len(), Ok(&counts));
                    let Some(woken) = self.append_published(snapshot, entry, output, &counts) else {
                        output.replies.bytes.truncate(unanswered);
                        conflicts += 1;
                        if batch == Batch::Divisible {
                            messages_max = counts.len().div_ceil(4);
                        }
                        continue;
                    };
                    lanes.add(woken);
                    appended_bytes += entry_bytes;
                    counts.len()
                }
                Err(PublishError::TooLarge) if batch == Batch::Divisible && offered.len() > 1 => {
                    messages_max = 1;
                    continue;
                }
                Err(error) => {
                    answer(&mut output.replies, offered.len(), Err(error));
                    offered.len()
                }
            };
            (messages, conflicts) = (&messages[done..], 0);
        }
        (lanes, messages.len())
    }

    /// Publishes for a caller in this process, and returns the number of deliveries.
    pub fn publish_directly(&self, message: Message<'_>) -> Result<usize, PublishError> {
        let (now, mut conflicts) = (Moment::now(), 0);
        let (lanes, count) = loop {
            let _control = (conflicts >= CONFLICTS_MAX).then(|| self.lock_out_changes());
            let snapshot = self.log.snapshot();
            let routing = Routing { hub: self, snapshot: &snapshot, batch: Batch::Atomic, own_slot: None };
            let (entry, counts) = routing.route_anywhere(&[message], now)?;
            match self.append_counted(snapshot, entry, 1, counts[0]) {
                Some(lanes) => break (lanes, counts[0]),
                None => conflicts += 1,
            }
        };
        self.deliver(lanes);
        Ok(count)
    }

    /// Returns `None` if the routes have changed since `snapshot`.
    #[inline]
    fn append_published(
        &self,
        snapshot: Arc<Snapshot>,
        mut entry: Entry,
        output: &mut Output,
        counts: &[usize],
    ) -> Option<LaneSet> {
        if let Some((slot, instruction)) = output.instruction() {
            entry.instruct(slot, instruction);
        }
        let lanes = self.append_counted(snapshot, entry, counts.len(), counts.iter().sum())?;
        output.handed_over();
        Some(lanes)
    }

    #[inline]
    fn append_counted(
        &self,
        snapshot: Arc<Snapshot>,
        entry: Entry,
        messages: usize,
        deliveries: usize,
    ) -> Option<LaneSet> {
        let counters = self.stats.local();
        // With nothing to deliver, the publish took effect when the snapshot was read.
        let lanes =
            if entry.is_empty() { Some(LaneSet::default()) } else { self.log.append_under(snapshot, entry) };
        match lanes {
            Some(_) => {
                counters.messages_published.add(messages);
                counters.deliveries.add(deliveries);
            }
            None => counters.publish_conflicts.add(1),
        }
        lanes
    }

    /// Appends messages that `add` routes one by one, giving the number of deliveries.
    pub(super) fn append_relayed<M>(
        &self,
        messages: &[M],
        add: impl Fn(&Snapshot, &mut Entry, &M) -> usize,
    ) -> LaneSet {
        let now = Moment::now();
        let (mut lanes, mut rest, mut conflicts) = (LaneSet::default(), messages, 0);
        while !rest.is_empty() {
            let _control = (conflicts >= CONFLICTS_MAX).then(|| self.lock_out_changes());
            let (snapshot, mut entry) = (self.log.snapshot(), Entry::new(now));
            let (mut taken, mut deliveries) = (0, 0);
            while taken < rest.len() && entry.bytes() <= BATCH_BYTES_MAX >> (2 * conflicts) {
                deliveries += add(&snapshot, &mut entry, &rest[taken]);
                taken += 1;
            }
            match self.append_counted(snapshot, entry, taken, deliveries) {
                Some(woken) => {
                    lanes.add(woken);
                    (rest, conflicts) = (&rest[taken..], 0);
                }
                None => conflicts += 1,
            }
        }
        lanes
    }

    /// Adds an atomic batch to the entry of a change in progress.
    pub(super) fn publish_within(
        &self,
        snapshot: &Snapshot,
        entry: &mut Entry,
        messages: &[Message<'_>],
    ) -> Result<Counts, PublishError> {
        let routing = Routing { hub: self, snapshot, batch: Batch::Atomic, own_slot: None };
        let (routed, counts) = routing.route_anywhere(messages, entry.created)?;
        if entry.bytes() + routed.bytes() > self.config().settings.client_query_buffer_limit {
            return Err(PublishError::TooLarge);
        }
        entry.take_messages(routed);
        self.stats.local().messages_published.add(counts.len());
        self.stats.local().deliveries.add(counts.iter().sum());
        Ok(counts)
    }

    /// Sends an attached connection's replies through the log. Returns the lanes to notify.
    #[must_use]
    #[inline]
    pub fn send_replies(&self, output: &mut Output, now: Moment) -> LaneSet {
        let Some((slot, instruction)) = output.instruction() else { return LaneSet::default() };
        let mut entry = Entry::new(now);
        entry.instruct(slot, instruction);
        output.handed_over();
        self.log.append_anywhere(entry)
    }
}
