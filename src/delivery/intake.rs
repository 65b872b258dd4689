//! Takes entries from the log and notes, for each subscriber, what it is to be sent.

use std::num::NonZeroU64;

use super::lane::{Outputs, Progress, Shift};
use super::outbox::{Connection, Outbox, Turn};
use super::store::{Content, Span, Tape};
use super::{UNKNOWN_LOSS, loss_notice};
use crate::log::{Attachment, Cursor, Entry, Frames, Instruction, Profile, RUN_BYTES_MAX, Run};
use crate::protocol::Protocol;
use crate::routing::Subscribers;
use crate::system::clock::Moment;
use crate::system::prefetch::prefetch_value;

/// How far the lane reads ahead of the subscriber that has waited longest for a write. Beyond it
/// the log fills instead, which slows the publishers.
const READ_AHEAD_BYTES_MAX: u64 = 4 * 1024 * 1024;

/// Bounds the time before the next write, in steps of about one queued delivery.
const SLICE_EFFORT_MAX: usize = 200_000;
const ENTRY_EFFORT: usize = 20;
const COPIED_BYTES_PER_EFFORT: usize = 64;

/// How far ahead of its turn an outbox is fetched.
const PREFETCHED_OUTBOXES: usize = 8;

/// In a long round a run stays open for one write in this many, so that messages which trickle in
/// share one fan-out. That delays them by the same small part of a round.
const ROUND_WRITES_PER_OPEN_WRITE: usize = 64;

/// Frames for one list that may yet be joined by more, from this entry or the next. Handing them
/// out costs a step for each subscriber, so it is done once for as many as possible.
pub struct OpenRun {
    to: Subscribers,
    span: Span,
    messages: usize,
    published: Moment,
    /// How many writes the slices since were allowed.
    pub age_in_writes: usize,
}

