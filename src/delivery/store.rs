//! The bytes that a lane has yet to write, held once for all of its subscribers.
//!
//! Frames are appended to segments, and a subscriber's backlog is a list of ranges in them. Only
//! the lane touches its store, so the counts that keep segments alive are plain integers.

use std::sync::Arc;

use slab::Slab;

use crate::budget::{Block, Meter};
use crate::log::RUN_BYTES_MAX;
use crate::protocol::Protocol;
use crate::protocol::frame::{self, Frame};
use crate::system::prefetch::prefetch_value;

pub const SEGMENT_BYTES: usize = 4 * RUN_BYTES_MAX;

/// How far ahead of its use a span is fetched.
const PREFETCHED_SPANS: usize = 8;

/// A range of one segment. A span of messages or notices holds whole frames.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    segment: u32,
    start: u32,
    len: u32,
    pub content: Content,
}

/// What `drop-oldest` may do with a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Messages,
    /// Says how many messages were lost here. It may be merged into a later notice.
    LossNotice,
    Replies,
    /// Nothing in it or before it may be dropped.
    Settled,
}

impl Span {
    #[inline]
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Grows by `next` if that follows directly.
    #[inline]
    pub fn absorb(&mut self, next: Self) -> bool {
        let follows = self.segment == next.segment
            && self.start + self.len == next.start
            && self.content == next.content;
        if follows {
            self.len += next.len;
        }
        follows
    }

    /// Its start and its end, each as one number. Different places rarely have the same.
    #[inline]
    pub fn marks(self) -> (u32, u32) {
        let start = self.segment.wrapping_mul(2 * SEGMENT_BYTES as u32).wrapping_add(self.start);
        (start, start.wrapping_add(self.len))
    }

    #[inline]
    pub fn starts_segment(self) -> bool {
        self.start == 0
    }

    pub fn split_at(self, len: usize) -> (Self, Self) {
        let len = len as u32;
        (Self { len, ..self }, Self { start: self.start + len, len: self.len - len, ..self })
    }
}

/// Which open segment takes a frame. Frames that the same subscribers get should be neighbours, so
/// that their spans merge.
#[derive(Clone, Copy, Debug)]
pub enum Tape {
    Resp2,
    Resp3,
    /// For bytes that go to one subscriber.
    Private,
}

struct Segment {
    storage: Storage,
    /// The summed length of all spans that point here.
    referenced_bytes: usize,
    is_open: bool,
}

enum Storage {
    Own(Block),
    /// One large frame, which other lanes may hold too.
    Shared(Arc<Block>),
}

impl Segment {
    #[inline]
    fn bytes(&self) -> &Vec<u8> {
        match &self.storage {
            Storage::Own(block) => &block.bytes,
            Storage::Shared(block) => &block.bytes,
        }
    }
}

/// Reads many spans, most of which lie in the same segment as the one before.
struct Reader<'a> {
    store: &'a Store,
    segment: Option<(u32, &'a [u8])>,
}

impl<'a> Reader<'a> {
    #[inline]
    fn bytes(&mut self, span: Span) -> &'a [u8] {
        let bytes = match self.segment {
            Some((index, bytes)) if index == span.segment => bytes,
            _ => self.segment.insert((span.segment, self.store.segments[span.segment as usize].bytes())).1,
        };
        &bytes[span.start as usize..][..span.len()]
    }
}

/// Every method that makes a span gives the caller one reference to it.
pub struct Store {
    segments: Slab<Segment>,
    open: [Option<usize>; 3],
    held_bytes: usize,
    meter: Arc<Meter>,
}

impl Store {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self { segments: Slab::new(), open: [None; 3], held_bytes: 0, meter }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    #[inline]
    pub fn bytes(&self, span: Span) -> &[u8] {
        self.reader().bytes(span)
    }

