//! All that the broker knows of an upstream, and what an upstream may ask of the broker.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ahash::HashSet;
use bytes::Bytes;

use super::Hub;
use super::publish::{Message, WORKER_EFFORT, for_each_list};
use crate::budget::Budget;
use crate::client::CloseReason;
use crate::delivery::LOST_CHANNEL;
use crate::log::Frames;
use crate::protocol::frame::{Frame, Via};
use crate::routing::{Kind, Name, Routes};

pub type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The text of an error reply, with its code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub String);

/// A message on its way to the upstream.
#[derive(Clone, Debug)]
pub struct Forwarded {
    pub kind: Kind,
    pub channel: Bytes,
    pub payload: Bytes,
    pub reach: Reach,
}

/// Whom a message would reach on this server.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    pub subscribers: usize,
    /// The channel and the patterns that it matches. The upstream sends a copy back for each.
    pub names: usize,
}

impl Forwarded {
    /// Copies messages. Those of one `MPUBLISH` share their channel, which may be far longer than they are.
    pub fn from_messages(routes: &Routes, messages: &[Message<'_>]) -> Vec<Self> {
        let mut outgoing = Vec::with_capacity(messages.len());
        for run in messages.chunk_by(|a, b| a.kind == b.kind && std::ptr::eq(a.channel, b.channel)) {
            let (kind, channel, reach) =
                (run[0].kind, Bytes::copy_from_slice(run[0].channel), reach(routes, &run[0]));
            outgoing.extend(run.iter().map(|message| Self {
                kind,
                channel: channel.clone(),
                payload: Bytes::copy_from_slice(message.payload),
                reach,
            }));
        }
        outgoing
    }
}

fn reach(routes: &Routes, message: &Message<'_>) -> Reach {
    let measure = |mut effort| {
        let mut reach = Reach::default();
        for_each_list(routes, message, &mut effort, |_, list| {
            reach = Reach { subscribers: reach.subscribers + list.count(), names: reach.names + 1 };
        })
        .map(|()| reach)
    };
    measure(WORKER_EFFORT).or_else(|_| super::off_worker(|| measure(Budget::UNLIMITED))).unwrap_or_default()
}

/// Keeps names subscribed at the upstream until it is dropped.
pub struct Hold {
    /// [`Hub::gaps`] when the upstream confirmed the names. A later gap makes the hold worthless.
    pub gaps_before: u64,
    #[expect(dead_code, reason = "only its drop matters")]
    pub guard: Box<dyn Send + Sync>,
}

#[derive(Clone, Debug)]
pub struct LinkStatus {
    pub kind: &'static str,
    /// Without credentials.
    pub address: String,
    pub up: bool,
    pub reconnects: u64,
    pub subscriptions: usize,
    pub messages_in: u64,
    pub messages_out: u64,
}

pub trait Upstream: Send + Sync {
    /// Resolves once the upstream has confirmed all these names. The broker then adds its routes
    /// and drops the hold.
    fn hold(&self, names: Vec<(Kind, Name)>) -> Pending<Result<Hold, Refusal>>;

    /// Gives one result for each message, once the upstream has taken them. `atomic` batches come
    /// from `EXEC` and `MPUBLISH`.
    fn forward(&self, messages: Vec<Forwarded>, atomic: bool) -> Pending<Vec<Result<(), Refusal>>>;

    /// Refuses later messages, and resolves once the copies of earlier ones are back and in the log.
    fn drain(&self) -> Pending<()>;

    /// The last local subscriber left. This is called under the control lock, after the routes
    /// show it, and must not call back.
    fn vacated(&self, kind: Kind, name: &Name);

    fn status(&self) -> LinkStatus;
}

/// A message from the upstream, for the subscribers of exactly `name`.
#[derive(Clone, Copy, Debug)]
pub struct Relayed<'a> {
    pub kind: Kind,
    pub name: &'a [u8],
    pub channel: &'a [u8],
    pub payload: &'a [u8],
}

impl Hub {
    pub fn set_upstream(&self, upstream: Arc<dyn Upstream>) {
        assert!(self.upstream.set(upstream).is_ok(), "a broker has one upstream");
    }

    #[inline]
    pub fn upstream(&self) -> Option<&dyn Upstream> {
        self.upstream.get().map(|upstream| &**upstream)
    }

    pub async fn deliver_relayed(&self, messages: &[Relayed<'_>]) {
        let lanes = self.append_relayed(messages, |snapshot, entry, message| {
            let Relayed { kind, name, channel, payload } = *message;
            let Some(to) = snapshot.routes.get(kind, name).filter(|_| !super::is_reserved(channel)) else {
                return 0;
            };
            let via = match kind {
                Kind::Channel => Via::Channel,
                Kind::Pattern => Via::Pattern(name),
                Kind::Shard => Via::Shard,
            };
            entry.message(to, Frame { via, channel, payload }, None, &self.meter);
            to.count()
        });
        self.deliver(lanes);
    }

    pub fn has_subscribers(&self, kind: Kind, name: &[u8]) -> bool {
        self.log.snapshot().routes.get(kind, name).is_some()
    }

    /// Messages may have been lost on the way from the upstream. Tells the subscribers that listen
    /// for that, and closes the others.
    pub async fn announce_gap(&self) {
        super::off_worker(|| {
            let mut change = self.begin_change();
            self.gaps.fetch_add(1, Ordering::AcqRel);
            let listeners = change.routes().get(Kind::Channel, LOST_CHANNEL).cloned();
            if let Some(listeners) = &listeners {
                change.entry().run(listeners, Frames::UnknownLoss);
            }
            change.close_subscribers(CloseReason::UpstreamGap, |member| {
                !listeners.as_ref().is_some_and(|listeners| listeners.contains(member.slot))
            });
            self.deliver(change.finish());
        });
    }

    /// Closes the subscribers of names that the upstream no longer sends.
    pub async fn close_subscribers_of(&self, names: &HashSet<(Kind, Name)>) {
        super::off_worker(|| {
            let mut change = self.begin_change();
            change.close_subscribers(CloseReason::UpstreamGap, |member| {
                let has_one = |kind| member.names(kind).any(|name| names.contains(&(kind, name.clone())));
                Kind::ALL.into_iter().any(has_one)
            });
            self.deliver(change.finish());
        });
    }

    /// How many gaps have been announced.
    pub fn gaps(&self) -> u64 {
        self.gaps.load(Ordering::Acquire)
    }
}