impl Shift<'_> {
    /// Also returns how many entries it took up.
    pub fn take_up(&mut self, cursor: &mut Cursor) -> (Progress, usize) {
        let (mut effort, mut entries) = (0, 0);
        let progress = loop {
            if effort > SLICE_EFFORT_MAX || self.is_behind_with_writes() {
                break Progress::MoreToDo;
            }
            if cursor.read(|entry| self.take_entry(entry, &mut effort)).is_none() {
                break Progress::Idle;
            }
            self.lane.position = cursor.position();
            entries += 1;
        };
        let age_max = self.lane.queue.len() / ROUND_WRITES_PER_OPEN_WRITE;
        if self.lane.open_run.as_ref().is_some_and(|open| open.age_in_writes >= age_max) {
            self.close_run();
        }
        (progress, entries)
    }

    /// Only subscribers that keep up count here, so nobody waits for a slow one.
    #[inline]
    fn is_behind_with_writes(&self) -> bool {
        let lane = &*self.lane;
        lane.heavy_outboxes > 0
            || lane.queue.front().is_some_and(|first| lane.position - first.position > READ_AHEAD_BYTES_MAX)
    }

    /// Returns whether it got to the entry's end. One `EXEC` can hold more than a slice.
    #[inline]
    fn take_entry(&mut self, entry: &Entry, effort: &mut usize) -> bool {
        let (number, first_run) = (self.lane.number, std::mem::take(&mut self.lane.runs_taken));
        *effort += ENTRY_EFFORT;
        if !entry.lanes.contains(number) {
            return true;
        }
        for (slot, order) in
            entry.instructions.iter().filter(|(slot, _)| first_run == 0 && slot.lane() == number)
        {
            self.close_run();
            match order {
                Instruction::Attach(attachment) => self.attach(slot.index(), attachment.lock().take()),
                Instruction::Reply { bytes, profile } => self.reply(slot.index(), bytes, *profile),
                Instruction::Detach => self.detach(slot.index()),
            }
        }
        for (at, run) in entry.runs.iter().enumerate().skip(first_run) {
            if at > first_run && (*effort > SLICE_EFFORT_MAX || self.lane.heavy_outboxes > 0) {
                self.lane.runs_taken = at;
                return false;
            }
            if run.to.lanes().contains(number) {
                *effort += self.take_run(run, entry);
            }
        }
        true
    }

    /// Returns the effort spent.
    #[inline]
    fn take_run(&mut self, run: &Run, entry: &Entry) -> usize {
        let store = &mut self.lane.store;
        let span = match &run.frames {
            Frames::Small(range) => {
                let tape = if run.to.count() > 1 { Tape::Resp2 } else { Tape::Private };
                store.append(tape, &entry.small_frames[range.clone()], Content::Messages)
            }
            Frames::Large(block) => store.share(block),
            Frames::UnknownLoss => store.encode(loss_notice(UNKNOWN_LOSS), Protocol::Resp2, Content::Replies),
            Frames::Unencoded(message) => {
                self.close_run();
                if !self.has_open_outbox(&run.to) {
                    return 1;
                }
                self.lane.store.encode(message.frame(), Protocol::Resp2, Content::Messages)
            }
        };
        if let Some(open) = &mut self.lane.open_run
            && open.to.is_same(&run.to)
            && open.span.len() + span.len() <= RUN_BYTES_MAX
            && open.span.absorb(span)
        {
            open.messages += run.messages;
            return 1;
        }
        self.close_run();
        if std::ptr::eq(run, &entry.runs[entry.runs.len() - 1]) {
            let (to, messages, published) = (run.to.clone(), run.messages, entry.created);
            self.lane.open_run = Some(OpenRun { to, span, messages, published, age_in_writes: 0 });
        } else {
            self.hand_out(&run.to, span, run.messages, entry.created);
        }
        run.to.count() + span.len() / COPIED_BYTES_PER_EFFORT
    }

    fn has_open_outbox(&self, list: &Subscribers) -> bool {
        let mut found = false;
        list.for_each_chunk(self.lane.number, |slots| {
            found |= slots.iter().any(|slot| self.lane.outboxes[slot.index()].turn != Turn::Closed);
        });
        found
    }

    #[inline]
    fn close_run(&mut self) {
        if let Some(OpenRun { to, span, messages, published, .. }) = self.lane.open_run.take() {
            self.hand_out(&to, span, messages, published);
        }
    }

    /// The fan-out: queues `span` for each of this lane's subscribers in `list`, and releases it.
    #[inline]
    fn hand_out(&mut self, list: &Subscribers, span: Span, messages: usize, published: Moment) {
        let published = NonZeroU64::new(published.0);
        let is_shared = list.count() > 1;
        // Each protocol's span, with its number once it is on the menu.
        let (mut resp2, mut resp3) = ((span, None), None);
        list.for_each_chunk(self.lane.number, |slots| {
            for (at, slot) in slots.iter().enumerate() {
                let Outputs { outboxes, store, menu, .. } = &mut *self.lane;
                if let Some(later) = slots.get(at + PREFETCHED_OUTBOXES) {
                    prefetch_value(&outboxes[later.index()]);
                }
                let outbox = &mut outboxes[slot.index()];
                outbox.waiting_since = outbox.waiting_since.or(published);
                let (span, number) = if outbox.is_resp3 {
                    resp3.get_or_insert_with(|| (store.copy(Tape::Resp3, span, Protocol::Resp3), None))
                } else {
                    &mut resp2
                };
                let keeps_up = outbox.watermark_bytes > 0;
                if !outbox.picks.is_empty() || is_shared && keeps_up && outbox.backlog.is_apart_from(*span) {
                    outbox.picks.add(*number.get_or_insert_with(|| menu.add(*span, store)), span.len());
                } else {
                    store.retain(*span);
                    outbox.backlog.push(*span);
                }
                self.note_growth(slot.index(), if messages == 1 { span.len() } else { 0 });
            }
        });
        self.lane.store.release(span);
        if let Some((span, _)) = resp3 {
            self.lane.store.release(span);
        }
    }

    /// `message_bytes` is the size of what the outbox was given, if that was a single message.
    #[inline(always)]
    fn note_growth(&mut self, index: usize, message_bytes: usize) {
        let outbox = &self.lane.outboxes[index];
        let is_above_watermark = outbox.unsent_bytes() > outbox.watermark_bytes as usize;
        if outbox.turn == Turn::Idle {
            self.lane.enqueue(index);
        }
        if is_above_watermark {
            self.check_growth(index, message_bytes);
        }
    }

    fn attach(&mut self, index: usize, attachment: Option<Attachment>) {
        let Attachment { client, sink } = attachment.expect("only this lane takes the attachment");
        if index >= self.lane.outboxes.len() {
            self.lane.outboxes.resize_with(index + 1, Outbox::default);
            self.lane.connections.resize_with(index + 1, || None);
        }
        self.lane.outboxes[index] = Outbox { turn: Turn::Idle, ..Outbox::default() };
        let profile = Profile::default();
        self.lane.connections[index] =
            Some(Connection { client, sink, profile, lag: None, is_detached: false });
        self.set_watermark(index);
    }

    fn reply(&mut self, index: usize, bytes: &[u8], profile: Profile) {
        let Some(connection) = &mut self.lane.connections[index] else { return };
        let before = std::mem::replace(&mut connection.profile, profile);
        let outbox = &mut self.lane.outboxes[index];
        outbox.move_picks_to_backlog(&self.lane.menu, &mut self.lane.store);
        outbox.is_resp3 = profile.protocol == Protocol::Resp3;
        self.set_watermark(index);
        let moves_notices =
            (before.protocol, before.hears_of_losses) != (profile.protocol, profile.hears_of_losses);
        if moves_notices {
            self.lane.outboxes[index].backlog.settle();
        }
        for chunk in bytes.chunks(RUN_BYTES_MAX) {
            let span = self.lane.store.append(Tape::Private, chunk, Content::Replies);
            self.lane.outboxes[index].backlog.push(span);
            self.note_growth(index, 0);
        }
    }

    fn detach(&mut self, index: usize) {
        let Some(connection) = &mut self.lane.connections[index] else { return };
        connection.is_detached = true;
        if connection.client.closure().is_some()
            || matches!(self.lane.outboxes[index].turn, Turn::Idle | Turn::Closed)
        {
            self.close(index);
        }
    }
}
