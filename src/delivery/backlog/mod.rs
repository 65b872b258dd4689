//! What one subscriber has yet to be sent: its readers of feeds, its notes of runs in the journal,
//! and items of its own.
//!
//! Runs and items go out in the order of their sequence numbers. Only what a drop leaves behind
//! shares a number with something else, and an item then goes before a reader's run.

mod dropping;
mod sending;

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

pub use sending::Scratch;

use super::chunk::{END, Encoded, Mark, Reader, Sequence, Span};
use super::journal::Note;
use super::store::Store;
use crate::budget::{Budget, Meter};
use crate::log::{Piece, RUN_BYTES_MAX};
use crate::protocol::Encoding;
use crate::system::prefetch::prefetch_after;

/// What it costs to look at one chunk or item, and to move one reader.
const SPAN_STEPS: usize = 8;
const READER_STEPS: usize = 40;

/// An item that is extended gets room for this many times its length, so that it seldom moves.
const ITEM_GROWTH: usize = 4;

/// The room for notes that a backlog starts with.
const NOTES_MIN: usize = 16;

/// Its length is not here but in its [`Tally`](super::subscriber::Tally).
#[derive(Default)]
pub struct Backlog {
    readers: BinaryHeap<Reader>,
    /// In order. A subscriber that lags has none.
    notes: Vec<Note>,
    items: VecDeque<Item>,
    /// The memory that the items own.
    item_bytes: usize,
    /// Nothing before this may be dropped.
    settled: Sequence,
}

/// Bytes for this subscriber alone.
struct Item {
    piece: Piece,
    mark: Mark,
    /// How much of it was sent or dropped.
    offset: u32,
    content: Content,
}

/// What an item holds, which decides what `drop-oldest` may do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Whole frames, which may be dropped.
    Messages,
    /// Says that this many messages were lost here. It may be merged into a later notice.
    LossNotice(u64),
    /// Never dropped.
    Replies,
    /// The rest of a message whose start was sent. Never dropped.
    BegunMessage,
    /// Keeps the place of a replay, and has no bytes. Never dropped.
    Placeholder,
}

impl Item {
    fn new(sequence: Sequence, content: Content, piece: Piece, messages: usize) -> Self {
        let end = u32::try_from(piece.bytes().len()).expect("longer frames are not queued");
        Self { piece, mark: Mark { sequence, end, messages: messages as u32 }, offset: 0, content }
    }

    fn loss_notice(sequence: Sequence, count: u64, encoding: Encoding) -> Self {
        let mut bytes = Vec::new();
        encoding.encode_loss(Some(count), &mut bytes);
        Self::new(sequence, Content::LossNotice(count), Piece::Owned(bytes), 0)
    }

