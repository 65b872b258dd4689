//! All that the broker knows of an upstream, and what an upstream may ask of the broker.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ahash::HashSet;
use bytes::Bytes;

use super::batch::{Lists, Routable, find_lists, lists_of_channel};
use super::roll_call::{self, RollCall};
use super::{Allowance, Batch, CLIENT_STEPS, Hub, Message, Pace, Rejection, Stop, is_reserved};
use crate::budget::{Budget, Exhausted};
use crate::client::{Client, CloseReason};
use crate::delivery::LOST_CHANNEL;
use crate::history::{RuleIndex, Rules};
use crate::log::Frames;
use crate::protocol::Id;
use crate::protocol::frame::Via;
use crate::routing::{Kind, Name, Routes};
use crate::system::clock::Moment;

/// What the copy of a message for the upstream takes beside its bytes, with its answer.
const FORWARDED_BYTES: usize = 192;

/// More than any upstream takes at one instant by default. The link knows the exact limit.
const BATCH_BYTES_MAX: usize = 1 << 30;

/// The error code of a request that failed for want of a working upstream, and may succeed later.
pub const DOWN: &str = "UPSTREAMDOWN";

/// A command that comes just after the start waits this long for the first link rather than fail.
pub const FIRST_LINK_WAIT: Duration = Duration::from_secs(1);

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
    /// The channel and the patterns that it matches. The upstream sends a copy back for each, and
    /// perhaps one for a history rule.
    pub names: usize,
}

impl Forwarded {
    /// The link writes the channel with each message, so it counts for each although they share it here.
    fn bytes_for(channel: &[u8], payload: &[u8]) -> usize {
        channel.len() + payload.len() + FORWARDED_BYTES
    }

    pub fn held_bytes(&self) -> usize {
        Self::bytes_for(&self.channel, &self.payload)
    }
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

    /// The last local subscriber left. This is called under the control plane, after the routes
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
    /// The id that the upstream gave it, if that keeps a history for this node.
    pub id: Option<Id>,
    /// Set on the one copy of a kept message that is recorded. That copy is for all subscribers of its channel.
    pub rule: Option<RuleIndex>,
}

impl<'a> Relayed<'a> {
    pub fn new(kind: Kind, name: &'a [u8], channel: &'a [u8], payload: &'a [u8]) -> Self {
        Self { kind, name, channel, payload, id: None, rule: None }
    }

    #[inline]
    pub fn is_roll_call(&self) -> bool {
        roll_call::is_its_channel(self.kind, self.name)
    }
}

impl Routable for Relayed<'_> {
    fn kind(&self) -> Kind {
        self.kind
    }

    #[inline]
    fn channel(&self) -> &[u8] {
        self.channel
    }

    #[inline]
    fn payload(&self) -> &[u8] {
        self.payload
    }

    #[inline]
    fn has_lists_of(&self, _: &Self) -> bool {
        false
    }

    #[inline]
    fn find_lists<'r>(
        &'r self,
        routes: &'r Routes,
        budget: &mut Budget,
        lists: &mut Lists<'r>,
    ) -> Result<(), Exhausted> {
        if self.rule.is_some() {
            return lists_of_channel(Kind::Channel, self.channel, routes, budget, lists);
        }
        budget.spend_bytes(self.name.len())?;
        let via = match self.kind {
            Kind::Channel => Via::Channel,
            Kind::Pattern => Via::Pattern(self.name),
            Kind::Shard => Via::Shard,
        };
        // Only the links of nodes below can subscribe to the roll call.
        let passes = !is_reserved(self.channel) || self.is_roll_call();
        lists.extend(routes.get(self.kind, self.name).filter(|_| passes).map(|list| (via, list)));
        Ok(())
    }

    #[inline]
    fn rule(&self, _: &Rules, _: &mut Budget) -> Result<Option<RuleIndex>, Exhausted> {
        Ok(self.rule)
    }
}

#[derive(Default)]
pub(super) struct UpstreamState {
    upstream: OnceLock<Arc<dyn Upstream>>,
    /// Written under the control plane.
    gaps: AtomicU64,
    pub roll_call: RollCall,
}

impl Hub {
    pub fn set_upstream(&self, upstream: Arc<dyn Upstream>) {
        assert!(self.upstream.upstream.set(upstream).is_ok(), "a broker has one upstream");
    }

    #[inline]
    pub fn upstream(&self) -> Option<&dyn Upstream> {
        self.upstream.upstream.get().map(|upstream| &**upstream)
    }

    /// How many gaps have been announced.
    pub fn gaps(&self) -> u64 {
        self.upstream.gaps.load(Ordering::Acquire)
    }

