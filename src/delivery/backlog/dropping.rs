//! Drops the oldest messages of a backlog, and leaves a notice in the place of each gap.
//!
//! Many stuck subscribers reach their limit together, so the cost must not follow the number of
//! messages. Readers skip whole chunks by the counts in their marks, and frames are parsed only in
//! the runs at the two ends of what is dropped.

use super::{Backlog, Content, Item, READER_STEPS, SPAN_STEPS, find_bound};
use crate::budget::Budget;
use crate::delivery::chunk::{END, Reader, Sequence};
use crate::delivery::store::{Reading, Store};
use crate::protocol::Encoding;

/// What it costs to find the end of a frame.
const FRAME_STEPS: usize = 8;

/// The search for the end of the drop looks at every reader in each of its steps. Once this much is
/// left for each reader, it is cheaper to go on run by run.
const SLACK_BYTES_PER_READER: usize = 64;

/// One pass over the start of a backlog.
struct DropPass<'a> {
    backlog: &'a mut Backlog,
    store: &'a mut Store,
    budget: &'a mut Budget,
    encoding: Encoding,
    len: &'a mut usize,
    /// The items that stay, which go back to the front at the end.
    kept: Vec<Item>,
    /// The messages that are missing since the last of those.
    gap: u64,
    dropped: usize,
}

/// How the unsent part of a run divides.
#[derive(Default)]
struct Division {
    /// The rest of a frame whose start was sent.
    begun_bytes: usize,
    /// The whole frames after it that are dropped.
    dropped_bytes: usize,
    dropped_messages: usize,
}

impl Backlog {
    /// Drops whole messages, oldest first, until `len` is at most `target` or none can go. Returns
    /// how many were dropped.
    pub fn drop_oldest(
        &mut self,
        (len, target): (&mut usize, usize),
        encoding: Encoding,
        store: &mut Store,
        budget: &mut Budget,
    ) -> usize {
        assert!(self.notes.is_empty(), "only a subscriber that lags has messages dropped");
        self.change(store, |backlog, store| {
            DropPass { backlog, store, budget, encoding, len, kept: Vec::new(), gap: 0, dropped: 0 }
                .run(target)
        })
    }

    /// What is left of a message that a drop had to keep because its start was sent.
    pub fn begun_message_bytes(&self) -> usize {
        self.items.front().filter(|item| item.content == Content::BegunMessage).map_or(0, Item::len)
    }
}

