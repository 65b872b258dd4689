//! Measures how long a lane takes to write once to each subscriber that has messages.
//!
//! A lane is busy long before it is full, since it makes its writes larger as the load grows. What
//! does grow all the way is the time of a round, and with it the delay of a message.

use std::time::Duration;

use crate::system::clock::Moment;

const PERIOD: Duration = Duration::from_secs(1);

/// Rounds overlap, and `write-interval` spreads them out. So the time during which anybody was
/// queued is divided by the number of writes that an average subscriber got.
#[derive(Default)]
pub struct RoundTimer {
    /// Set while there is something to measure, or a figure to take back.
    period_start: Option<Moment>,
    busy: Duration,
    /// Up to when `busy` is counted, if the last slice left anybody in the queue.
    counted_until: Option<Moment>,
    writes: u32,
    subscribers: u32,
}

impl RoundTimer {
    /// Counts a write of messages to a subscriber whose write before that was at `last_write`.
    #[inline]
    pub fn count_write(&mut self, now: Moment, last_write: Option<Moment>) {
        let start = *self.period_start.get_or_insert(now);
        self.writes += 1;
        self.subscribers += u32::from(last_write.is_none_or(|last| last < start));
    }

    /// Returns the time of a round if a period has ended.
    #[inline]
    pub fn end_slice(&mut self, started: Moment, now: Moment, queued: usize) -> Option<Duration> {
        let start = self.period_start?;
        self.busy += now.since(self.counted_until.unwrap_or(started));
        self.counted_until = (queued > 0).then_some(now);
        if now.since(start) < PERIOD {
            return None;
        }
        let round = (self.busy * self.subscribers).checked_div(self.writes).unwrap_or_default();
        let period_start = (self.writes > 0).then_some(now.after(Duration::from_nanos(1)));
        *self = Self { period_start, counted_until: period_start.and(self.counted_until), ..Self::default() };
        Some(round)
    }

    #[inline]
    pub fn period_end(&self) -> Option<Moment> {
        self.period_start.map(|start| start.after(PERIOD))
    }
}
