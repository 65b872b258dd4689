//! The messages that several of a lane's subscribers wait for, each held once.
//!
//! Runs may spend one round in the [`Journal`]. Otherwise each subscriber list has feeds of its own,
//! one for each encoding in use, and a subscriber has one reader in each feed that holds something
//! for it. So a backlog costs the same however many messages it holds and however its channels
//! interleave, and it keeps alive no other channel's bytes. Only the lane touches its store, so all
//! counts are plain integers.

use ahash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::chunk::{Chunk, END, Encoded, Mark, Reader, Sequence, Span};
use super::feed::{Boundary, Feed, Member};
use super::journal::Journal;
use crate::log::Piece;
use crate::routing::{ListId, Subscribers};
use crate::system::prefetch::prefetch_value;

/// Tables with room for this many entries are part of a lane's fixed cost, and are kept for reuse.
const SPARE_ENTRIES: usize = 256;

/// The feeds of one list. It exists while any of them has a chunk.
struct Audience {
    id: ListId,
    /// The version of the list from which the feeds have their members, and when they got them.
    list: Option<Subscribers>,
    updated: Sequence,
    feeds: SmallVec<[Feed; 1]>,
}

impl Audience {
    fn held_bytes(&self) -> usize {
        let spilled = if self.feeds.spilled() { self.feeds.capacity() * size_of::<Feed>() } else { 0 };
        spilled + self.feeds.iter().map(Feed::held_bytes).sum::<usize>()
    }
}

/// Where a reader is after it has moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Continues,
    /// It has nothing left, and must be dropped.
    Finished,
}

#[derive(Default)]
pub struct Store {
    pub journal: Journal,
    audiences: Slab<Audience>,
    audience_keys: HashMap<ListId, u32>,
    chunks: Slab<Chunk>,
    last_sequence: Sequence,
    /// What the audiences and chunks have allocated, and what others have counted here.
    allocated_bytes: usize,
}

impl Store {
    #[inline]
    pub fn next_sequence(&mut self) -> Sequence {
        self.last_sequence += 1;
        self.last_sequence
    }

    pub fn last_sequence(&self) -> Sequence {
        self.last_sequence
    }

