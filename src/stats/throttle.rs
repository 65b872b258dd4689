//! Keeps events that clients can cause from flooding the log.

use std::time::Duration;

use parking_lot::Mutex;

use crate::system::clock::Moment;

const PERIOD: Duration = Duration::from_secs(1);
const LINES_PER_PERIOD_MAX: u32 = 10;

#[derive(Debug, Default)]
pub struct Throttle(Mutex<Window>);

#[derive(Debug, Default)]
struct Window {
    start: Moment,
    lines: u32,
    unlogged: u64,
}

impl Throttle {
    /// If this event may be logged, returns how many since the last line were not.
    pub fn admit(&self) -> Option<u64> {
        self.admit_at(Moment::now())
    }

    fn admit_at(&self, now: Moment) -> Option<u64> {
        let mut window = self.0.lock();
        if now.since(window.start) >= PERIOD {
            (window.start, window.lines) = (now, 0);
        }
        if window.lines == LINES_PER_PERIOD_MAX {
            window.unlogged += 1;
            return None;
        }
        window.lines += 1;
        Some(std::mem::take(&mut window.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_counts_those_left_out() {
        let throttle = Throttle::default();
        assert_eq!((0..25).filter_map(|_| throttle.admit_at(Moment(1))).count(), 10);
        assert_eq!(throttle.admit_at(Moment(2_000_000_000)), Some(15));
    }
}
