//! A cheaper way to queue for subscribers that keep up and get only some of the messages.
//!
//! Their spans do not merge, so a backlog would take one for each delivery, and a thousand growing
//! backlogs do not fit the cache. Instead the lane numbers such spans in one [`Menu`], and each
//! subscriber notes its [`Picks`] as bits. They last only until its next write.

use std::collections::VecDeque;

use super::store::{Span, Store};
use crate::system::prefetch::prefetch_after;

const WORD_BITS: u64 = u64::BITS as u64;

/// Numbered spans, with one reference to each.
#[derive(Default)]
pub struct Menu {
    spans: VecDeque<Span>,
    first_number: u64,
}

impl Menu {
    pub fn next_number(&self) -> u64 {
        self.first_number + self.spans.len() as u64
    }

    pub fn add(&mut self, span: Span, store: &mut Store) -> u64 {
        store.retain(span);
        self.spans.push_back(span);
        self.next_number() - 1
    }

    /// Nobody may still have picked one of these.
    pub fn remove_before(&mut self, number: u64, store: &mut Store) {
        store.release_all(self.spans.drain(..(number - self.first_number) as usize));
        self.first_number = number;
    }

    pub fn shrink(&mut self) {
        self.spans.shrink_to_fit();
    }
}

/// A rising series of numbers on the menu.
#[derive(Default)]
pub struct Picks {
    earlier: Vec<Word>,
    last: Word,
    bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Word {
    first_number: u64,
    bits: u64,
}

impl Picks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.last.bits == 0
    }

    /// The summed length of the spans.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn add(&mut self, number: u64, bytes: usize) {
        self.bytes += bytes;
        if self.is_empty() || number - self.last.first_number >= WORD_BITS {
            let full = std::mem::replace(&mut self.last, Word { first_number: number, bits: 0 });
            if full.bits != 0 {
                self.earlier.push(full);
                prefetch_after(self.earlier.last());
            }
        }
        self.last.bits |= 1 << (number - self.last.first_number);
    }

    /// Visits the spans in order.
    #[inline]
    pub fn for_each(&self, menu: &Menu, mut visit: impl FnMut(Span)) {
        for &Word { first_number, mut bits } in self.earlier.iter().chain([&self.last]) {
            while bits != 0 {
                let number = first_number + u64::from(bits.trailing_zeros());
                visit(menu.spans[(number - menu.first_number) as usize]);
                bits &= bits - 1;
            }
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.earlier.clear();
        (self.last, self.bytes) = (Word::default(), 0);
    }

    pub fn shrink(&mut self) {
        self.earlier.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Meter;
    use crate::delivery::store::{Content, Tape};

    #[test]
    fn picks_give_back_their_spans_at_any_density() {
        let (mut store, mut menu, mut picks) =
            (Store::new(Meter::new(None)), Menu::default(), Picks::default());
        let mut random = fastrand::Rng::with_seed(1);
        for one_in in [1, 2, 10, 64, 200] {
            let mut expected = Vec::new();
            for count in 0..2000 {
                let text = format!("{count},");
                let span = store.append(Tape::Resp2, text.as_bytes(), Content::Messages);
                let number = menu.add(span, &mut store);
                store.release(span);
                if random.usize(..one_in) == 0 {
                    picks.add(number, span.len());
                    expected.extend_from_slice(text.as_bytes());
                }
            }
            let mut found = Vec::new();
            picks.for_each(&menu, |span| found.extend_from_slice(store.bytes(span)));
            assert_eq!((picks.bytes(), &found), (expected.len(), &expected));
            picks.clear();
            menu.remove_before(menu.next_number(), &mut store);
        }
        store.shrink();
        assert_eq!(store.held_bytes(), 0);
    }
}
