//! Requests to a NATS server, and what became of them.
//!
//! NATS acknowledges nothing. After each group of requests the node publishes a marker to an inbox of its own:
//! the server works in order, so when the marker is back it has taken them all, or has sent an error first.

use std::collections::VecDeque;
use std::sync::Arc;

use ahash::AHashSet;
use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::unconstrained;
use tokio::time::Interval;

use super::client::{Connection, Errors};
use super::funnel::Tap;
use super::subject::Subjects;
use super::subscriptions::{Delivery, Subscriptions};
use crate::broker::upstream::{Forwarded, Refusal};
use crate::relay::heartbeat;
use crate::relay::interest::Key;
use crate::relay::link::{
    Change, DOWN, Done, Publish, Receipt, Requests, Verb, check_size, printable, refused,
};
use crate::relay::session::weight;

const PUBLISHES_PER_MARKER_MAX: usize = 256;
/// Half the backlog at which a NATS server closes a subscriber by default. It also keeps the time short in
/// which the link only sends, and the heartbeat hears nothing.
const BATCH_BYTES_MAX: usize = 32 * 1024 * 1024;

pub struct Exchange {
    connection: Connection,
    subscriptions: Subscriptions,
    inbox: Arc<str>,
    _inbox_tap: Tap,
    /// For each marker on its way, the requests before it.
    unanswered: VecDeque<Vec<Sent>>,
    ticks: Interval,
}

/// What arrived in one turn. The changes are to be answered once the messages have been delivered.
#[derive(Default)]
pub struct Batch {
    pub deliveries: Vec<Delivery>,
    pub changes: Vec<(Done, Result<(), Refusal>)>,
    /// Of the publishes whose copies are among these deliveries, or came before.
    pub room: Vec<OwnedSemaphorePermit>,
}

enum Sent {
    Subscribe { names: Vec<(String, Key)>, result: Result<(), Refusal>, done: Done },
    Publish { subjects: Vec<async_nats::Subject>, results: Vec<Result<(), Refusal>>, receipt: Receipt },
}

impl Exchange {
    /// Resolves after a first round trip, which shows that the inbox is allowed.
    pub async fn start(connection: Connection, subjects: Subjects) -> Result<Self, String> {
        let inbox = connection.client.new_inbox();
        let subscriber =
            connection.client.subscribe(inbox.clone()).await.map_err(|error| error.to_string())?;
        let inbox = Arc::<str>::from(inbox);
        let mut exchange = Self {
            _inbox_tap: connection.funnel.tap(inbox.clone(), subscriber),
            connection,
            subscriptions: Subscriptions::new(subjects),
            inbox,
            unanswered: VecDeque::new(),
            ticks: heartbeat::ticks(),
        };
        exchange.mark(Vec::new()).await?;
        while !exchange.unanswered.is_empty() {
            exchange.connection.funnel.news.notified().await;
            exchange.collect().await?;
        }
        Ok(exchange)
    }

    /// Sends requests until something arrives.
    pub async fn next_batch(&mut self, requests: &mut Requests) -> Result<Batch, String> {
        let mut publishes = Vec::new();
        loop {
            // Unconstrained, so that the client does not fill the funnel in the middle of a long request.
            let sent = tokio::select! {
                () = self.connection.funnel.news.notified() => return self.collect().await,
                _ = self.ticks.tick() => Vec::new(),
                Some(change) = requests.changes.recv() => Vec::from_iter(unconstrained(self.change(change)).await?),
                1.. = requests.publishes.recv_many(&mut publishes, PUBLISHES_PER_MARKER_MAX) => {
                    let mut sent = Vec::with_capacity(publishes.len());
                    for publish in publishes.drain(..) {
                        sent.push(unconstrained(self.publish(publish)).await?);
                    }
                    sent
                }
            };
            self.mark(sent).await?;
        }
    }

    async fn mark(&mut self, sent: Vec<Sent>) -> Result<(), String> {
        self.unanswered.push_back(sent);
        self.connection
            .client
            .publish(self.inbox.to_string(), Bytes::new())
            .await
            .map_err(|error| error.to_string())
    }

    async fn change(&mut self, Change { verb, kind, names, done }: Change) -> Result<Option<Sent>, String> {
        let subjects = &self.subscriptions.subjects;
        let names: Result<Vec<_>, _> =
            names.into_iter().map(|name| Ok((subjects.subject(kind, &name)?, (kind, name)))).collect();
        match (verb, names) {
            (_, Err(refusal)) => _ = done.send(Err(refusal)),
            (Verb::Unsubscribe, Ok(names)) => {
                names.iter().for_each(|(subject, key)| self.subscriptions.remove(subject, key));
                _ = done.send(Ok(()));
            }
            (Verb::Subscribe, Ok(names)) => {
                for (subject, key) in &names {
                    self.subscriptions.add(&self.connection, subject, key.clone()).await?;
                }
                return Ok(Some(Sent::Subscribe { names, result: Ok(()), done }));
            }
        }
        Ok(None)
    }

