//! What the threads of a run tell each other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use mio::Waker;

pub struct Progress {
    origin: Instant,
    measured_from_nanos: AtomicU64,
    delivered: AtomicU64,
    broken: AtomicBool,
    finished: AtomicBool,
    publisher_may_sleep: AtomicBool,
    publisher_waker: Waker,
}

impl Progress {
    pub fn new(publisher_waker: Waker) -> Self {
        Self {
            origin: Instant::now(),
            measured_from_nanos: AtomicU64::new(u64::MAX),
            delivered: AtomicU64::new(0),
            broken: AtomicBool::new(false),
            finished: AtomicBool::new(false),
            publisher_may_sleep: AtomicBool::new(false),
            publisher_waker,
        }
    }

    pub fn now_nanos(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    /// Messages scheduled before this time belong to the warm-up.
    pub fn measured_from_nanos(&self) -> u64 {
        self.measured_from_nanos.load(Relaxed)
    }

    pub fn start_measuring(&self) {
        self.measured_from_nanos.store(self.now_nanos(), SeqCst);
    }

    pub fn add_delivered(&self, count: u64) {
        self.delivered.fetch_add(count, SeqCst);
    }

    /// For the publishing thread: any delivery that this misses leads to a wake-up, since the flag is
    /// set before the count is read and [`Self::wake_publisher`] is called after the count has changed.
    pub fn watch_delivered(&self) -> u64 {
        self.publisher_may_sleep.store(true, SeqCst);
        self.delivered.load(SeqCst)
    }

    pub fn wake_publisher(&self) -> std::io::Result<()> {
        if self.publisher_may_sleep.swap(false, SeqCst) { self.publisher_waker.wake() } else { Ok(()) }
    }

    /// A subscriber will receive nothing more, so the run cannot succeed.
    pub fn report_broken(&self) {
        self.broken.store(true, Relaxed);
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    pub fn finish(&self) {
        self.finished.store(true, Relaxed);
    }

    pub fn is_finished(&self) -> bool {
        self.finished.load(Relaxed)
    }
}
