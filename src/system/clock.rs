//! Time as a small integer, so that it fits in an atomic or beside a subscriber.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Nanoseconds on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    #[inline]
    pub fn now() -> Self {
        Self(ORIGIN.elapsed().as_nanos() as u64)
    }

    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub fn after(self, time: Duration) -> Self {
        Self(self.0 + time.as_nanos() as u64)
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }
}
