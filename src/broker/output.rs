//! Where a connection's replies go.

use std::sync::Arc;

use crate::client::Client;
use crate::client::Sink;
use crate::log::{Instruction, Profile};
use crate::protocol::Replies;
use crate::routing::Slot;
use crate::settings::SlowPolicy;

/// A reply buffer up to this size is kept for the next turn.
const KEPT_REPLY_BYTES_MAX: usize = 256;

/// A connection writes its own replies until it first subscribes. From then on it has a slot, and
/// its replies travel through the log, so that they take their place among its messages.
pub struct Output {
    pub client: Arc<Client>,
    pub sink: Arc<dyn Sink>,
    pub replies: Replies,
    /// How much of `replies` the connection has written itself.
    sent: usize,
    pub slow_policy: Option<SlowPolicy>,
    pub(super) slot: Option<Slot>,
    pub(super) hears_of_losses: bool,
    /// What the lane was last told.
    told: Profile,
}

impl Output {
    pub fn new(client: Arc<Client>, sink: Arc<dyn Sink>) -> Self {
        let (replies, told) = Default::default();
        Self { client, sink, replies, sent: 0, slow_policy: None, slot: None, hears_of_losses: false, told }
    }

    /// Whether a lane is the connection's writer.
    #[inline]
    pub fn is_attached(&self) -> bool {
        self.slot.is_some()
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.replies.bytes[self.sent..]
    }

    /// Forgets replies that the connection has written itself.
    #[inline]
    pub fn mark_sent(&mut self, len: usize) {
        self.client.activity.bytes_out.add(len);
        self.sent += len;
        let bytes = &mut self.replies.bytes;
        if self.sent >= bytes.len() / 2 {
            bytes.drain(..std::mem::take(&mut self.sent));
            if bytes.is_empty() && bytes.capacity() > KEPT_REPLY_BYTES_MAX {
                *bytes = Vec::new();
            }
        }
    }

    fn profile(&self) -> Profile {
        Profile {
            encoding: self.replies.protocol.into(),
            is_subscribed: self.client.subscription_count() > 0,
            hears_of_losses: self.hears_of_losses,
            slow_policy: self.slow_policy,
        }
    }

    /// What the lane has yet to be given, if anything. [`Output::handed_over`] must follow once it
    /// is in the log.
    #[inline]
    pub(super) fn instruction(&self) -> Option<(Slot, Instruction)> {
        let (slot, profile) = (self.slot?, self.profile());
        (!self.unsent().is_empty() || profile != self.told)
            .then(|| (slot, Instruction::Reply { bytes: self.unsent().to_vec(), profile }))
    }

    #[inline]
    pub(super) fn handed_over(&mut self) {
        if self.is_attached() {
            (self.replies.bytes, self.sent, self.told) = (Vec::new(), 0, self.profile());
        }
    }
}
