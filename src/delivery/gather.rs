//! Turns a backlog into the parts of one system call.

use std::io::IoSlice;
use std::ops::Range;

use smallvec::SmallVec;

/// Below this, copying a piece costs less than the kernel spends on one more part.
const DIRECT_PIECE_BYTES_MIN: usize = 2048;
const PARTS_MAX: usize = 64;

/// More than a socket takes at once would be gathered in vain.
const WRITE_BYTES_MAX: usize = 512 * 1024;

pub type Parts<'a> = SmallVec<[IoSlice<'a>; 8]>;

enum Part<'a> {
    Gathered(Range<usize>),
    Direct(&'a [u8]),
}

/// Takes pieces for one write. Small ones are copied together into `buffer`.
#[inline]
pub fn gather<'a>(pieces: impl Iterator<Item = &'a [u8]>, buffer: &'a mut Vec<u8>) -> Parts<'a> {
    buffer.clear();
    let mut parts = SmallVec::<[Part<'a>; 8]>::new();
    let (mut gathered_from, mut direct_bytes) = (0, 0);
    for piece in pieces {
        if piece.len() < DIRECT_PIECE_BYTES_MIN {
            buffer.extend_from_slice(piece);
        } else {
            if gathered_from < buffer.len() {
                parts.push(Part::Gathered(gathered_from..buffer.len()));
                gathered_from = buffer.len();
            }
            parts.push(Part::Direct(piece));
            direct_bytes += piece.len();
            if parts.len() + 2 > PARTS_MAX {
                break;
            }
        }
        if buffer.len() + direct_bytes >= WRITE_BYTES_MAX {
            break;
        }
    }
    if gathered_from < buffer.len() {
        parts.push(Part::Gathered(gathered_from..buffer.len()));
    }
    let slice = |part| match part {
        Part::Gathered(range) => IoSlice::new(&buffer[range]),
        Part::Direct(piece) => IoSlice::new(piece),
    };
    parts.into_iter().map(slice).collect()
}