    async fn publish(&mut self, Publish { messages, atomic, receipt }: Publish) -> Result<Sent, String> {
        let client = &self.connection.client;
        let check = |message: &Forwarded| {
            check_size("message", message.payload.len(), client.max_payload())?;
            self.subscriptions.subjects.subject(message.kind, &message.channel)
        };
        let batch_bytes = if atomic && messages.len() > 1 { messages.iter().map(weight).sum() } else { 0 };
        let whole = check_size("batch", batch_bytes, BATCH_BYTES_MAX);
        let mut checked: Vec<_> =
            messages.iter().map(|message| whole.clone().and_then(|()| check(message))).collect();
        // NATS has no transactions, but what is known to fail here need not leave half a batch behind.
        if atomic && let Some(refusal) = checked.iter().find_map(|checked| checked.as_ref().err().cloned()) {
            checked.fill(Err(refusal));
        }
        let mut subjects = Vec::with_capacity(messages.len());
        let mut results = Vec::with_capacity(messages.len());
        for (message, checked) in messages.into_iter().zip(checked) {
            let (subject, result) = match checked {
                Ok(subject) => (async_nats::Subject::from(subject), Ok(())),
                Err(refusal) => (async_nats::Subject::from_static(""), Err(refusal)),
            };
            if result.is_ok() {
                client.publish(subject.clone(), message.payload).await.map_err(|error| error.to_string())?;
            }
            subjects.push(subject);
            results.push(result);
        }
        Ok(Sent::Publish { subjects, results, receipt })
    }

    async fn collect(&mut self) -> Result<Batch, String> {
        let arrivals = self.connection.funnel.take();
        let errors = self.connection.take_errors().await;
        if !errors.seen.is_empty() {
            self.blame(&errors)?;
        }
        if self.connection.is_broken() {
            return Err("the server closed the connection".into());
        }
        let mut batch = Batch::default();
        for (subject, message) in arrivals {
            if subject != self.inbox {
                self.subscriptions.route(&subject, &message, &mut batch.deliveries);
                continue;
            }
            for sent in self.unanswered.pop_front().unwrap_or_default() {
                match sent {
                    Sent::Subscribe { result, done, .. } => batch.changes.push((done, result)),
                    Sent::Publish { results, receipt, .. } => batch.room.push(receipt.answer(results)),
                }
            }
        }
        Ok(batch)
    }

    /// Refuses the requests that the errors are about. An error about none of them ends the link: it may mean
    /// that the server has taken a subscription away.
    fn blame(&mut self, errors: &Errors) -> Result<(), String> {
        let mut unexplained: AHashSet<&str> = errors.seen.iter().map(String::as_str).collect();
        let denied = |action: &str| -> ahash::AHashMap<String, &str> {
            let start = format!("Permissions Violation for {action} to \"");
            let subject =
                |error: &'_ str| error.split_once(&start).map(|(before, _)| before.len() + start.len());
            (errors.seen.iter())
                .filter_map(|error| {
                    Some((unescape(error[subject(error)?..].split('"').next()?), error.as_str()))
                })
                .collect()
        };
        let (denied_publishes, denied_subscriptions) = (denied("Publish"), denied("Subscription"));
        let too_many =
            errors.seen.iter().map(String::as_str).find(|error| error.contains("maximum subscriptions"));
        let unknown =
            errors.some_unseen.then_some("so many requests at once that this one's fate is unknown");

        for sent in self.unanswered.iter_mut().flatten() {
            match sent {
                Sent::Publish { subjects, results, .. } => {
                    for (subject, result) in subjects.iter().zip(results) {
                        if let Some(&error) = denied_publishes.get(subject.as_str()) {
                            unexplained.remove(error);
                            *result = Err(refused(error));
                        } else if errors.some_unseen && result.is_ok() {
                            *result = Err(Refusal(format!(
                                "{DOWN} the upstream refused many messages at once: this one may have been published"
                            )));
                        }
                    }
                }
                Sent::Subscribe { names, result, .. } => {
                    let own =
                        names.iter().filter_map(|(subject, _)| denied_subscriptions.get(subject.as_str()));
                    for error in unknown.into_iter().chain(too_many).chain(own.copied()) {
                        unexplained.remove(error);
                        *result = Err(refused(error));
                    }
                    // At once, so that a later name does not share a subscription that the server lacks.
                    if result.is_err() {
                        names.iter().for_each(|(subject, key)| self.subscriptions.remove(subject, key));
                    }
                }
            }
        }
        unexplained.into_iter().next().map_or(Ok(()), |error| Err(printable(error)))
    }
}

/// A subject as it was sent. In an error, the server writes letters that it does not know as `\uXXXX` or
/// `\UXXXXXXXX`. A subject has no backslash of its own.
fn unescape(quoted: &str) -> String {
    let mut parts = quoted.split('\\');
    let mut subject = parts.next().unwrap_or_default().to_owned();
    for part in parts.filter(|part| !part.is_empty()) {
        let letter =
            part.split_at_checked(if part.starts_with('U') { 9 } else { 5 }).and_then(|(escape, rest)| {
                Some((char::from_u32(u32::from_str_radix(escape.get(1..)?, 16).ok()?)?, rest))
            });
        match letter {
            Some((letter, rest)) => subject.extend([letter].into_iter().chain(rest.chars())),
            None => subject.push_str(part),
        }
    }
    subject
}
