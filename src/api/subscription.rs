//! A subscriber in this process. To the broker it is a client like any other.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures_core::Stream;
use tokio::sync::Mutex;

use super::pipe::Pipe;
use super::{Core, Error};
use crate::broker::{Batch, Hub, Output};
use crate::client::Sink;
use crate::client::{Client, CloseReason, Origin};
use crate::delivery::LOST_CHANNEL;
use crate::protocol::frame::{Frame, Via};
use crate::protocol::parse_integer;
use crate::routing::Kind;
use crate::settings::SlowPolicy;

/// A message that a [`Subscription`] received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    channel: Bytes,
    pattern: Option<Bytes>,
    payload: Bytes,
}

impl Message {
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
}

/// A stream of the messages for some channels and patterns, in the broker's order. Dropping it
/// ends the subscription.
///
/// A subscription that is not read holds nobody up. Once it is further behind than the `pubsub`
/// class of `client-output-buffer-limit` allows (32 MiB by default), its oldest messages are
/// dropped, [`Error::Lost`] takes their place, and the stream goes on. Any other error is its last
/// item. After a shutdown it yields what was published before, and ends.
pub struct Subscription {
    core: Core,
    shared: Arc<Shared>,
    received: BytesMut,
}

/// Shared with the task that sees the client out.
struct Shared {
    client: Arc<Client>,
    pipe: Arc<Pipe>,
    /// Taken when the client departs, so that nothing is added after that.
    output: Mutex<Option<Output>>,
}

impl Subscription {
    pub(super) fn open(core: Core) -> Result<Self, Error> {
        core.check_running()?;
        let client = core.hub.clients().admit(Origin::InProcess).ok_or(Error::Stopped)?;
        let pipe = Arc::new(Pipe::default());
        let mut output =
            Output::new(Arc::clone(&client), Arc::clone(&pipe) as Arc<dyn Sink>, core.hub.meter());
        output.slow_policy = Some(SlowPolicy::DropOldest);
        let shared = Arc::new(Shared { client, pipe, output: Mutex::new(Some(output)) });
        core.runtime.spawn(
            Usher { hub: Arc::clone(&core.hub), shared: Arc::clone(&shared), is_done: false }.see_out(),
        );
        Ok(Self { core, shared, received: BytesMut::new() })
    }

    /// Adds a channel to this stream.
    pub async fn subscribe(&mut self, channel: impl AsRef<[u8]>) -> Result<(), Error> {
        self.add(Kind::Channel, channel.as_ref()).await
    }

    /// Adds a pattern to this stream. A message arrives once for each channel or pattern it matches.
    pub async fn psubscribe(&mut self, pattern: impl AsRef<[u8]>) -> Result<(), Error> {
        self.add(Kind::Pattern, pattern.as_ref()).await
    }

    /// The next item of the stream. It is safe to cancel.
    pub async fn recv(&mut self) -> Option<Result<Message, Error>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    async fn add(&mut self, kind: Kind, name: &[u8]) -> Result<(), Error> {
        self.core.check_name(name)?;
        self.core.check_running()?;
        let names = vec![(Kind::Channel, LOST_CHANNEL.into()), (kind, name.into())];
        let (hub, shared) = (Arc::clone(&self.core.hub), Arc::clone(&self.shared));
        let subscribing = async move {
            let mut output = shared.output.lock().await;
            let output = output.as_mut().ok_or_else(|| shared.ending(&hub).unwrap_or(Error::Stopped))?;
            let outcome = hub.subscribe(output, names, Batch::Atomic, |_, _, _| {}).await;
            shared.ending(&hub).map_or(outcome.map_err(Error::from), Err)
        };
        self.core.on_runtime(subscribing).await?
    }
}

impl Stream for Subscription {
    type Item = Result<Message, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { shared, received, .. } = self.get_mut();
        // A consumer that always finds a message must still let its other tasks, and its timeouts, run.
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        loop {
            if let Some((frame, len)) = Frame::decode(received) {
                let item = item_of(frame);
                received.advance(len);
                budget.made_progress();
                return Poll::Ready(Some(item));
            }
            if let Err(error) = ready!(shared.pipe.poll_read(context, received)) {
                return Poll::Ready(error.map(Err));
            }
        }
    }
}

/// Copies the message, so that keeping it keeps no larger buffer alive.
fn item_of(Frame { via, channel, payload }: Frame<'_>) -> Result<Message, Error> {
    if channel == LOST_CHANNEL {
        return Err(Error::Lost { count: parse_integer(payload).and_then(|count| count.try_into().ok()) });
    }
    let pattern = if let Via::Pattern(pattern) = via { Some(pattern) } else { None };
    let mut bytes = Bytes::from([channel, pattern.unwrap_or_default(), payload].concat());
    Ok(Message {
        channel: bytes.split_to(channel.len()),
        pattern: pattern.map(|pattern| bytes.split_to(pattern.len())),
        payload: bytes,
    })
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.client.close(CloseReason::Left);
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Subscription")
            .field("client_id", &self.shared.client.id)
            .finish_non_exhaustive()
    }
}

impl Shared {
    /// Why the subscription was cut short, if it was.
    fn ending(&self, hub: &Hub) -> Option<Error> {
        let closed = || self.client.closure().map(|closure| Error::Closed(closure.reason.label().to_owned()));
        hub.lifecycle().failure().map(|reason| Error::Failed(reason.to_owned())).or_else(closed)
    }
}

/// Does for a subscription what a connection's task does at its end.
struct Usher {
    hub: Arc<Hub>,
    shared: Arc<Shared>,
    is_done: bool,
}

impl Usher {
    async fn see_out(mut self) {
        let (hub, client) = (Arc::clone(&self.hub), Arc::clone(&self.shared.client));
        let _alarm = hub.lifecycle().panic_alarm();
        poll_fn(|context| {
            client.register(context.waker());
            if client.closure().is_some() || hub.lifecycle().is_stopping() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        let output = self.shared.output.lock().await.take();
        if let Some(mut output) = output {
            hub.depart(&mut output).await;
        }
        hub.clients().forget(&client, CloseReason::Shutdown);
        self.is_done = true;
    }
}

/// Also runs if the runtime stops first, so the stream always ends.
impl Drop for Usher {
    fn drop(&mut self) {
        let cut_off = (!self.is_done).then_some(Error::Stopped);
        self.shared.pipe.end(self.shared.ending(&self.hub).or(cut_off));
    }
}
