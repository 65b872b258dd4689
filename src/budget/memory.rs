//! The account of memory: all that clients make the server hold, for `maxmemory-clients`.
//!
//! It is kept under its limit in two ways. Above the limit, the clients that hold most are closed.
//! That takes a moment, so growth is charged before it is allocated, and must wait or fail if it
//! would pass the ceiling, which is an eighth higher.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Notify;

/// The sum of all [`Charge`]s. Bytes that clients share are counted once.
#[derive(Debug)]
pub struct Meter {
    /// By [`Holder`].
    bytes: [AtomicUsize; 2],
    limit_bytes: AtomicUsize,
    exceeded: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holder {
    /// It stays until a client reads, or is closed.
    Clients,
    /// It goes by itself in a moment, so nobody is closed for it.
    Work,
}

/// The growth would take the [`Meter`] past its ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverCeiling;

impl Meter {
    pub fn new(limit_bytes: Option<usize>) -> Arc<Self> {
        let limit_bytes = AtomicUsize::new(limit_bytes.unwrap_or(usize::MAX));
        Arc::new(Self { bytes: Default::default(), limit_bytes, exceeded: Notify::new() })
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    fn ceiling_bytes(&self) -> usize {
        self.limit_bytes().saturating_add(self.limit_bytes() / 8)
    }

    pub fn is_over_ceiling(&self) -> bool {
        self.used_bytes() > self.ceiling_bytes()
    }

    /// How much must be freed by closing clients.
    pub fn excess_bytes(&self) -> usize {
        self.bytes[Holder::Clients as usize].load(Relaxed).saturating_sub(self.limit_bytes())
    }

    /// Whether the meter is nearly at its ceiling, and some of that will soon be freed.
    pub fn is_about_to_fall(&self) -> bool {
        self.used_bytes() > self.limit_bytes().saturating_add(self.limit_bytes() / 16)
            && (self.excess_bytes() > 0 || self.bytes[Holder::Work as usize].load(Relaxed) > 0)
    }

    pub fn set_limit(&self, limit_bytes: Option<usize>) {
        self.limit_bytes.store(limit_bytes.unwrap_or(usize::MAX), Relaxed);
        self.exceeded.notify_one();
    }

    /// Resolves when the limit may have been passed. Only one task may wait.
    pub async fn exceeded(&self) {
        self.exceeded.notified().await;
    }

    /// For memory that stays until a client reads, or is closed.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { meter: Arc::clone(self), holder: Holder::Clients, bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// For memory that one turn uses, or one entry of the log. It starts at zero.
    pub fn charge_for_work(self: &Arc<Self>) -> Charge {
        Charge { meter: Arc::clone(self), holder: Holder::Work, bytes: 0 }
    }
}

/// A share of the [`Meter`], given back on drop.
#[derive(Debug)]
pub struct Charge {
    meter: Arc<Meter>,
    holder: Holder,
    bytes: usize,
}

impl Charge {
    /// Writes to the meter only if the figure changed.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let total = &self.meter.bytes[self.holder as usize];
        if bytes < before {
            total.fetch_sub(before - bytes, Relaxed);
        } else if bytes > before {
            let used = total.fetch_add(bytes - before, Relaxed) + (bytes - before);
            if self.holder == Holder::Clients && used > self.meter.limit_bytes() {
                self.meter.exceeded.notify_one();
            }
        }
    }

    /// As [`Charge::set`], unless that would be growth past the ceiling.
    pub fn try_set(&mut self, bytes: usize) -> Result<(), OverCeiling> {
        let before = self.bytes;
        if bytes > before
            && self.meter.used_bytes().saturating_add(bytes - before) > self.meter.ceiling_bytes()
        {
            return Err(OverCeiling);
        }
        self.set(bytes);
        Ok(())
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
