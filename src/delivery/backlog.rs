//! What one subscriber has yet to be sent, as ranges of the lane's store.

use std::collections::VecDeque;

use super::store::{Content, Span, Store, Tape};
use super::{LOST_CHANNEL, loss_notice};
use crate::protocol::frame::{self, Frame};
use crate::protocol::{Protocol, parse_integer};
use crate::system::prefetch::prefetch_after;

/// Holds one reference to each of its spans.
#[derive(Debug, Default)]
pub struct Backlog {
    spans: VecDeque<Span>,
    /// The unsent bytes.
    len: usize,
    /// How much of the first span was sent. The span stays whole, so its frames can be found.
    first_sent: u32,
    /// Where the span that was pushed last ends. It saves a look at that span, which is rarely in
    /// the cache, for most spans that cannot continue it.
    last_end: u32,
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What is left of the first span, if that holds messages.
    pub fn leading_message_bytes(&self) -> usize {
        let first = self.spans.front().filter(|span| span.content == Content::Messages);
        first.map_or(0, |span| span.len() - self.first_sent as usize)
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        self.spans.capacity() * size_of::<Span>()
    }

    /// Whether `span` would probably not merge with the last one, nor start a series that does.
    #[inline]
    pub fn is_apart_from(&self, span: Span) -> bool {
        !self.is_empty() && self.last_end != span.marks().0 && !span.starts_segment()
    }

    #[inline]
    pub fn push(&mut self, span: Span) {
        self.len += span.len();
        let (start, end) = span.marks();
        let may_continue = std::mem::replace(&mut self.last_end, end) == start;
        if !(may_continue && self.spans.back_mut().is_some_and(|last| last.absorb(span))) {
            self.spans.push_back(span);
            prefetch_after(self.spans.back());
        }
    }

    /// The unsent bytes, in order.
    #[inline]
    pub fn pieces<'a>(&self, store: &'a Store) -> impl Iterator<Item = &'a [u8]> {
        let mut skip = self.first_sent as usize;
        store.pieces(self.spans.iter()).map(move |piece| &piece[std::mem::take(&mut skip)..])
    }

    /// Forgets the first `sent` unsent bytes.
    #[inline]
    pub fn advance(&mut self, sent: usize, store: &mut Store) {
        self.len -= sent;
        let mut sent = sent + self.first_sent as usize;
        let mut finished = 0;
        store.release_all(self.spans.iter().map_while(|&span| {
            (sent, finished) = (sent.checked_sub(span.len())?, finished + 1);
            Some(span)
        }));
        self.spans.drain(..finished);
        self.first_sent = sent as u32;
    }

    pub fn clear(&mut self, store: &mut Store) {
        store.release_all(std::mem::take(self).spans.into_iter());
    }

    pub fn shrink(&mut self) {
        self.spans.shrink_to(self.spans.len() * 2);
    }

    /// Protects everything queued so far from [`Backlog::drop_oldest`]. A notice must not stand
    /// before the reply that allowed it, or before a change of protocol.
    pub fn settle(&mut self) {
        if let Some(last) = self.spans.back_mut() {
            last.content = Content::Settled;
        }
    }

    /// Drops whole messages, oldest first, until at most `target` bytes are left or none can go.
    /// A notice takes the place of each run of them. Returns how many were dropped.
    pub fn drop_oldest(&mut self, target: usize, protocol: Protocol, store: &mut Store) -> usize {
        let settled =
            self.spans.iter().rposition(|span| span.content == Content::Settled).map_or(0, |at| at + 1);
        let mut rest = self.spans.split_off(settled);
        if settled == 0 && self.first_sent > 0 {
            self.keep_frame_in_progress(&mut rest, store);
        }
        let (mut dropped, mut in_gap) = (0, 0);
        while self.len > target
            && let Some(span) = rest.pop_front()
        {
            let gone = match span.content {
                Content::Messages => {
                    let (count, len) = frames_covering(store.bytes(span), self.len - target);
                    let (gone, kept) = span.split_at(len);
                    if kept.len() > 0 {
                        rest.push_front(kept);
                    }
                    (dropped, in_gap) = (dropped + count, in_gap + count);
                    gone
                }
                Content::LossNotice => {
                    in_gap += announced_losses(store.bytes(span));
                    span
                }
                Content::Replies | Content::Settled => {
                    self.announce(std::mem::take(&mut in_gap), protocol, store);
                    self.spans.push_back(span);
                    continue;
                }
            };
            self.len -= gone.len();
            store.release(gone);
        }
        self.announce(in_gap, protocol, store);
        self.spans.append(&mut rest);
        dropped
    }

    /// Moves the start of `rest`, to the end of the frame that is partly sent, into the backlog.
    fn keep_frame_in_progress(&mut self, rest: &mut VecDeque<Span>, store: &Store) {
        let Some(mut first) = rest.pop_front() else { return };
        if first.content == Content::Messages {
            let later;
            (first, later) = first.split_at(frames_covering(store.bytes(first), self.first_sent as usize).1);
            if later.len() > 0 {
                rest.push_front(later);
            }
        }
        self.spans.push_back(first);
    }

    fn announce(&mut self, lost: usize, protocol: Protocol, store: &mut Store) {
        if lost > 0 {
            let notice =
                store.encode(loss_notice(itoa::Buffer::new().format(lost)), protocol, Content::LossNotice);
            self.push(notice);
        }
    }

    /// Copies out the spans that keep mostly unused segments alive.
    pub fn compact(&mut self, store: &mut Store) {
        if !self.spans.iter().any(|&span| store.is_wasteful(span)) {
            return;
        }
        let len = self.len;
        for span in std::mem::take(&mut self.spans) {
            if store.is_wasteful(span) {
                self.push(store.copy(Tape::Private, span, Protocol::Resp2));
                store.release(span);
            } else {
                self.push(span);
            }
        }
        self.len = len;
    }
}