    /// The bytes of many spans, each fetched into the cache some time before it is given out.
    #[inline]
    pub fn pieces<'a, 's>(
        &'a self,
        spans: impl Iterator<Item = &'s Span> + Clone,
    ) -> impl Iterator<Item = &'a [u8]> {
        let (mut reader, mut scout) = (self.reader(), self.reader());
        let mut ahead = spans.clone().skip(PREFETCHED_SPANS);
        spans.map(move |&span| {
            if let Some(&later) = ahead.next() {
                prefetch_value(scout.bytes(later));
            }
            reader.bytes(span)
        })
    }

    #[inline]
    fn reader(&self) -> Reader<'_> {
        Reader { store: self, segment: None }
    }

    #[inline]
    pub fn append(&mut self, tape: Tape, bytes: &[u8], content: Content) -> Span {
        let index = self.segment_with_room(tape, bytes.len());
        Self::extend(index, &mut self.segments[index], content, |out| out.extend_from_slice(bytes))
    }

    pub fn encode(&mut self, frame: Frame<'_>, protocol: Protocol, content: Content) -> Span {
        let index = self.segment_with_room(Tape::Private, frame.encoded_len());
        Self::extend(index, &mut self.segments[index], content, |out| {
            let start = out.len();
            frame.encode(out);
            frame::translate(&mut out[start..], protocol);
        })
    }

    /// Copies a span, and rewrites its RESP2 frames for `protocol`.
    pub fn copy(&mut self, tape: Tape, span: Span, protocol: Protocol) -> Span {
        let (from, to) = (span.segment as usize, self.segment_with_room(tape, span.len()));
        let range = span.start as usize..span.start as usize + span.len();
        let (source, target) = if from == to {
            (None, &mut self.segments[to])
        } else {
            let (source, target) = self.segments.get2_mut(from, to).expect("both segments are in use");
            (Some(source.bytes()), target)
        };
        Self::extend(to, target, span.content, |out| {
            let start = out.len();
            match source {
                Some(source) => out.extend_from_slice(&source[range]),
                None => out.extend_from_within(range),
            }
            frame::translate(&mut out[start..], protocol);
        })
    }

    pub fn share(&mut self, block: &Arc<Block>) -> Span {
        let len = block.bytes.len();
        let index = self.insert(Storage::Shared(Arc::clone(block)), false);
        self.segments[index].referenced_bytes = len;
        Span { segment: index as u32, start: 0, len: len as u32, content: Content::Messages }
    }

    /// Takes one more reference to a span.
    #[inline]
    pub fn retain(&mut self, span: Span) {
        self.segments[span.segment as usize].referenced_bytes += span.len();
    }

    #[inline]
    pub fn release(&mut self, span: Span) {
        self.release_bytes(span.segment as usize, span.len());
    }

    #[inline]
    pub fn release_all(&mut self, mut spans: impl Iterator<Item = Span>) {
        let Some(first) = spans.next() else { return };
        let (mut segment, mut bytes) = (first.segment, first.len());
        for span in spans {
            if span.segment != segment {
                self.release_bytes(segment as usize, bytes);
                (segment, bytes) = (span.segment, 0);
            }
            bytes += span.len();
        }
        self.release_bytes(segment as usize, bytes);
    }

    #[inline]
    fn release_bytes(&mut self, index: usize, bytes: usize) {
        let segment = &mut self.segments[index];
        segment.referenced_bytes -= bytes;
        if segment.referenced_bytes == 0 {
            match &mut segment.storage {
                Storage::Own(block) if segment.is_open => block.bytes.clear(),
                _ => self.remove(index),
            }
        }
    }

    /// Whether the span keeps a segment alive that is far larger than private copies would be.
    pub fn is_wasteful(&self, span: Span) -> bool {
        let segment = &self.segments[span.segment as usize];
        !segment.is_open && segment.referenced_bytes < segment.bytes().capacity() / 4
    }

    /// Gives back the memory that was kept for reuse.
    pub fn shrink(&mut self) {
        for tape in [Tape::Resp2, Tape::Resp3, Tape::Private] {
            self.seal(tape);
        }
        self.segments.shrink_to_fit();
    }

    #[inline]
    fn extend(
        index: usize,
        segment: &mut Segment,
        content: Content,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> Span {
        let Storage::Own(Block { bytes, .. }) = &mut segment.storage else {
            unreachable!("shared blocks are full")
        };
        let start = bytes.len();
        write(bytes);
        segment.referenced_bytes += bytes.len() - start;
        Span { segment: index as u32, start: start as u32, len: (bytes.len() - start) as u32, content }
    }

    #[inline]
    fn segment_with_room(&mut self, tape: Tape, len: usize) -> usize {
        match self.open[tape as usize] {
            Some(index) if self.segments[index].bytes().len() + len <= SEGMENT_BYTES => index,
            _ => self.new_segment(tape, len),
        }
    }

    #[cold]
    fn new_segment(&mut self, tape: Tape, len: usize) -> usize {
        let is_open = len <= RUN_BYTES_MAX;
        let block = Block::new(Vec::with_capacity(if is_open { SEGMENT_BYTES } else { len }), &self.meter);
        let index = self.insert(Storage::Own(block), is_open);
        if is_open {
            self.seal(tape);
            self.open[tape as usize] = Some(index);
        }
        index
    }

    fn seal(&mut self, tape: Tape) {
        let Some(index) = self.open[tape as usize].take() else { return };
        self.segments[index].is_open = false;
        if self.segments[index].referenced_bytes == 0 {
            self.remove(index);
        }
    }

    fn insert(&mut self, storage: Storage, is_open: bool) -> usize {
        let segment = Segment { storage, referenced_bytes: 0, is_open };
        self.held_bytes += segment.bytes().capacity();
        self.segments.insert(segment)
    }

    fn remove(&mut self, index: usize) {
        self.held_bytes -= self.segments.remove(index).bytes().capacity();
    }
}
