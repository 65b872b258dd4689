//! The NATS subscriptions of one link. Names that need the same subject share one, so that a thousand patterns
//! under `user:` do not bring a thousand copies of each message.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use async_nats::Message;
use bytes::Bytes;

use super::client::Connection;
use super::funnel::Tap;
use super::subject::Subjects;
use crate::broker::upstream::Relayed;
use crate::relay::interest::Key;
use crate::routing::{Kind, glob};

pub struct Subscriptions {
    pub subjects: Subjects,
    by_subject: AHashMap<Arc<str>, Shared>,
}

struct Shared {
    keys: AHashSet<Key>,
    _tap: Tap,
}

/// A message for one local list of subscribers.
pub struct Delivery {
    key: Key,
    /// Empty unless the key is a pattern.
    channel: Bytes,
    payload: Bytes,
}

impl Subscriptions {
    pub fn new(subjects: Subjects) -> Self {
        Self { subjects, by_subject: AHashMap::new() }
    }

    pub async fn add(&mut self, connection: &Connection, subject: &str, key: Key) -> Result<(), String> {
        if let Some(shared) = self.by_subject.get_mut(subject) {
            shared.keys.insert(key);
            return Ok(());
        }
        let subscriber =
            connection.client.subscribe(subject.to_owned()).await.map_err(|error| error.to_string())?;
        let subject = Arc::<str>::from(subject);
        let shared =
            Shared { keys: AHashSet::from([key]), _tap: connection.funnel.tap(subject.clone(), subscriber) };
        self.by_subject.insert(subject, shared);
        Ok(())
    }

    pub fn remove(&mut self, subject: &str, key: &Key) {
        if self
            .by_subject
            .get_mut(subject)
            .is_some_and(|shared| shared.keys.remove(key) && shared.keys.is_empty())
        {
            self.by_subject.remove(subject);
        }
    }

    /// Adds a delivery for each name that takes a message which came for the subscription to `subject`.
    pub fn route(&self, subject: &str, message: &Message, deliveries: &mut Vec<Delivery>) {
        let Some(shared) = self.by_subject.get(subject) else { return };
        let mut decoded = None;
        for key @ (kind, name) in &shared.keys {
            let channel = match kind {
                Kind::Channel | Kind::Shard => Bytes::new(),
                Kind::Pattern => {
                    let decode = || self.subjects.channel(*kind, &message.subject).map(Bytes::from);
                    match decoded.get_or_insert_with(decode) {
                        Some(channel) if glob::matches(name, channel) => channel.clone(),
                        _ => continue,
                    }
                }
            };
            deliveries.push(Delivery { key: key.clone(), channel, payload: message.payload.clone() });
        }
    }
}

impl Delivery {
    pub fn as_relayed(&self) -> Relayed<'_> {
        let (kind, name) = &self.key;
        let channel = if *kind == Kind::Pattern { &self.channel[..] } else { &name[..] };
        Relayed { kind: *kind, name, channel, payload: &self.payload }
    }
}
