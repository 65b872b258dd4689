//! Offers the start of a backlog to a sink, and forgets what the sink took.

use std::io::IoSlice;
use std::sync::Arc;

use super::{Backlog, Content, Item, READER_STEPS, find_bound};
use crate::budget::{Budget, Meter};
use crate::delivery::chunk::{Reader, Sequence, Span};
use crate::delivery::gather::{Gather, WRITE_BYTES_MAX};
use crate::delivery::merge::{Merger, Ties};
use crate::delivery::store::{Reading, Store};
use crate::system::prefetch::prefetch_value;

/// One write takes from at most this many feeds, so that its cost does not grow with the number of
/// channels that a subscriber is behind on.
const WRITE_READERS_MAX: usize = 1024;

/// Memory that a lane reuses for each write.
#[derive(Default)]
pub struct Scratch {
    pub buffer: Vec<u8>,
    merger: Merger,
}

/// What one write offers: all before `bound`, in the items and in these readers.
struct Offer {
    readers: Vec<Reader>,
    bound: Sequence,
}

/// Where a piece of an [`Offer`] comes from.
#[derive(Clone, Copy)]
enum Source {
    Items,
    Notes,
    Reader(usize),
}

impl Backlog {
    /// Gives `write` the next bytes that lie before `bound`, and removes as many as it returns.
    /// `len` is the length of the backlog.
    #[inline]
    pub fn send(
        &mut self,
        (len, bound): (usize, Sequence),
        store: &mut Store,
        scratch: &mut Scratch,
        meter: &Arc<Meter>,
        budget: &mut Budget,
        write: impl FnOnce(&[IoSlice<'_>]) -> usize,
    ) {
        self.change(store, |backlog, store| {
            // Notes are sent all at once or not at all.
            if len > WRITE_BYTES_MAX || backlog.readers.len() > WRITE_READERS_MAX {
                backlog.replace_notes(store, meter, budget);
            }
            let mut offer = backlog.take_offer(len, bound, store);
            budget.charge(offer.readers.len() * READER_STEPS + backlog.notes.len());
            let mut gather = Gather::new(&mut scratch.buffer);
            backlog.for_each_piece(&offer, store, &mut scratch.merger, |_, piece| gather.push(piece));
            let sent = write(&gather.finish());
            if sent < len {
                backlog.replace_notes(store, meter, budget);
            }
            if sent < len && sent > 0 {
                backlog.remove_sent(&mut offer, sent, store, &mut scratch.merger);
            }
            if backlog.readers.is_empty() {
                backlog.readers = offer.readers.into();
            } else {
                backlog.readers.extend(offer.readers);
            }
            if sent == len {
                backlog.release_all(store);
            }
        });
    }

    /// Takes the readers for one write out of the heap.
    #[inline]
    fn take_offer(&mut self, len: usize, bound: Sequence, store: &Store) -> Offer {
        let first = self.first_own().min(self.first_shared());
        let readers = if self.readers.len() <= WRITE_READERS_MAX {
            std::mem::take(&mut self.readers).into_vec()
        } else {
            std::iter::from_fn(|| self.readers.pop()).take(WRITE_READERS_MAX).collect()
        };
        let mut bound = bound.min(self.first_shared());
        if len > WRITE_BYTES_MAX {
            let range = (first, bound.min(store.last_sequence() + 1));
            let lengths = |bound| {
                let spans = readers.iter().flat_map(move |reader| store.spans(reader, bound));
                spans.map(|span| span.unsent().len()).chain(self.items_before(bound).map(Item::len))
            };
            bound = find_bound(range, WRITE_BYTES_MAX, WRITE_BYTES_MAX / 4, lengths).max(first + 1);
        }
        Offer { readers, bound }
    }

    #[inline]
    fn for_each_piece<'a>(
        &'a self,
        &Offer { ref readers, bound }: &Offer,
        store: &'a Store,
        merger: &mut Merger,
        mut visit: impl FnMut(Source, &'a [u8]),
    ) {
        match &readers[..] {
            [] if self.items.is_empty() => {
                store.journal.spans(&self.notes).for_each(|span| visit(Source::Notes, span.unsent()));
            }
            [] if self.notes.is_empty() => {
                self.items_before(bound).for_each(|item| visit(Source::Items, item.span().unsent()))
            }
            [only] if self.items.is_empty() && self.notes.is_empty() => {
                store.spans(only, bound).for_each(|span| visit(Source::Reader(0), span.unsent()));
            }
            _ => {
                let expected = 4 * readers.len() + self.notes.len();
                let (mut spans, mut sources) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
                let mut add = |source: Source, span: Span<'a>| {
                    prefetch_value(span.unsent());
                    sources.push(source);
                    spans.push(span);
                };
                readers.iter().for_each(|reader| store.prefetch(reader));
                let mut ties = Ties::Impossible;
                for item in self.items_before(bound) {
                    add(Source::Items, item.span());
                    if matches!(item.content, Content::LossNotice(_) | Content::BegunMessage) {
                        ties = Ties::Possible;
                    }
                }
                self.notes.iter().for_each(|&note| add(Source::Notes, store.journal.span(note)));
                for (at, reader) in readers.iter().enumerate() {
                    store.spans(reader, bound).for_each(|span| add(Source::Reader(at), span));
                }
                merger.merge(&mut spans, ties, |at, run| visit(sources[at], run));
            }
        }
    }

    /// Goes through the offer again, to find how much of `sent` came from each source.
    fn remove_sent(&mut self, offer: &mut Offer, mut sent: usize, store: &mut Store, merger: &mut Merger) {
        let (mut from_items, mut from_readers) = (0, vec![0; offer.readers.len()]);
        self.for_each_piece(offer, store, merger, |source, piece| {
            let len = piece.len().min(sent);
            sent -= len;
            match source {
                Source::Items => from_items += len,
                Source::Notes => unreachable!("they have become items"),
                Source::Reader(at) => from_readers[at] += len,
            }
        });
        assert_eq!(sent, 0, "a sink takes no more than it is offered");
        let mut lengths = from_readers.into_iter();
        offer
            .readers
            .retain_mut(|reader| store.advance(reader, lengths.next().unwrap_or(0)) == Reading::Continues);
        while from_items > 0 {
            let first = &mut self.items[0];
            let len = first.len().min(from_items);
            first.offset += len as u32;
            from_items -= len;
            if first.len() == 0 {
                self.pop_item();
            }
        }
    }
}
