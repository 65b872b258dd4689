//! Keeps a lane's writes large when it has a core to itself.
//!
//! With one worker, messages pile up while it reads publishers, and so writes grow with the load.
//! With more, a lane is free to write each few messages as they come. Those writes cost the server
//! and its subscribers more than the extra workers bring. So under sustained load a lane holds
//! messages for a short interval of its own.
//!
//! That would slow publishers which wait for their messages to arrive. The lane therefore compares
//! the rate of messages with and without the interval, and keeps it only while the rate holds.

use std::time::Duration;

use crate::system::clock::Moment;

/// Long enough for dozens of messages to each of a hundred subscribers, at the rate of one core.
const INTERVAL: Duration = Duration::from_millis(4);

/// The load is judged once in this time.
const PERIOD: Duration = Duration::from_millis(10);

/// Below this many messages a second for one lane, its writes are cheap enough as they are.
const SUSTAINED_RATE_MIN: f64 = 50_000.0;

/// Writes of this size would gain little by being larger.
const LARGE_WRITE_BYTES: usize = 16 * 1024;

/// The share of its rate that the load must keep. Periods differ by nearly this much anyway.
const KEPT_RATE_MIN: f64 = 0.8;

/// After this many periods with the interval, one without it measures the rate anew. It is also the
/// longest wait between two tries.
const PERIODS_MAX: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
enum BatchingMode {
    /// No interval, and no try for this many more periods.
    Immediate { periods_left: u32 },
    /// The interval has been in force for this many periods.
    Holding { periods: u32, rate_before: f64 },
}

pub struct Batching {
    mode: BatchingMode,
    /// The periods to wait if the next try fails.
    pause: u32,
    period_start: Moment,
    messages: usize,
    writes: usize,
    written_bytes: usize,
}

impl Batching {
    pub fn new() -> Self {
        let mode = BatchingMode::Immediate { periods_left: 0 };
        Self { mode, pause: 1, period_start: Moment(0), messages: 0, writes: 0, written_bytes: 0 }
    }

    #[inline]
    pub fn count_messages(&mut self, messages: usize) {
        self.messages += messages;
    }

    #[inline]
    pub fn count_write(&mut self, bytes: usize) {
        self.writes += 1;
        self.written_bytes += bytes;
    }

    /// The least time between two writes to one subscriber that the load calls for.
    #[inline]
    pub fn interval(&mut self, now: Moment) -> Duration {
        if now.since(self.period_start) >= PERIOD {
            self.end_period(now);
        }
        if matches!(self.mode, BatchingMode::Holding { .. }) { INTERVAL } else { Duration::ZERO }
    }

    fn end_period(&mut self, now: Moment) {
        let rate = self.messages as f64 / now.since(self.period_start).as_secs_f64();
        let has_small_writes = self.written_bytes < self.writes * LARGE_WRITE_BYTES;
        self.mode = match self.mode {
            BatchingMode::Immediate { periods_left: 0 } if rate >= SUSTAINED_RATE_MIN && has_small_writes => {
                BatchingMode::Holding { periods: 0, rate_before: rate }
            }
            BatchingMode::Immediate { periods_left } => {
                BatchingMode::Immediate { periods_left: periods_left.saturating_sub(1) }
            }
            BatchingMode::Holding { periods: 0, rate_before } if rate < rate_before * KEPT_RATE_MIN => {
                let periods_left = self.pause;
                self.pause = (self.pause * 2).min(PERIODS_MAX);
                BatchingMode::Immediate { periods_left }
            }
            BatchingMode::Holding { periods, rate_before }
                if rate < rate_before * KEPT_RATE_MIN || periods == PERIODS_MAX =>
            {
                BatchingMode::Immediate { periods_left: 0 }
            }
            BatchingMode::Holding { periods, rate_before } => {
                self.pause = 1;
                BatchingMode::Holding { periods: periods + 1, rate_before }
            }
        };
        *self = Self { period_start: now, messages: 0, writes: 0, written_bytes: 0, ..*self };
    }
}
