//! Decides when a connection must see room in the log before it is read again.

use crate::log::Log;

/// A connection that only subscribes and asks may put about this much in a full log. A health check
/// thus does not wait behind publishers, and a flood of requests does.
const UNPACED_BYTES_MAX: usize = 16 * 1024;

#[derive(Default)]
pub struct Pacing {
    /// What the connection has put in the log since the count last started.
    bytes: usize,
    /// The end of the log when it last started by itself.
    start: u64,
}

impl Pacing {
    #[inline]
    pub fn note_appended(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    /// Its next requests are likely to be publishes too, and are better left unread than held.
    #[inline]
    pub fn note_published(&mut self) {
        self.note_appended(UNPACED_BYTES_MAX);
    }

    #[inline]
    pub fn take_need_for_room(&mut self, log: &Log) -> bool {
        if self.bytes >= UNPACED_BYTES_MAX {
            self.bytes = 0;
            return true;
        }
        // The count starts again whenever the log has moved on. Otherwise requests that come one at a
        // time would add up, and every so often one would wait behind all publishers.
        if self.bytes > 0 && log.has_freed(self.start) {
            *self = Self { bytes: 0, start: log.position() };
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Entry;
    use crate::system::clock::Moment;

    const REQUEST_BYTES: usize = 1024;

    fn ask(pacing: &mut Pacing, log: &Log) -> bool {
        let mut entry = Entry::new(Moment::now());
        entry.add_bytes(REQUEST_BYTES);
        pacing.note_appended(entry.bytes());
        _ = log.append_anywhere(entry);
        pacing.take_need_for_room(log)
    }

    #[test]
    fn requests_add_up_only_while_the_log_holds_them() {
        let ((log, mut cursors), mut pacing) = (Log::new(1), Pacing::default());
        for _ in 0..100 {
            assert!(!ask(&mut pacing, &log));
            while cursors[0].read(|_| true).is_some() {}
            log.reclaim();
        }
        assert!((0..=UNPACED_BYTES_MAX / REQUEST_BYTES).any(|_| ask(&mut pacing, &log)));
    }

    #[test]
    fn a_publish_always_needs_room_for_the_next() {
        let ((log, _cursors), mut pacing) = (Log::new(1), Pacing::default());
        pacing.note_published();
        assert!(pacing.take_need_for_room(&log));
        assert!(!pacing.take_need_for_room(&log));
    }
}
