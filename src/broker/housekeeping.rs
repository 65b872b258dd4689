//! The work that time brings: idle clients, soft limits, the memory cap, and giving memory back.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Hub, off_worker_if_many};
use crate::client::{CloseReason, Origin};
use crate::clock::Moment;
use crate::delivery::Chore;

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
        if timeout.is_zero() {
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
            while self.evict(group) {
                group *= 2;
                tokio::time::sleep(EVICTION_PAUSE).await;
            }
            tokio::time::sleep(EVICTION_PAUSE).await;
        }
    }

    /// Closes up to `group` of the largest holders, if the limit is passed. Returns whether it did.
    fn evict(&self, group: usize) -> bool {
        let limit = self.meter.limit_bytes();
        let Some(excess) = self.meter.used_bytes().checked_sub(limit).filter(|&excess| excess > 0) else {
            return false;
        };
        let mut holders: Vec<_> =
            self.clients.all().into_iter().map(|client| (client.held_bytes(), client)).collect();
        holders.retain(|(held, _)| *held > 0);
        // What is in use may be messages on their way, or belong to clients that are closing.
        if holders.is_empty() || holders.iter().map(|(held, _)| held).sum::<usize>() < excess.min(limit / 8) {
            return false;
        }
        holders.sort_unstable_by_key(|(held, _)| Reverse(*held));
        let largest = holders[0].0;
        for (_, client) in holders.iter().take(group).take_while(|(held, _)| *held >= largest / 2) {
            client.close(CloseReason::MemoryLimit);
        }
        true
    }
}
