//! The work that time brings: idle clients, soft limits, the memory cap, and giving memory back.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Hub, off_worker_if_many};
use crate::client::{CloseReason, Origin};
use crate::delivery::Chore;
use crate::system::clock::Moment;

/// Soft limits are given in seconds, so this is fine enough for them.
const LAGGING_TICK: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_secs(1);

/// Time for closed clients to give their memory back before more are chosen.
const EVICTION_PAUSE: Duration = Duration::from_millis(1);

impl Hub {
    pub(super) async fn keep_house(&self) {
        let (mut last_full_tick, mut last_activity, mut quiet_ticks) =
            (Moment::now(), self.activity(), 0_u32);
        loop {
            let has_lagging = self.lanes.lagging_subscribers() > 0;
            tokio::time::sleep(if has_lagging { LAGGING_TICK } else { TICK }).await;
            if self.lanes.lagging_subscribers() > 0 {
                self.lanes.request(Chore::CheckLimits);
            }
            if last_full_tick.elapsed() < TICK {
                continue;
            }
            last_full_tick = Moment::now();
            self.close_idle_clients();
            let activity = self.activity();
            quiet_ticks = if activity == last_activity { quiet_ticks.saturating_add(1) } else { 0 };
            last_activity = activity;
            if quiet_ticks == 1 {
                self.give_back_memory().await;
            }
        }
    }

    /// Changes with any traffic but a trickle, such as health checks.
    fn activity(&self) -> u64 {
        let bytes = self.stats.total(|counters| &counters.bytes_in)
            + self.stats.total(|counters| &counters.bytes_out);
        (bytes + self.log.position()) / (64 * 1024)
    }

    async fn give_back_memory(&self) {
        self.lanes.request(Chore::Shrink);
        tokio::time::sleep(LAGGING_TICK).await;
        self.log.reclaim();
        crate::sync::collect_garbage();
        if let Some(release_memory) = self.hooks.release_memory {
            release_memory();
        }
    }

    fn close_idle_clients(&self) {
        let timeout = self.config().settings.timeout;
        if timeout.is_zero() || self.is_stopping() {
            return;
        }
        off_worker_if_many(self.clients.count() / 16, || {
            let now = Moment::now();
            for client in self.clients.all() {
                let is_exempt = client.subscription_count() > 0 || matches!(client.origin, Origin::InProcess);
                if !is_exempt && now.since(client.activity.last_active()) > timeout {
                    client.close(CloseReason::IdleTimeout);
                }
            }
        });
    }

    /// Enforces `maxmemory-clients`.
    pub(super) async fn evict_largest_clients(&self) {
        loop {
            self.meter.exceeded().await;
            // Closing one of many who share a backlog frees nothing, so the groups grow.
            let mut group = 1;
            loop {
                match self.evict(group) {
                    Eviction::Closed => group = group.saturating_mul(2),
                    Eviction::Pending => {}
                    Eviction::NotNeeded => break,
                }
                tokio::time::sleep(EVICTION_PAUSE).await;
            }
            tokio::time::sleep(EVICTION_PAUSE).await;
        }
    }

    /// Closes up to `group` of the largest holders, if the limit is passed.
    fn evict(&self, group: usize) -> Eviction {
        // Read first: what closing clients free after this must not be missing from both figures.
        let closing_bytes = self.clients.closing_bytes();
        let limit = self.meter.limit_bytes();
        let excess = match self.meter.used_bytes().saturating_sub(limit) {
            0 => return Eviction::NotNeeded,
            excess if excess <= closing_bytes => return Eviction::Pending,
            excess => excess - closing_bytes,
        };
        let evictable = self.clients.all().into_iter().filter(|client| !client.identity.lock().no_evict);
        let mut holders: Vec<_> = evictable.map(|client| (client.held_bytes(), client)).collect();
        // What is in use may be messages on their way, which are nobody's fault.
        if holders.iter().map(|(held, _)| held).sum::<usize>() <= excess.min(limit / 8) {
            return Eviction::NotNeeded;
        }
        holders.sort_unstable_by_key(|(held, _)| Reverse(*held));
        let largest = holders[0].0;
        for (_, client) in holders.iter().take(group).take_while(|(held, _)| *held >= largest.div_ceil(2)) {
            client.close(CloseReason::MemoryLimit);
        }
        self.lanes.request(Chore::CheckLimits);
        Eviction::Closed
    }
}

enum Eviction {
    Closed,
    /// Clients that are closing hold enough, unless they share it with others.
    Pending,
    NotNeeded,
}