    #[inline]
    fn len(&self) -> usize {
        (self.mark.end - self.offset) as usize
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        let marks = std::slice::from_ref(&self.mark);
        Span { bytes: self.piece.bytes(), offset: self.offset as usize, marks }
    }
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.readers.is_empty() && self.notes.is_empty() && self.items.is_empty()
    }

    /// The memory that it has allocated. An empty backlog has none.
    #[inline]
    fn held_bytes(&self) -> usize {
        self.readers.capacity() * size_of::<Reader>()
            + self.notes.capacity() * size_of::<Note>()
            + self.items.capacity() * size_of::<Item>()
            + self.item_bytes
    }

    /// Makes a change, and has the store count what it does to the backlog's memory.
    #[inline]
    fn change<R>(&mut self, store: &mut Store, change: impl FnOnce(&mut Self, &mut Store) -> R) -> R {
        let before = self.held_bytes();
        let result = change(self, store);
        if self.is_empty() {
            debug_assert_eq!(self.item_bytes, 0);
            self.readers = BinaryHeap::new();
            self.notes = Vec::new();
            self.items = VecDeque::new();
        }
        store.recount(before, self.held_bytes());
        result
    }

    /// Returns how much memory it allocated, which the store must count.
    #[inline]
    #[must_use]
    pub fn add_reader(&mut self, reader: Reader) -> usize {
        let before = self.readers.capacity();
        self.readers.push(reader);
        (self.readers.capacity() - before) * size_of::<Reader>()
    }

    #[inline]
    pub fn add_note(&mut self, note: Note, store: &mut Store) {
        if self.notes.len() == self.notes.capacity() {
            self.change(store, |backlog, _| {
                backlog.notes.reserve(NOTES_MIN);
                backlog.notes.push(note);
            });
        } else {
            self.notes.push(note);
        }
        store.journal.retain(note);
    }

    /// Makes items of the notes, so that the backlog can wait for long without keeping the journal.
    pub fn leave_journal(&mut self, store: &mut Store, meter: &Arc<Meter>, budget: &mut Budget) {
        self.change(store, |backlog, store| backlog.replace_notes(store, meter, budget));
    }

    fn replace_notes(&mut self, store: &mut Store, meter: &Arc<Meter>, budget: &mut Budget) {
        let notes = std::mem::take(&mut self.notes);
        if notes.is_empty() {
            return;
        }
        budget.charge((notes.len() + self.items.len()) * READER_STEPS);
        self.items.reserve_exact(notes.len());
        for &note in &notes {
            let Mark { sequence, messages, .. } = store.journal.span(note).marks[0];
            let piece = store.journal.copy_out(note, meter);
            self.push_item(Item::new(sequence, Content::Messages, piece, messages as usize));
        }
        store.journal.release(&notes);
        self.items.make_contiguous().sort_by_key(|item| item.mark.sequence);
    }

    /// Adds messages or replies that are for this subscriber alone.
    #[inline]
    pub fn push(&mut self, content: Content, bytes: Encoded<'_>, messages: usize, store: &mut Store) {
        let sequence = store.next_sequence();
        if let Encoded::Small(bytes) = bytes
            && self.extend_last(sequence, content, bytes, messages, store)
        {
            return;
        }
        self.change(store, |backlog, _| {
            backlog.push_item(Item::new(sequence, content, bytes.to_piece(), messages))
        });
    }

    /// Adds `bytes` to the last item, if that is of the same kind and nothing lies between them.
    #[inline]
    fn extend_last(
        &mut self,
        sequence: Sequence,
        content: Content,
        bytes: &[u8],
        messages: usize,
        store: &mut Store,
    ) -> bool {
        let Some(Item { piece: Piece::Owned(last), mark, content: last_content, .. }) = self.items.back_mut()
        else {
            return false;
        };
        let is_adjacent = self.readers.is_empty() && self.notes.is_empty() || mark.sequence + 1 == sequence;
        let len = last.len() + bytes.len();
        if *last_content != content || !is_adjacent || mark.sequence < self.settled || len > RUN_BYTES_MAX {
            return false;
        }
        if len > last.capacity() {
            let before = last.capacity();
            last.reserve_exact((ITEM_GROWTH * len).min(RUN_BYTES_MAX) - last.len());
            self.item_bytes += last.capacity() - before;
            store.recount(before, last.capacity());
        }
        last.extend_from_slice(bytes);
        prefetch_after(last);
        *mark = Mark { sequence, end: len as u32, messages: mark.messages + messages as u32 };
        true
    }

    /// Adds the notice for one message that was never queued, and returns its length.
    pub fn push_loss(&mut self, encoding: Encoding, store: &mut Store) -> usize {
        let notice = Item::loss_notice(store.next_sequence(), 1, encoding);
        let len = notice.len();
        self.change(store, |backlog, _| backlog.push_item(notice));
        len
    }

    /// Keeps a place for a replay, and returns its number.
    pub fn push_placeholder(&mut self, store: &mut Store) -> Sequence {
        let sequence = store.next_sequence();
        let placeholder = Item::new(sequence, Content::Placeholder, Piece::Owned(Vec::new()), 0);
        self.change(store, |backlog, _| backlog.push_item(placeholder));
        sequence
    }

    /// Whether all that came before the first placeholder has been sent.
    #[inline]
    pub fn is_at_placeholder(&self) -> bool {
        let first = self.items.front().filter(|item| item.content == Content::Placeholder);
        first.is_some_and(|item| item.mark.sequence < self.first_shared())
    }

    pub fn pop_placeholder(&mut self, store: &mut Store) {
        assert!(self.is_at_placeholder());
        self.change(store, |backlog, _| backlog.pop_item());
    }

    /// Protects everything queued so far from being dropped. A loss notice must not stand before
    /// the reply that allowed it, or before a change of encoding.
    pub fn settle(&mut self, now: Sequence) {
        self.settled = now;
    }

    #[inline]
    pub fn settled(&self) -> Sequence {
        self.settled
    }

    pub fn clear(&mut self, store: &mut Store, budget: &mut Budget) {
        self.change(store, |backlog, store| {
            let chunks: usize = backlog.readers.iter().map(|reader| store.spans(reader, END).count()).sum();
            budget.charge((chunks + backlog.items.len()) * SPAN_STEPS);
            backlog.release_all(store);
        });
    }

    #[inline]
    fn release_all(&mut self, store: &mut Store) {
        self.readers.drain().for_each(|mut reader| _ = store.advance(&mut reader, usize::MAX));
        store.journal.release(&self.notes);
        self.notes.clear();
        self.items.clear();
        self.item_bytes = 0;
    }

    #[inline]
    fn push_item(&mut self, item: Item) {
        self.item_bytes += item.piece.owned_bytes();
        self.items.push_back(item);
    }

    #[inline]
    fn pop_item(&mut self) -> Option<Item> {
        self.items.pop_front().inspect(|item| self.item_bytes -= item.piece.owned_bytes())
    }

    #[inline]
    fn first_shared(&self) -> Sequence {
        self.readers.peek().map_or(END, |reader| reader.sequence)
    }

    #[inline]
    fn first_own(&self) -> Sequence {
        self.items.front().map_or(END, |item| item.mark.sequence)
    }

    #[inline]
    fn items_before(&self, bound: Sequence) -> impl Iterator<Item = &Item> {
        self.items.iter().take_while(move |item| item.mark.sequence < bound)
    }
}

/// Finds by bisection a point in `first..=last` before which lie at most `bytes_max` bytes, and not
/// many fewer: `slack` fewer, or one run. `lengths` gives the lengths of all that is before a point.
fn find_bound<I: Iterator<Item = usize>>(
    (first, last): (Sequence, Sequence),
    bytes_max: usize,
    slack: usize,
    mut lengths: impl FnMut(Sequence) -> I,
) -> Sequence {
    // Stopping at the maximum makes the cost follow that, and not the length of the backlog.
    let mut room_at = |bound| lengths(bound).try_fold(bytes_max, usize::checked_sub);
    if room_at(last).is_some() {
        return last;
    }
    let (mut fits, mut too_far, mut room) = (first, last, bytes_max);
    while too_far - fits > 1 && room > slack {
        let middle = fits + (too_far - fits) / 2;
        match room_at(middle) {
            Some(left) => (fits, room) = (middle, left),
            None => too_far = middle,
        }
    }
    fits
}
