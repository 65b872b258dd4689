//! Holds backlogs against `client-output-buffer-limit`.

use super::lane::Shift;
use super::outbox::{Connection, Turn};
use crate::client::CloseReason;
use crate::settings::{OutputLimit, Settings, SlowPolicy};
use crate::system::clock::Moment;

/// While a subscriber that keeps up has this much waiting, the lane writes and takes up nothing.
/// It is enough for a write to cost little for each byte, and a socket's buffer holds several.
const HEAVY_BYTES: usize = 256 * 1024;

fn limit_for(connection: &Connection, settings: &Settings) -> OutputLimit {
    let limits = &settings.output_limits;
    if connection.profile.is_subscribed { limits.pubsub } else { limits.normal }
}

fn or_unlimited(limit_bytes: usize) -> usize {
    if limit_bytes == 0 { usize::MAX } else { limit_bytes }
}

impl Shift<'_> {
    /// Sets the size above which [`Shift::check_growth`] is called.
    pub(super) fn set_watermark(&mut self, index: usize) {
        let Some(connection) = &self.lane.connections[index] else { return };
        let outbox = &mut self.lane.outboxes[index];
        let hard_bytes = or_unlimited(limit_for(connection, self.around.settings).hard_bytes);
        let watermark = match connection.lag {
            None if outbox.turn != Turn::Closed => HEAVY_BYTES.min(hard_bytes / 2),
            _ => 0,
        };
        outbox.watermark_bytes = watermark as u32;
    }

    /// Deals with a backlog that has just grown. `message_bytes` is the size of the addition, if
    /// that was a single message.
    #[inline(never)]
    pub(super) fn check_growth(&mut self, index: usize, message_bytes: usize) {
        let outbox = &mut self.lane.outboxes[index];
        outbox.move_picks_to_backlog(&self.lane.menu, &mut self.lane.store);
        let Some(connection) = self.lane.connections[index].as_ref().filter(|_| outbox.turn != Turn::Closed)
        else {
            return outbox.backlog.clear(&mut self.lane.store);
        };
        if connection.lag.is_none() {
            let hard_bytes = or_unlimited(limit_for(connection, self.around.settings).hard_bytes);
            if message_bytes > hard_bytes {
                return self.enforce(index, hard_bytes, CloseReason::OutputHardLimit);
            }
            self.set_heavy(index, true);
            // The lane's own batching must not be held against a subscriber, so its socket is tried first.
            while self.lane.outboxes[index].is_heavy && self.lane.outboxes[index].backlog.len() > hard_bytes {
                self.write(index);
            }
        }
        self.check_limits(index);
    }

    pub(super) fn check_all_limits(&mut self) {
        for index in Vec::from_iter(self.lane.lagging.iter().copied()) {
            match &self.lane.connections[index as usize] {
                // It was closed while its last output was being written.
                Some(connection) if connection.client.closure().is_some() => self.close(index as usize),
                _ => self.check_limits(index as usize),
            }
        }
    }

    /// Only the backlog of a lagging subscriber is its own fault.
    fn check_limits(&mut self, index: usize) {
        self.publish_backlog(index);
        let Some(connection) = &mut self.lane.connections[index] else { return };
        let limit = limit_for(connection, self.around.settings);
        let Some(lag) = &mut connection.lag else { return };
        let len = self.lane.outboxes[index].backlog.len();
        if len > or_unlimited(limit.hard_bytes) {
            self.enforce(index, limit.hard_bytes, CloseReason::OutputHardLimit);
        } else if len <= or_unlimited(limit.soft_bytes) {
            lag.above_soft_limit_since = None;
        } else if lag.above_soft_limit_since.get_or_insert_with(Moment::now).elapsed() > limit.soft_time {
            lag.above_soft_limit_since = None;
            self.enforce(index, limit.soft_bytes, CloseReason::OutputSoftLimit);
        }
    }

    /// Brings a backlog under `limit_bytes` if the policy allows it, and closes the client if not.
    #[cold]
    fn enforce(&mut self, index: usize, limit_bytes: usize, reason: CloseReason) {
        let Some(connection) = &self.lane.connections[index] else { return };
        let (profile, backlog) = (connection.profile, &mut self.lane.outboxes[index].backlog);
        let policy = profile.slow_policy.unwrap_or(self.around.settings.slow_subscriber_policy);
        if policy == SlowPolicy::DropOldest && profile.hears_of_losses {
            // Going well below the limit makes room for many messages at the cost of one pass.
            let dropped = backlog.drop_oldest(limit_bytes / 4 * 3, profile.protocol, &mut self.lane.store);
            self.around.stats.local().deliveries_dropped.add(dropped);
            // If what cannot be dropped leaves little room, there would soon be a pass for each message.
            if backlog.len() <= limit_bytes
                && backlog.len() - backlog.leading_message_bytes() <= limit_bytes / 8 * 7
            {
                return self.publish_backlog(index);
            }
        }
        connection.client.backlog_bytes.set(backlog.len());
        connection.client.close(reason);
        connection.client.backlog_bytes.set(0);
        self.close(index);
    }
}
