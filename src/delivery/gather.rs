//! Turns the pieces of one write into the parts of one system call.

use std::io::IoSlice;

use smallvec::SmallVec;

/// Below this, copying a piece costs less than the kernel spends on one more part.
const DIRECT_PIECE_BYTES_MIN: usize = 2048;

/// More than a socket takes at once would be gathered in vain. This also keeps a write to about 512
/// parts, where systems allow 1,024.
pub const WRITE_BYTES_MAX: usize = 512 * 1024;

pub type Parts<'a> = SmallVec<[IoSlice<'a>; 8]>;

/// Collects pieces in order. Small ones are copied together into one buffer.
pub struct Gather<'a> {
    buffer: &'a mut Vec<u8>,
    /// The pieces that are not copied, each with the length that the buffer had before it.
    direct: SmallVec<[(usize, &'a [u8]); 8]>,
}

impl<'a> Gather<'a> {
    #[inline]
    pub fn new(buffer: &'a mut Vec<u8>) -> Self {
        buffer.clear();
        Self { buffer, direct: SmallVec::new() }
    }

    #[inline]
    pub fn push(&mut self, piece: &'a [u8]) {
        if piece.len() < DIRECT_PIECE_BYTES_MIN {
            self.buffer.extend_from_slice(piece);
        } else {
            self.direct.push((self.buffer.len(), piece));
        }
    }

    #[inline]
    pub fn finish(self) -> Parts<'a> {
        let (buffer, mut parts, mut start): (&'a [u8], _, _) = (self.buffer, Parts::new(), 0);
        for (end, piece) in self.direct {
            if start < end {
                parts.push(IoSlice::new(&buffer[start..end]));
            }
            parts.push(IoSlice::new(piece));
            start = end;
        }
        if start < buffer.len() {
            parts.push(IoSlice::new(&buffer[start..]));
        }
        parts
    }
}
