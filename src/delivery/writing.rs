//! Writes backlogs to their sinks, and keeps track of those that fall behind.

use std::io;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use super::Port;
use super::gather::gather;
use super::lane::{Queued, Shift};
use super::outbox::{Lag, Outbox, Turn};
use crate::client::CloseReason;
use crate::system::clock::Moment;

/// A write of this size takes as long as a small one, so it counts as one more in a slice.
const BYTES_PER_WRITE_COST: usize = 128 * 1024;

impl Shift<'_> {
    pub fn write_slice(&mut self, writes_left: &mut usize) {
        while *writes_left > 0
            && let Some(Queued { index, .. }) = self.lane.queue.pop_front()
        {
            let index = index as usize;
            if self.lane.outboxes[index].turn == Turn::Queued {
                let (sent, turn) = self.write(index);
                *writes_left = writes_left.saturating_sub(1 + sent / BYTES_PER_WRITE_COST);
                match turn {
                    Turn::Queued => self.lane.enqueue(index),
                    Turn::Idle => self.finish_round(index),
                    Turn::Blocked => self.lane.outboxes[index].turn = Turn::Blocked,
                    Turn::Closed => {}
                }
            }
        }
    }

    /// One write to one sink. Returns the bytes sent, and what the outbox needs next.
    #[inline]
    pub(super) fn write(&mut self, index: usize) -> (usize, Turn) {
        let lane = &mut *self.lane;
        let (outbox, Some(connection)) = (&mut lane.outboxes[index], &lane.connections[index]) else {
            return (0, Turn::Closed);
        };
        lane.picked_spans.clear();
        outbox.picks.for_each(&lane.menu, |span| lane.picked_spans.push(span));
        let pieces = outbox.backlog.pieces(&lane.store).chain(lane.store.pieces(lane.picked_spans.iter()));
        let parts = gather(pieces, &mut lane.gather_buffer);
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let result = match &connection.lag {
            None => connection.sink.try_write(&parts),
            Some(lag) => match connection.sink.poll_write(&mut Context::from_waker(&lag.waker), &parts) {
                Poll::Ready(result) => result,
                Poll::Pending => return (0, Turn::Blocked),
            },
        };
        drop(parts);
        let (sent, is_full) = match result {
            Ok(written) => (written.bytes, written.bytes < offered || written.needs_flush),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => (0, true),
            Err(_) => {
                connection.client.close(CloseReason::Broken);
                self.close(index);
                return (0, Turn::Closed);
            }
        };
        if sent == outbox.unsent_bytes() {
            outbox.picks.clear();
        } else {
            outbox.move_picks_to_backlog(&lane.menu, &mut lane.store);
        }
        outbox.backlog.advance(sent.min(outbox.backlog.len()), &mut lane.store);
        connection.client.bytes_delivered.add(sent);
        if connection.lag.is_some() {
            // A client that is working through its backlog is not idle.
            connection.client.activity.touch(Moment::now());
        }
        let counters = self.around.stats.local();
        counters.writes.add(1);
        counters.bytes_out.add(sent);
        if !is_full && outbox.backlog.is_empty() {
            if let Some(published) = outbox.waiting_since.take() {
                counters.record_latency(Moment(published.get()).elapsed());
            }
            return (sent, Turn::Idle);
        }
        if is_full {
            self.start_lagging(index);
        }
        self.publish_backlog(index);
        // Even after a short write, the next one is what registers the wake-up.
        (sent, Turn::Queued)
    }

    /// The backlog is empty.
    #[inline]
    fn finish_round(&mut self, index: usize) {
        self.lane.outboxes[index].turn = Turn::Idle;
        let Some(connection) = &self.lane.connections[index] else { return };
        if connection.is_detached {
            self.close(index);
        } else if connection.lag.is_some() || self.lane.outboxes[index].is_heavy {
            self.stop_lagging(index);
            self.set_heavy(index, false);
            self.set_watermark(index);
        }
    }

    fn start_lagging(&mut self, index: usize) {
        let lane = &mut *self.lane;
        let Some(connection) = lane.connections[index].as_mut().filter(|connection| connection.lag.is_none())
        else {
            return;
        };
        let waker = Waker::from(Arc::new(Writable { port: lane.port.clone(), index: index as u32 }));
        connection.lag = Some(Box::new(Lag { waker, above_soft_limit_since: None, bookkeeping_bytes: 0 }));
        lane.lagging.insert(index as u32);
        self.mailbox.lagging.set(lane.lagging.len());
        self.set_heavy(index, false);
        self.set_watermark(index);
    }

    fn stop_lagging(&mut self, index: usize) {
        let lane = &mut *self.lane;
        let Some(connection) = &mut lane.connections[index] else { return };
        let Some(lag) = connection.lag.take() else { return };
        lane.bookkeeping_bytes -= lag.bookkeeping_bytes;
        lane.outboxes[index].backlog.shrink();
        lane.lagging.swap_remove(&(index as u32));
        self.mailbox.lagging.set(lane.lagging.len());
        connection.client.backlog_bytes.set(0);
        // Its task may have stopped reading because of the backlog.
        connection.client.wake();
    }

    #[inline]
    pub(super) fn set_heavy(&mut self, index: usize, is_heavy: bool) {
        let was_heavy = std::mem::replace(&mut self.lane.outboxes[index].is_heavy, is_heavy);
        self.lane.heavy_outboxes = self.lane.heavy_outboxes + usize::from(is_heavy) - usize::from(was_heavy);
    }

    /// Makes a lagging subscriber's backlog known outside the lane.
    pub(super) fn publish_backlog(&mut self, index: usize) {
        let lane = &mut *self.lane;
        let Some(connection) = &mut lane.connections[index] else { return };
        let Some(lag) = &mut connection.lag else { return };
        let backlog = &lane.outboxes[index].backlog;
        let before = std::mem::replace(&mut lag.bookkeeping_bytes, backlog.bookkeeping_bytes());
        lane.bookkeeping_bytes = lane.bookkeeping_bytes + lag.bookkeeping_bytes - before;
        let before = connection.client.backlog_bytes.get();
        connection.client.backlog_bytes.set(backlog.len());
        let pause_above = self.around.settings.client_reply_buffer_limit;
        if before > pause_above && backlog.len() <= pause_above {
            connection.client.wake();
        }
    }

    /// Discards the output and takes no more. The slot is given up once it is also detached.
    pub(super) fn close(&mut self, index: usize) {
        self.stop_lagging(index);
        self.set_heavy(index, false);
        let lane = &mut *self.lane;
        lane.outboxes[index].backlog.clear(&mut lane.store);
        lane.outboxes[index] = Outbox::default();
        if let Some(connection) = lane.connections[index].take_if(|connection| connection.is_detached) {
            drop(connection.sink);
            self.mailbox.free_indexes.push(index as u32);
            connection.client.release();
        }
    }
}

/// Tells a lane that a socket has room again. A late call, for a slot in new use, costs one write.
struct Writable {
    port: Weak<Port>,
    index: u32,
}

impl Wake for Writable {
    fn wake(self: Arc<Self>) {
        if let Some(port) = self.port.upgrade() {
            port.mailbox.writable.push(self.index);
            port.wake();
        }
    }
}