/// The number and total length of the fewest leading frames that are at least `len` long.
fn frames_covering(frames: &[u8], len: usize) -> (usize, usize) {
    let (mut count, mut covered) = (0, 0);
    for frame_len in frame::lengths(frames) {
        if covered >= len {
            break;
        }
        (count, covered) = (count + 1, covered + frame_len);
    }
    (count, covered)
}

fn announced_losses(mut notices: &[u8]) -> usize {
    let mut lost = 0;
    while let Some((notice, len)) = Frame::decode(notices) {
        debug_assert_eq!(notice.channel, LOST_CHANNEL);
        lost += parse_integer(notice.payload).unwrap_or(0) as usize;
        notices = &notices[len..];
    }
    lost
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Meter;
    use crate::protocol::frame::Via;

    fn message(store: &mut Store, channel: &[u8], number: usize) -> Span {
        let payload = number.to_string();
        store.encode(
            Frame { via: Via::Channel, channel, payload: payload.as_bytes() },
            Protocol::Resp2,
            Content::Messages,
        )
    }

    fn send(backlog: &mut Backlog, store: &mut Store, len: usize, wire: &mut Vec<u8>) {
        wire.extend(backlog.pieces(store).flatten().take(len));
        backlog.advance(len, store);
    }

    #[test]
    fn notices_account_for_every_dropped_message_and_replies_stay() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut store, mut backlog, mut wire) =
                (Store::new(Meter::new(None)), Backlog::default(), Vec::new());
            let (mut published, mut dropped, mut replies) = (0, 0, 0);
            for _ in 0..2000 {
                match random.u8(..100) {
                    0..80 => {
                        backlog.push(message(&mut store, b"c", published));
                        published += 1;
                    }
                    80..85 => {
                        let mut reply = message(&mut store, b"reply", published);
                        reply.content = Content::Replies;
                        backlog.push(reply);
                        replies += 1;
                    }
                    85..92 => {
                        let len = random.usize(..=backlog.len().min(300));
                        send(&mut backlog, &mut store, len, &mut wire);
                    }
                    92..97 => {
                        dropped += backlog.drop_oldest(random.usize(..1000), Protocol::Resp2, &mut store)
                    }
                    97 => backlog.settle(),
                    _ => {
                        store.shrink();
                        backlog.compact(&mut store);
                    }
                }
            }
            let len = backlog.len();
            send(&mut backlog, &mut store, len, &mut wire);

            let (mut rest, mut next, mut announced) = (&wire[..], 0, 0);
            while let Some((frame, len)) = Frame::decode(rest) {
                let number = parse_integer(frame.payload).unwrap() as usize;
                if frame.channel == LOST_CHANNEL {
                    (next, announced) = (next + number, announced + number);
                } else {
                    assert_eq!(number, next, "seed {seed}");
                    if frame.channel == b"c" { next += 1 } else { replies -= 1 }
                }
                rest = &rest[len..];
            }
            assert_eq!((rest.len(), next, announced, replies), (0, published, dropped, 0), "seed {seed}");
            store.shrink();
            assert!(dropped > 0 && store.held_bytes() == 0, "seed {seed}");
        }
    }

    #[test]
    fn a_sparse_backlog_is_copied_out_of_its_segments() {
        let (mut store, mut backlog) = (Store::new(Meter::new(None)), Backlog::default());
        for number in 0..100_000 {
            let span = message(&mut store, b"c", number);
            if number % 1000 == 0 { backlog.push(span) } else { store.release(span) }
        }
        let before: Vec<u8> = backlog.pieces(&store).flatten().copied().collect();
        assert!(store.held_bytes() > 3_000_000);
        backlog.compact(&mut store);
        assert!(store.held_bytes() < 300_000);
        assert!(backlog.pieces(&store).flatten().eq(&before));
    }
}