impl DropPass<'_> {
    fn run(mut self, target: usize) -> usize {
        let mut settled_readers = Vec::new();
        while self.backlog.first_shared() < self.backlog.settled {
            settled_readers.extend(self.backlog.readers.pop());
        }
        while self.backlog.first_own() < self.backlog.settled {
            self.kept.extend(self.backlog.pop_item());
        }
        self.budget.charge(settled_readers.len() * READER_STEPS);

        let all_before = self.find_end(self.len.saturating_sub(target));
        loop {
            let (shared, own) = (self.backlog.first_shared(), self.backlog.first_own());
            let wanted = match shared.min(own) {
                END => break,
                next if next < all_before => usize::MAX,
                _ if *self.len > target => *self.len - target,
                _ => break,
            };
            if shared < own { self.drop_shared(all_before.min(own), wanted) } else { self.drop_own(wanted) }
        }
        self.announce_gap();

        self.budget.charge(self.kept.len() * SPAN_STEPS);
        self.backlog.readers.extend(settled_readers);
        for item in self.kept.into_iter().rev() {
            self.backlog.item_bytes += item.piece.owned_bytes();
            self.backlog.items.push_front(item);
        }
        self.dropped
    }

    /// A point before which the messages are nearly `excess` bytes long, and no longer.
    fn find_end(&mut self, excess: usize) -> Sequence {
        let (backlog, store) = (&*self.backlog, &*self.store);
        let last = store.last_sequence() + 1;
        let first = backlog.first_shared().min(backlog.first_own()).min(last);
        let looks = std::cell::Cell::new(0);
        let lengths = |bound| {
            looks.set(looks.get() + backlog.readers.len());
            let spans = backlog.readers.iter().flat_map(move |reader| store.spans(reader, bound));
            let items = backlog.items_before(bound);
            let own = items.map(|item| if item.content == Content::Messages { item.len() } else { 0 });
            spans.map(|span| span.unsent().len()).chain(own).inspect(|_| looks.set(looks.get() + 1))
        };
        let end = find_bound((first, last), excess, backlog.readers.len() * SLACK_BYTES_PER_READER, lengths);
        self.budget.charge(looks.get() * SPAN_STEPS);
        end
    }

    /// Drops from the first reader: all its runs before `bound`, or else frames of its first run.
    fn drop_shared(&mut self, bound: Sequence, wanted: usize) {
        let mut reader = self.backlog.readers.pop().expect("the next run is a reader's");
        self.budget.charge(READER_STEPS);
        let chunk = self.store.chunk(&reader);
        let (run, messages) = chunk.run(reader.mark as usize);
        let offset = reader.offset as usize;
        let division = if reader.sequence < bound && offset == run.start {
            whole_runs(self.store, &reader, bound, self.budget)
        } else {
            let bytes = &chunk.piece.bytes()[run.clone()];
            divide((bytes, messages), offset - run.start, wanted, self.encoding, self.budget)
        };
        if division.begun_bytes > 0 {
            let rest = chunk.piece.slice(offset..offset + division.begun_bytes);
            self.kept.push(Item::new(reader.sequence, Content::BegunMessage, rest, 0));
        }
        if self.store.advance(&mut reader, division.begun_bytes + division.dropped_bytes)
            == Reading::Continues
        {
            self.backlog.readers.push(reader);
        }
        self.count(&division);
    }

    fn drop_own(&mut self, wanted: usize) {
        self.budget.charge(SPAN_STEPS);
        let first = &mut self.backlog.items[0];
        match first.content {
            Content::Messages => {
                let (run, offset) =
                    ((first.piece.bytes(), first.mark.messages as usize), first.offset as usize);
                let division = divide(run, offset, wanted, self.encoding, self.budget);
                if division.begun_bytes > 0 {
                    let rest = first.piece.slice(offset..offset + division.begun_bytes);
                    self.kept.push(Item::new(first.mark.sequence, Content::BegunMessage, rest, 0));
                }
                first.offset += (division.begun_bytes + division.dropped_bytes) as u32;
                if first.len() == 0 {
                    self.backlog.pop_item();
                }
                self.count(&division);
            }
            Content::LossNotice(count) if first.offset == 0 => {
                self.gap += count;
                *self.len -= first.len();
                self.backlog.pop_item();
            }
            Content::LossNotice(_) | Content::Replies | Content::BegunMessage | Content::Placeholder => {
                self.announce_gap();
                self.kept.extend(self.backlog.pop_item());
            }
        }
    }

    fn count(&mut self, division: &Division) {
        *self.len -= division.dropped_bytes;
        self.gap += division.dropped_messages as u64;
        self.dropped += division.dropped_messages;
    }

    /// The notice takes the number of the last thing that was kept, and so comes directly after it.
    fn announce_gap(&mut self) {
        if self.gap > 0 {
            let sequence = self.kept.last().map_or(0, |item| item.mark.sequence).max(self.backlog.settled);
            let notice = Item::loss_notice(sequence, std::mem::take(&mut self.gap), self.encoding);
            *self.len += notice.len();
            self.kept.push(notice);
        }
    }
}

/// All runs before `bound` of a reader that is at the start of one.
fn whole_runs(store: &Store, reader: &Reader, bound: Sequence, budget: &mut Budget) -> Division {
    let mut division = Division::default();
    let mut passed = store.chunk(reader).marks[..reader.mark as usize].last().map_or(0, |mark| mark.messages);
    for span in store.spans(reader, bound) {
        budget.charge(2 * SPAN_STEPS);
        let messages = span.marks[span.marks.len() - 1].messages - std::mem::take(&mut passed);
        division.dropped_messages += messages as usize;
        division.dropped_bytes += span.unsent().len();
    }
    division
}

/// Finds the fewest whole frames after `offset` in a run that are `wanted` bytes long, or all.
fn divide(
    (run, messages): (&[u8], usize),
    offset: usize,
    wanted: usize,
    encoding: Encoding,
    budget: &mut Budget,
) -> Division {
    let mut frame_len = |start: usize| {
        budget.charge(FRAME_STEPS);
        // Finding the end of a large frame may take a search through all of it.
        if messages == 1 { run.len() } else { encoding.frame_len(&run[start..]) }
    };
    let (mut start, mut messages_left) = (0, messages);
    while start < offset {
        start += frame_len(start);
        messages_left -= 1;
    }
    if wanted >= run.len() - start {
        let (begun_bytes, dropped_bytes) = (start - offset, run.len() - start);
        return Division { begun_bytes, dropped_bytes, dropped_messages: messages_left };
    }
    let mut division = Division { begun_bytes: start - offset, ..Division::default() };
    while division.dropped_bytes < wanted {
        division.dropped_bytes += frame_len(start + division.dropped_bytes);
        division.dropped_messages += 1;
    }
    division
}
