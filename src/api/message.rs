//! A message as the host sees it.

use bytes::Bytes;

use super::Id;
use crate::protocol::Tag;
use crate::protocol::frame::{Frame, Via};

/// A message that a [`Subscription`](crate::Subscription) received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    channel: Bytes,
    pattern: Option<Bytes>,
    payload: Bytes,
    tag: Tag,
}

impl Message {
    /// Copies the frame, so that keeping the message keeps no larger buffer alive.
    pub(super) fn new(Frame { via, channel, payload }: Frame<'_>, tag: Tag) -> Self {
        let pattern = if let Via::Pattern(pattern) = via { Some(pattern) } else { None };
        let mut bytes = Bytes::from([channel, pattern.unwrap_or_default(), payload].concat());
        Self {
            channel: bytes.split_to(channel.len()),
            pattern: pattern.map(|pattern| bytes.split_to(pattern.len())),
            payload: bytes,
            tag,
        }
    }

    /// The channel that it was published to.
    pub fn channel(&self) -> &Bytes {
        &self.channel
    }

    /// The pattern that matched, if it came through one.
    pub fn pattern(&self) -> Option<&Bytes> {
        self.pattern.as_ref()
    }

    /// What was published.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Its id, if its channel is kept. Its copies for overlapping names have the same one.
    pub fn id(&self) -> Option<Id> {
        match self.tag {
            Tag::None => None,
            Tag::Id(id) | Tag::LastValue(id) => Some(Id(id)),
        }
    }

    /// Whether it came as the newest of its channel, and not in its place in the order. Its id may then
    /// be an old one: resume from [`Subscription::position`](crate::Subscription::position).
    pub fn is_last_value(&self) -> bool {
        matches!(self.tag, Tag::LastValue(_))
    }
}
