//! Notices a link that has gone silent.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const PERIOD: Duration = Duration::from_millis(500);

/// Each tick tells a link to make its upstream answer on every connection.
pub fn ticks() -> Interval {
    let mut ticks = interval_at(Instant::now() + PERIOD, PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Only the link's own task touches these flags: they are atomic to keep its future `Send`.
#[derive(Default)]
pub struct Heartbeat {
    /// The connection that brings messages. Any bytes count, as a pong may be behind a long backlog.
    pub inbound: Pulse,
    /// The connection that takes publishes.
    pub outbound: Pulse,
    excused: AtomicBool,
}

#[derive(Default)]
pub struct Pulse(AtomicBool);

impl Pulse {
    pub fn beat(&self) {
        self.0.store(true, Relaxed);
    }
}

impl Heartbeat {
    /// Runs a wait in which the link does not read, so that silence says nothing about the upstream.
    pub async fn excuse(&self, wait: impl Future<Output = ()>) {
        self.excused.store(true, Relaxed);
        wait.await;
        self.excused.store(false, Relaxed);
    }

    /// Resolves once a connection has been silent for `timeout`. It counts ticks rather than reading the
    /// clock, so a pause of this process is not blamed on the upstream.
    pub async fn stopped(&self, timeout: Duration) -> String {
        let mut ticks = ticks();
        let mut silences = [Duration::ZERO; 2];
        while silences.iter().all(|silence| *silence <= timeout) {
            ticks.tick().await;
            for (pulse, silence) in [&self.inbound, &self.outbound].into_iter().zip(&mut silences) {
                let alive = pulse.0.swap(false, Relaxed) || self.excused.load(Relaxed);
                *silence = if alive { Duration::ZERO } else { *silence + PERIOD };
            }
        }
        format!("no answer for {} s", timeout.as_secs())
    }
}