    /// The lane's memory, apart from its fixed costs and from blocks, which have their own charge.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        let table = |capacity: usize, entry_bytes| capacity.saturating_sub(SPARE_ENTRIES) * entry_bytes;
        self.allocated_bytes
            + self.journal.held_bytes()
            + table(self.chunks.capacity(), size_of::<Chunk>())
            + table(self.audiences.capacity(), size_of::<Audience>() + 2 * size_of::<(ListId, u32)>())
    }

    /// Counts a change in the memory that some part of the lane has allocated.
    #[inline]
    pub fn recount(&mut self, before: usize, after: usize) {
        self.allocated_bytes = self.allocated_bytes + after - before;
    }

    /// The key of a list's audience. [`Store::remove_if_unused`] must follow the appends to it.
    #[inline]
    pub fn audience(&mut self, id: ListId) -> usize {
        let key = self.audience_keys.entry(id).or_insert_with(|| {
            self.audiences.insert(Audience { id, list: None, updated: 0, feeds: SmallVec::new() }) as u32
        });
        *key as usize
    }

    /// Whether the feeds have their members from `list`, and got them after `changed`.
    #[inline]
    pub fn is_current(&self, key: usize, list: &Subscribers, changed: Sequence) -> bool {
        let audience = &self.audiences[key];
        audience.updated > changed && audience.list.as_ref().is_some_and(|known| known.is_same(list))
    }

    /// A run must be appended next to each feed that has members.
    pub fn set_members(&mut self, key: usize, list: &Subscribers, members: &[Member]) {
        let now = self.next_sequence();
        let audience = &mut self.audiences[key];
        self.allocated_bytes -= audience.held_bytes();
        for member in members {
            if audience.feeds.iter().all(|feed| feed.encoding != member.encoding) {
                audience.feeds.push(Feed::new(member.encoding));
            }
        }
        for feed in &mut audience.feeds {
            let Boundary::Needed { leavers } = feed.set_members(members, audience.updated) else { continue };
            let Some(last) = feed.last.map(|last| &mut self.chunks[last as usize]) else {
                assert!(leavers.is_empty(), "a reader keeps the last chunk alive");
                continue;
            };
            self.allocated_bytes -= last.held_bytes();
            last.seal();
            if !leavers.is_empty() {
                assert!(last.leavers.is_empty(), "those who stayed were given another chunk");
                last.leavers = leavers.into();
            }
            self.allocated_bytes += last.held_bytes();
        }
        audience.list = Some(list.clone());
        audience.updated = now;
        self.allocated_bytes += audience.held_bytes();
    }

    #[inline]
    pub fn feeds(&self, key: usize) -> &[Feed] {
        &self.audiences[key].feeds
    }

    /// Appends a run to a feed that has members. Each member that had caught up gets a new reader,
    /// which `start` must put in its backlog. That returns how much memory it allocated.
    #[inline]
    pub fn append(
        &mut self,
        (key, feed_index): (usize, usize),
        sequence: Sequence,
        run: Encoded<'_>,
        messages: usize,
        mut start: impl FnMut(Reader) -> usize,
    ) {
        let last = self.audiences[key].feeds[feed_index].last;
        let chunk_key = match last.filter(|&last| self.chunks[last as usize].has_room_for(run)) {
            Some(last) => last,
            None => self.add_chunk(key, feed_index, run),
        };
        let feed = &mut self.audiences[key].feeds[feed_index];
        let chunk = &mut self.chunks[chunk_key as usize];
        self.allocated_bytes -= chunk.held_bytes();
        if let (Piece::Owned(bytes), Encoded::Small(run)) = (&mut chunk.piece, run) {
            bytes.extend_from_slice(run);
        }
        let (offset, earlier_messages) = chunk.marks.last().map_or((0, 0), |last| (last.end, last.messages));
        let mark = chunk.marks.len() as u32;
        let end = u32::try_from(chunk.len()).expect("longer frames are not queued");
        chunk.marks.push(Mark { sequence, end, messages: earlier_messages + messages as u32 });
        self.allocated_bytes += chunk.held_bytes();
        feed.len += run.len();

        chunk.readers += feed.caught_up.len() as u32;
        for subscriber in feed.caught_up.drain(..) {
            self.allocated_bytes += start(Reader { sequence, chunk: chunk_key, mark, offset, subscriber });
        }
        debug_assert_eq!(chunk.readers as usize, feed.members.len());
    }

    fn add_chunk(&mut self, key: usize, feed_index: usize, run: Encoded<'_>) -> u32 {
        let feed = &mut self.audiences[key].feeds[feed_index];
        let chunk_key = self.chunks.vacant_key() as u32;
        let previous_len = feed.last.replace(chunk_key).and_then(|previous| {
            let previous = &mut self.chunks[previous as usize];
            self.allocated_bytes -= previous.held_bytes();
            previous.seal();
            previous.next = Some(chunk_key);
            self.allocated_bytes += previous.held_bytes();
            matches!(previous.piece, Piece::Owned(_)).then(|| previous.len())
        });
        let piece = match run {
            Encoded::Small(_) => Piece::Owned(Vec::with_capacity(feed.chunk_bytes(run, previous_len))),
            Encoded::Large(block) => Piece::whole(block),
        };
        let chunk = Chunk {
            marks: SmallVec::with_capacity(piece.owned_bytes() / run.len()),
            piece,
            readers: (feed.members.len() - feed.caught_up.len()) as u32,
            next: None,
            leavers: Box::default(),
            is_sealed: false,
            audience: key as u32,
            feed: feed_index as u8,
        };
        self.allocated_bytes += chunk.held_bytes();
        self.chunks.insert(chunk);
        chunk_key
    }

    #[inline]
    pub fn chunk(&self, reader: &Reader) -> &Chunk {
        &self.chunks[reader.chunk as usize]
    }

    #[inline]
    pub fn prefetch(&self, reader: &Reader) {
        prefetch_value(self.chunk(reader));
    }

    /// What a reader has yet to pass of the runs before `bound`, one span for each chunk.
    #[inline]
    pub fn spans(&self, reader: &Reader, bound: Sequence) -> impl Iterator<Item = Span<'_>> {
        let Reader { subscriber, mut mark, mut offset, .. } = *reader;
        let mut next = Some(reader.chunk);
        std::iter::from_fn(move || {
            let chunk = &self.chunks[next? as usize];
            next = chunk.next_for(subscriber);
            let mut marks = &chunk.marks[std::mem::take(&mut mark) as usize..];
            if bound != END && marks.last()?.sequence >= bound {
                marks = &marks[..marks.partition_point(|mark| mark.sequence < bound)];
                next = None;
            }
            let offset = std::mem::take(&mut offset) as usize;
            (!marks.is_empty()).then(|| Span { bytes: chunk.piece.bytes(), offset, marks })
        })
    }

    /// Moves a reader on by `len` bytes, or to its end, and frees what nobody needs any more.
    #[inline]
    pub fn advance(&mut self, reader: &mut Reader, mut len: usize) -> Reading {
        loop {
            let chunk = &self.chunks[reader.chunk as usize];
            let Some(beyond) = len.checked_sub(chunk.len() - reader.offset as usize) else {
                reader.offset += len as u32;
                let marks = &chunk.marks[reader.mark as usize..];
                let passed = marks.partition_point(|mark| mark.end <= reader.offset);
                reader.mark += passed as u32;
                reader.sequence = marks[passed].sequence;
                return Reading::Continues;
            };
            let Some(next) = self.pass_chunk(reader) else { return Reading::Finished };
            *reader = Reader { chunk: next, mark: 0, offset: 0, ..*reader };
            len = beyond;
        }
    }

    /// Takes a reader out of its chunk, and returns the next one that it must read.
    #[inline]
    fn pass_chunk(&mut self, reader: &Reader) -> Option<u32> {
        let chunk = &mut self.chunks[reader.chunk as usize];
        let next = chunk.next_for(reader.subscriber);
        if next.is_none() && !chunk.is_last_for(reader.subscriber) {
            let feed = &mut self.audiences[chunk.audience as usize].feeds[chunk.feed as usize];
            debug_assert!(feed.caught_up.len() < feed.members.len() && feed.last == Some(reader.chunk));
            feed.caught_up.push(reader.subscriber);
        }
        chunk.readers -= 1;
        if chunk.readers == 0 {
            self.remove_chunk(reader.chunk);
        }
        next
    }

    fn remove_chunk(&mut self, key: u32) {
        let chunk = self.chunks.remove(key as usize);
        self.allocated_bytes -= chunk.held_bytes();
        let feed = &mut self.audiences[chunk.audience as usize].feeds[chunk.feed as usize];
        feed.len -= chunk.len();
        feed.last.take_if(|last| *last == key);
        self.remove_if_unused(chunk.audience as usize);
    }

    #[inline]
    pub fn remove_if_unused(&mut self, key: usize) {
        if self.audiences[key].feeds.iter().any(|feed| feed.len > 0) {
            return;
        }
        let audience = self.audiences.remove(key);
        self.audience_keys.remove(&audience.id);
        self.allocated_bytes -= audience.held_bytes();
        if self.audiences.is_empty() && self.chunks.capacity().max(self.audiences.capacity()) > SPARE_ENTRIES
        {
            assert!(self.chunks.is_empty(), "each chunk belongs to a feed");
            self.chunks = Slab::new();
            self.audiences = Slab::new();
            self.audience_keys = HashMap::default();
        }
    }
}
