//! Puts the runs of several spans into the order of their sequence numbers.

use super::chunk::{Sequence, Span};

const WORD_BITS: usize = u64::BITS as usize;

/// The widest range of sequence numbers for which the table is used.
const TABLE_LEN_MAX: usize = 64 * 1024;

/// With fewer runs than one in this many numbers, sorting them is faster than searching the table.
const NUMBERS_PER_RUN_MAX: usize = 512;

/// Whether two of the runs may have the same sequence number. The earlier span's then comes first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ties {
    Impossible,
    Possible,
}

/// Comparing runs would cost a mispredicted branch or two for each, which is more than copying a
/// small one. So each run is entered in a table at its number, and the table is read in order.
#[derive(Default)]
pub struct Merger {
    /// One bit for each number that has a run. All are clear between merges.
    present: Vec<u64>,
    /// For those numbers, the index of the run's span.
    span_indexes: Vec<[u16; WORD_BITS]>,
}

impl Merger {
    /// Visits each run, with the index of its span. No span may be empty.
    #[inline]
    pub fn merge<'a>(&mut self, spans: &mut [Span<'a>], ties: Ties, mut visit: impl FnMut(usize, &'a [u8])) {
        let first = spans.iter().map(|span| span.marks[0].sequence).min().unwrap_or(0);
        let last = spans.iter().map(|span| span.marks[span.marks.len() - 1].sequence).max().unwrap_or(0);
        let runs: usize = spans.iter().map(|span| span.marks.len()).sum();
        let fits_table = last - first < TABLE_LEN_MAX.min(runs * NUMBERS_PER_RUN_MAX) as Sequence;
        if ties == Ties::Possible || !fits_table {
            return sorted_indexes(spans).into_iter().for_each(|(_, at)| visit(at, spans[at].take_run()));
        }

        let words = (last - first) as usize / WORD_BITS + 1;
        if self.present.len() < words {
            self.present.resize(words, 0);
            self.span_indexes.resize(words, [0; WORD_BITS]);
        }
        let (present, span_indexes) = (&mut self.present[..words], &mut self.span_indexes[..words]);
        // Without ties there are no more spans than numbers, so an index fits 16 bits.
        for (at, span) in spans.iter().enumerate() {
            for mark in span.marks {
                let number = (mark.sequence - first) as usize;
                debug_assert_eq!(present[number / WORD_BITS] & 1 << (number % WORD_BITS), 0);
                present[number / WORD_BITS] |= 1 << (number % WORD_BITS);
                span_indexes[number / WORD_BITS][number % WORD_BITS] = at as u16;
            }
        }
        for (word, indexes) in present.iter_mut().zip(span_indexes) {
            let mut bits = std::mem::take(word);
            while bits != 0 {
                let at = usize::from(indexes[bits.trailing_zeros() as usize]);
                visit(at, spans[at].take_run());
                bits &= bits - 1;
            }
        }
    }
}

fn sorted_indexes(spans: &[Span<'_>]) -> Vec<(Sequence, usize)> {
    let mut indexes = Vec::new();
    for (at, span) in spans.iter().enumerate() {
        indexes.extend(span.marks.iter().map(|mark| (mark.sequence, at)));
    }
    indexes.sort_unstable();
    indexes
}
