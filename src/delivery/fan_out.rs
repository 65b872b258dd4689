//! Queues one run for each of a lane's subscribers in a list.
//!
//! | The list | Where the run goes | What each subscriber gets |
//! |---|---|---|
//! | Has one subscriber | Into its backlog | A copy |
//! | Gets a few short runs in a round, and its subscribers keep up | Into the journal | A note |
//! | Any other | Into the list's feeds | A reader, unless it has one |

use std::cell::OnceCell;
use std::sync::Arc;

use super::backlog::Content;
use super::chunk::{Encoded, FRAME_BYTES_MAX};
use super::feed::Member;
use super::journal::NOTED_RUN_BYTES_MAX;
use super::lane::{Lane, Slice};
use super::limits::hard_limit_bytes;
use super::store::Store;
use super::subscriber::{State, Subscriber, Tally};
use crate::budget::{Budget, Meter};
use crate::log::{LARGE_FRAME_BYTES_MIN, LargeFrame};
use crate::protocol::{Encoding, Id};
use crate::routing::{ListId, Subscribers};
use crate::system::clock::Moment;

/// A longer list always has feeds.
const JOURNAL_SUBSCRIBERS_MAX: usize = 1024;

/// How far ahead of its turn a subscriber is fetched into the cache.
const PREFETCHED_SUBSCRIBERS: usize = 8;

/// No encoding makes a frame longer than this many times its length in RESP2.
const GROWTH_MAX: usize = 8;

/// What it costs to queue a run once, to start a reader, and to visit a subscriber in a list.
const APPEND_STEPS: usize = 10;
const READER_STEPS: usize = 8;
const MEMBER_STEPS: usize = 4;

/// Transcoding costs this many times as much as copying.
const TRANSCODING_COST: usize = 4;

/// A run as its publisher encoded it.
#[derive(Clone, Copy)]
pub enum Resp2<'a> {
    Small(&'a [u8]),
    Large(&'a LargeFrame),
}

impl<'a> Resp2<'a> {
    /// A block of its own would be a waste for a small frame.
    pub fn of(frame: &'a LargeFrame) -> Self {
        if frame.resp2().len() < LARGE_FRAME_BYTES_MIN {
            Self::Small(frame.resp2())
        } else {
            Self::Large(frame)
        }
    }

    #[inline]
    fn len(self) -> usize {
        match self {
            Self::Small(frames) => frames.len(),
            Self::Large(frame) => frame.resp2().len(),
        }
    }
}

/// A run during its fan-out. It is transcoded when the first subscriber needs an encoding.
pub struct PendingRun<'a> {
    resp2: Resp2<'a>,
    messages: usize,
    first_id: Option<Id>,
    published: Moment,
    /// By [`Encoding`], for a small run.
    transcoded: [OnceCell<Vec<u8>>; Encoding::ALL.len()],
}

impl<'a> PendingRun<'a> {
    #[inline]
    pub fn new(resp2: Resp2<'a>, messages: usize, first_id: Option<Id>, published: Moment) -> Self {
        Self { resp2, messages, first_id, published, transcoded: Default::default() }
    }

    /// Also pays for the copy that the caller will make of a small run.
    #[inline]
    fn encoded(&self, encoding: Encoding, meter: &Arc<Meter>, budget: &mut Budget) -> Encoded<'_> {
        let steps = Budget::steps_for_bytes(self.resp2.len());
        budget.charge(APPEND_STEPS);
        match self.resp2 {
            Resp2::Small(frames) if encoding == Encoding::Resp2 => {
                budget.charge(steps);
                Encoded::Small(frames)
            }
            Resp2::Small(frames) => {
                budget.charge(steps);
                Encoded::Small(self.transcoded[encoding as usize].get_or_init(|| {
                    budget.charge(steps * TRANSCODING_COST);
                    encoding.transcode(frames, self.first_id)
                }))
            }
            Resp2::Large(frame) => {
                budget.charge(if encoding == Encoding::Resp2 { 0 } else { steps * TRANSCODING_COST });
                Encoded::Large(frame.block(encoding, self.first_id, meter))
            }
        }
    }
}