    /// Copies all of an atomic batch, or the first few of another.
    pub fn copy_for_upstream(
        &self,
        messages: &[Message<'_>],
        batch: Batch,
        routes: &Routes,
        allowance: &mut Allowance,
    ) -> Result<Vec<Forwarded>, Stop> {
        if batch == Batch::Atomic {
            let bytes = messages.iter().map(|message| Forwarded::bytes_for(message.channel, message.payload));
            if messages.len() > 1 && bytes.fold(0, usize::saturating_add) > BATCH_BYTES_MAX {
                let refusal =
                    Refusal("ERR batch too large for the upstream, with its channel for each message".into());
                return Err(Rejection::Upstream(refusal).into());
            }
        }
        let (mut copies, mut lists) = (Vec::<Forwarded>::new(), Lists::new());
        for (at, message) in messages.iter().enumerate() {
            let bytes = Forwarded::bytes_for(message.channel, message.payload);
            let paid = find_lists(messages, at, routes, &mut allowance.budget, &mut lists)
                .map_err(|Exhausted| allowance.exhausted())
                .and_then(|()| allowance.spend(lists.len() + Budget::steps_for_bytes(bytes)))
                .and_then(|()| allowance.reserve(&self.meter, bytes));
            match paid {
                Ok(()) => {}
                Err(_) if batch == Batch::Divisible && at > 0 => break,
                Err(stop) => return Err(stop),
            }
            let shared = copies.last().filter(|_| message.has_lists_of(&messages[at - 1]));
            copies.push(Forwarded {
                kind: message.kind,
                channel: shared
                    .map_or_else(|| Bytes::copy_from_slice(message.channel), |copy| copy.channel.clone()),
                payload: Bytes::copy_from_slice(message.payload),
                reach: Reach {
                    subscribers: lists.iter().map(|(_, list)| list.count()).sum(),
                    names: lists.len() + usize::from(self.history.is_some()),
                },
            });
            if batch == Batch::Divisible && allowance.pace() == Pace::Costly {
                break;
            }
        }
        Ok(copies)
    }

    /// Resolves once the messages are in the log. One that is too large for this server's memory is
    /// missing for its subscribers, who are treated as after any other gap. If it is a kept one, that is
    /// an error, after which the link must end so that the history has no hole.
    pub async fn deliver_relayed(&self, mut messages: &[Relayed<'_>]) -> Result<(), Rejection> {
        while !messages.is_empty() {
            let appending = self.work_for_all(|allowance| {
                let now = Moment::now();
                while !messages.is_empty() {
                    let counts = self.publish_in_turn(messages, Batch::Divisible, now, None, allowance)?;
                    messages = &messages[counts.len()..];
                }
                Ok(())
            });
            match appending.await {
                Ok(()) | Err(Rejection::ShuttingDown) => break,
                Err(rejection) if messages[0].rule.is_some() => return Err(rejection),
                Err(rejection) => {
                    tracing::debug!(%rejection, "cannot deliver a message from the upstream");
                    let name = (messages[0].kind, Name::from(messages[0].name));
                    Box::pin(self.close_subscribers_of(&HashSet::from_iter([name]))).await;
                    messages = &messages[1..];
                }
            }
        }
        Ok(())
    }

    pub fn has_subscribers(&self, kind: Kind, name: &[u8]) -> bool {
        self.data.log.snapshot().routes.get(kind, name).is_some()
    }

    /// Messages may have been lost on the way from the upstream. Tells the subscribers that listen
    /// for that, and closes the others.
    pub async fn announce_gap(&self) {
        // Where the upstream gives the ids, a browser that is closed resumes by itself, and is told only of a true loss.
        let closes_web_clients = self.history.as_ref().is_some_and(|history| history.follows_upstream());
        let announcing = self.change_briefly(|change| {
            self.upstream.gaps.fetch_add(1, Ordering::AcqRel);
            let listeners = change.routes().get(Kind::Channel, LOST_CHANNEL).cloned();
            for list in listeners.iter().chain(&change.web_clients().filter(|_| !closes_web_clients)) {
                change.entry().run(list, Frames::UnknownLoss);
            }
            listeners
        });
        let listeners = announcing.await;
        self.close_for_gap(0, |client| {
            let was_told = listeners
                .as_ref()
                .zip(client.slot())
                .is_some_and(|(listeners, slot)| listeners.contains(slot));
            // One that has begun to listen since, and has no other name, has missed nothing.
            let listens = client.subscriptions.contains(Kind::Channel, LOST_CHANNEL);
            !was_told
                && (closes_web_clients || !client.origin.is_http())
                && client.subscription_count() > usize::from(listens)
        })
        .await;
    }

    /// Closes the subscribers of names that the upstream no longer sends.
    pub async fn close_subscribers_of(&self, names: &HashSet<(Kind, Name)>) {
        let subscriptions = Kind::ALL.iter().map(|&kind| self.control.subscriptions(kind)).sum();
        self.close_for_gap(subscriptions, |client| {
            client.subscriptions.any(|kind, name| names.contains(&(kind, name.clone())))
        })
        .await;
    }

    /// `is_chosen` looks at `names` names in all. Resolves once those that it picks have left the routes.
    async fn close_for_gap(&self, names: usize, is_chosen: impl Fn(&Client) -> bool) {
        let closing = self.work_for_all(|allowance| {
            allowance.expect((4 * self.clients.count() + names) * CLIENT_STEPS)?;
            let mut chosen = self.clients.all();
            chosen.retain(|client| is_chosen(client));
            chosen.iter().for_each(|client| client.close(CloseReason::UpstreamGap));
            Ok(chosen)
        });
        let closed = closing.await.expect("work that is expected is never refused");
        self.clients.wait_until_gone(closed).await;
    }
}
