//! Counts the memory that clients make the server hold, for `maxmemory-clients`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Notify;

/// The sum of all [`Charge`]s. Bytes that clients share are counted once.
#[derive(Debug)]
pub struct Meter {
    used_bytes: AtomicUsize,
    limit_bytes: AtomicUsize,
    exceeded: Notify,
}

impl Meter {
    pub fn new(limit_bytes: Option<usize>) -> Arc<Self> {
        let limit_bytes = AtomicUsize::new(limit_bytes.unwrap_or(usize::MAX));
        Arc::new(Self { used_bytes: AtomicUsize::new(0), limit_bytes, exceeded: Notify::new() })
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    pub fn set_limit(&self, limit_bytes: Option<usize>) {
        self.limit_bytes.store(limit_bytes.unwrap_or(usize::MAX), Relaxed);
        self.exceeded.notify_one();
    }

    /// Resolves when the limit may have been passed. Only one task may wait.
    pub async fn exceeded(&self) {
        self.exceeded.notified().await;
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { meter: Arc::clone(self), bytes: 0 };
        charge.set(bytes);
        charge
    }
}

/// A share of the [`Meter`], given back on drop.
#[derive(Debug)]
pub struct Charge {
    meter: Arc<Meter>,
    bytes: usize,
}

impl Charge {
    /// Writes to the meter only if the figure changed.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes < before {
            self.meter.used_bytes.fetch_sub(before - bytes, Relaxed);
        } else if bytes > before {
            let used = self.meter.used_bytes.fetch_add(bytes - before, Relaxed) + (bytes - before);
            if used > self.meter.limit_bytes() {
                self.meter.exceeded.notify_one();
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Bytes that are counted for as long as they live.
#[derive(Debug)]
pub struct Block {
    pub bytes: Vec<u8>,
    _charge: Charge,
}

impl Block {
    /// `bytes` must not grow past its capacity.
    pub fn new(bytes: Vec<u8>, meter: &Arc<Meter>) -> Self {
        Self { _charge: meter.charge(bytes.capacity()), bytes }
    }
}