impl Slice<'_> {
    #[inline]
    pub(super) fn fan_out(&mut self, list: &Subscribers, run: &PendingRun<'_>) {
        self.lane.begin_run(run.messages);
        if run.messages == 1 && self.may_be_huge(run.resp2.len()) {
            return self.for_each_open(list, |slice, index| slice.offer_huge_message(index, run));
        }
        match list.id() {
            None => self.for_each_open(list, |slice, index| slice.copy(index, run)),
            Some(id) if self.suits_journal(id, list, run) => self.add_to_journal(list, run),
            Some(id) => self.append_to_feeds(id, list, run),
        }
    }

    /// A short way for the commonest run of all: a small one, for one subscriber that needs no other
    /// encoding. Returns `false`, having done nothing, for any other.
    #[inline(always)]
    pub(super) fn copy_as_it_is(
        &mut self,
        index: usize,
        frames: &[u8],
        messages: usize,
        published: Moment,
    ) -> bool {
        let takes_resp2 = |subscriber: &mut Subscriber| subscriber.profile.encoding == Encoding::Resp2;
        if self.may_be_huge(frames.len()) || !self.lane.subscribers.get_open(index).is_some_and(takes_resp2) {
            return false;
        }
        self.lane.begin_run(messages);
        self.budget.charge(MEMBER_STEPS + APPEND_STEPS + Budget::steps_for_bytes(frames.len()));
        self.lane.add_item(index, Encoded::Small(frames), messages, published);
        true
    }

    /// Whether a message of this length in RESP2 could pass the hard limit in some encoding.
    #[inline]
    fn may_be_huge(&self, len: usize) -> bool {
        len > hard_limit_bytes(self.environment.settings.output_limits.pubsub).min(FRAME_BYTES_MAX)
            / GROWTH_MAX
    }

    /// One subscriber that lags can have a copy, but two must share a feed.
    #[inline]
    fn suits_journal(&mut self, id: ListId, list: &Subscribers, run: &PendingRun<'_>) -> bool {
        let Lane { store: Store { journal, .. }, queue, lagging, .. } = &mut *self.lane;
        let suits = run.resp2.len() <= NOTED_RUN_BYTES_MAX
            && list.count() <= JOURNAL_SUBSCRIBERS_MAX
            && journal.is_quiet(id, list.count(), queue.place.sequence, queue.round_start().sequence)
            && journal.has_room();
        let mut lagging_in_list = 0;
        if suits && lagging.len() > 1 {
            self.for_each_open(list, |slice, index| {
                lagging_in_list += usize::from(slice.lane.subscribers[index].is_lagging());
            });
        }
        suits && lagging_in_list <= 1
    }

    fn add_to_journal(&mut self, list: &Subscribers, run: &PendingRun<'_>) {
        let sequence = self.lane.store.next_sequence();
        // By encoding, the run in the journal and its length.
        let mut added = [None; Encoding::ALL.len()];
        self.for_each_open(list, |slice, index| {
            let lane = &mut *slice.lane;
            let subscriber = &mut lane.subscribers[index];
            if subscriber.is_lagging() {
                return slice.copy(index, run);
            }
            let encoding = subscriber.profile.encoding;
            let (note, len) = *added[encoding as usize].get_or_insert_with(|| {
                let Encoded::Small(bytes) = run.encoded(encoding, &lane.meter, &mut slice.budget) else {
                    unreachable!("a large frame is too long for the journal")
                };
                (lane.store.journal.add(sequence, bytes, run.messages), bytes.len())
            });
            subscriber.backlog.add_note(note, &mut lane.store);
            add_to_tally(&mut lane.tallies[index], len, || lane.overgrown.push(index as u32));
            lane.queue.add_messages(index, subscriber, run.published, lane.tallies[index].bytes);
        });
    }

    /// Only a member that had read all of its feed needs more than an addition to its tally.
    fn append_to_feeds(&mut self, id: ListId, list: &Subscribers, run: &PendingRun<'_>) {
        let audience = self.lane.store.audience(id);
        if !self.lane.store.is_current(audience, list, self.lane.members_changed) {
            self.update_members(audience, list);
        }
        let lane = &mut *self.lane;
        let sequence = lane.store.next_sequence();
        for at in 0..lane.store.feeds(audience).len() {
            let feed = &lane.store.feeds(audience)[at];
            if feed.members.is_empty() {
                continue;
            }
            self.budget.charge(feed.members.len() / 2 + feed.caught_up.len() * READER_STEPS);
            let encoded = run.encoded(feed.encoding, &lane.meter, &mut self.budget);
            let (len, tallies) = (encoded.len(), &mut lane.tallies[..]);
            for &index in &feed.members {
                add_to_tally(&mut tallies[index as usize], len, || lane.overgrown.push(index));
            }
            lane.store.append((audience, at), sequence, encoded, run.messages, |reader| {
                let index = reader.subscriber as usize;
                let subscriber = &mut lane.subscribers[index];
                lane.queue.add_messages(index, subscriber, run.published, tallies[index].bytes);
                subscriber.backlog.add_reader(reader)
            });
        }
        lane.store.remove_if_unused(audience);
    }

    fn update_members(&mut self, audience: usize, list: &Subscribers) {
        let mut members = Vec::with_capacity(list.count());
        self.for_each_open(list, |slice, index| {
            let subscriber = &slice.lane.subscribers[index];
            members.push(Member {
                index: index as u32,
                encoding: subscriber.profile.encoding,
                settled: subscriber.backlog.settled(),
                is_lagging: subscriber.is_lagging(),
            });
        });
        self.lane.store.set_members(audience, list, &members);
    }

    /// Makes a run an item of one subscriber's own. A large frame is still shared.
    #[inline]
    fn copy(&mut self, index: usize, run: &PendingRun<'_>) {
        let encoding = self.lane.subscribers[index].profile.encoding;
        let encoded = run.encoded(encoding, &self.lane.meter, &mut self.budget);
        self.lane.add_item(index, encoded, run.messages, run.published);
    }

    /// A message that is larger than a subscriber's hard limit is never queued for it, however fast
    /// it reads. A backlog can hold only a few that come close, so those need no feed.
    #[cold]
    fn offer_huge_message(&mut self, index: usize, run: &PendingRun<'_>) {
        let limit_bytes = hard_limit_bytes(self.limit(index)).min(FRAME_BYTES_MAX);
        let encoding = self.lane.subscribers[index].profile.encoding;
        let mut len = match run.resp2 {
            Resp2::Small(frames) => frames.len(),
            Resp2::Large(frame) => frame.least_len(encoding),
        };
        if len <= limit_bytes {
            len = run.encoded(encoding, &self.lane.meter, &mut self.budget).len();
        }
        if len <= limit_bytes { self.copy(index, run) } else { self.refuse_message(index, len) }
    }

    pub(super) fn announce_unknown_loss(&mut self, list: &Subscribers) {
        let notices = Encoding::ALL.map(|encoding| {
            let mut notice = Vec::new();
            encoding.encode_loss(None, &mut notice);
            notice
        });
        self.for_each_open(list, |slice, index| {
            slice.reply(index, &notices[slice.lane.subscribers[index].profile.encoding as usize]);
        });
    }

    pub(super) fn has_open_subscriber(&mut self, list: &Subscribers) -> bool {
        let mut found = false;
        self.for_each_open(list, |_, _| found = true);
        found
    }

    /// Visits this lane's subscribers in a list, in order, but for those that are closed.
    #[inline]
    fn for_each_open(&mut self, list: &Subscribers, mut visit: impl FnMut(&mut Self, usize)) {
        list.for_each_chunk(self.lane.number, |slots| {
            self.budget.charge(slots.len() * MEMBER_STEPS);
            slots
                .iter()
                .take(PREFETCHED_SUBSCRIBERS)
                .for_each(|slot| self.lane.subscribers.prefetch(slot.index()));
            for (at, slot) in slots.iter().enumerate() {
                if let Some(later) = slots.get(at + PREFETCHED_SUBSCRIBERS) {
                    self.lane.subscribers.prefetch(later.index());
                }
                if self.lane.subscribers.state(slot.index()) != State::Closed {
                    visit(self, slot.index());
                }
            }
        });
    }
}

impl Lane {
    #[inline(always)]
    fn begin_run(&mut self, messages: usize) {
        self.batching.count_messages(messages);
        self.queue.place.sequence = self.store.last_sequence();
    }

    #[inline(always)]
    fn add_item(&mut self, index: usize, encoded: Encoded<'_>, messages: usize, published: Moment) {
        let subscriber = &mut self.subscribers[index];
        subscriber.backlog.push(Content::Messages, encoded, messages, &mut self.store);
        add_to_tally(&mut self.tallies[index], encoded.len(), || self.overgrown.push(index as u32));
        self.queue.add_messages(index, subscriber, published, self.tallies[index].bytes);
    }
}

/// Calls `report` when the tally passes its watermark, and not again until that has been set anew.
#[inline(always)]
fn add_to_tally(tally: &mut Tally, len: usize, report: impl FnOnce()) {
    tally.bytes += len;
    if tally.bytes > tally.watermark {
        tally.watermark = usize::MAX;
        report();
    }
}
