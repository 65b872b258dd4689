//! The library's face: a broker inside another program.

mod builder;
mod pipe;
mod subscription;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce};

pub use builder::Builder;
pub use subscription::{Message, Subscription};

use crate::broker::{self, Allowance, Batch, Hub, Rejection, is_reserved};
use crate::routing::Kind;
use crate::system::clock::Moment;

const READY_POLL: Duration = Duration::from_millis(5);

/// What can go wrong in a [`Broker`] or a [`Subscription`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or a listener could not be opened.
    #[error("cannot start the broker: {0}")]
    Start(String),
    /// This publish or subscribe did not happen, for example because the upstream is down. If the
    /// link broke while a publish was on its way, the upstream may have taken it all the same.
    #[error("refused: {0}")]
    Refused(String),
    /// Messages are missing at this place in a subscription, which goes on.
    #[error("lost messages: {}", .count.map_or("an unknown number".to_owned(), |count| count.to_string()))]
    Lost {
        /// How many. It is known if the subscription lagged, and not if the upstream's link broke.
        count: Option<u64>,
    },
    /// The broker closed this subscription, for the reason given, such as `maxmemory_clients`.
    #[error("the subscription was closed: {0}")]
    Closed(String),
    /// The broker has been shut down.
    #[error("the broker has stopped")]
    Stopped,
    /// The broker cannot go on, and has stopped.
    #[error("the broker failed: {0}")]
    Failed(String),
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        let reply = rejection.reply();
        match rejection {
            Rejection::ShuttingDown => Self::Stopped,
            _ => Self::Refused(reply.strip_prefix("ERR ").unwrap_or(&reply).to_owned()),
        }
    }
}

/// A running broker. Clones share it, and it shuts down when the last one is dropped.
#[derive(Clone)]
pub struct Broker(Arc<Owner>);

struct Owner {
    core: Core,
    address: Option<SocketAddr>,
}

/// Shared with the thread that owns the runtime.
#[derive(Default)]
struct Life {
    stop: Notify,
    ended: SetOnce<()>,
}

/// What a subscription needs too, without keeping the broker running.
#[derive(Clone)]
struct Core {
    hub: Arc<Hub>,
    runtime: Handle,
    life: Arc<Life>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.core.life.stop.notify_one();
    }
}

impl Core {
    fn check_running(&self) -> Result<(), Error> {
        match self.hub.lifecycle().failure() {
            Some(reason) => Err(Error::Failed(reason.to_owned())),
            None if self.hub.lifecycle().is_stopping() || self.life.ended.initialized() => {
                Err(Error::Stopped)
            }
            None => Ok(()),
        }
    }

    fn check_name(&self, name: &[u8]) -> Result<(), Error> {
        if name.len() > self.hub.config().settings.max_name_length {
            return Err(Error::Refused("the name is longer than max-name-length".to_owned()));
        }
        if is_reserved(name) {
            return Err(Error::Refused("names that start with '__fanwire__:' are reserved".to_owned()));
        }
        Ok(())
    }

    /// Runs an exchange with the upstream on the broker's runtime, whose timers and sockets it uses.
    async fn on_runtime<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Error> {
        self.runtime.spawn(work).await.map_err(|_| self.check_running().err().unwrap_or(Error::Stopped))
    }
}

impl Broker {
    /// Starts describing a broker. By default it has no listener and no upstream.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Where the broker listens for Redis clients, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.address
    }

    /// Waits until the broker can publish and subscribe. That takes time only with an upstream,
    /// while the link to it is being made, and has no limit: add a timeout if you need one.
    pub async fn ready(&self) -> Result<(), Error> {
        let core = &self.0.core;
        while core.hub.upstream().is_some_and(|upstream| !upstream.status().up) {
            core.check_running()?;
            core.on_runtime(async { tokio::time::sleep(READY_POLL).await }).await?;
        }
        core.check_running()
    }

    /// Publishes a message, and returns how many deliveries to this broker's subscribers it makes.
    ///
    /// It waits while delivery as a whole is behind, but never for a slow subscriber. With an
    /// upstream, it waits until that has taken the message.
    pub async fn publish(
        &self,
        channel: impl AsRef<[u8]>,
        payload: impl AsRef<[u8]>,
    ) -> Result<usize, Error> {
        let (core, hub) = (&self.0.core, &self.0.core.hub);
        let message =
            broker::Message { kind: Kind::Channel, channel: channel.as_ref(), payload: payload.as_ref() };
        core.check_name(message.channel)?;
        // A loop of publishes that never wait must still let the caller's other tasks run.
        tokio::task::coop::consume_budget().await;
        core.check_running()?;
        if hub.upstream().is_none() {
            let attempt = hub.run_turn(&mut Allowance::default(), |allowance| {
                hub.publish_in_turn(&[message], Batch::Atomic, Moment::now(), None, allowance)
            });
            if let Ok(counts) = attempt {
                return Ok(counts[0]);
            }
        }
        let (hub, channel, payload) = (Arc::clone(hub), message.channel.to_vec(), message.payload.to_vec());
        let publishing = async move {
            hub.publish(&[broker::Message { kind: Kind::Channel, channel: &channel, payload: &payload }])
                .await
        };
        Ok(core.on_runtime(publishing).await??[0])
    }

    /// Subscribes to a channel. Every message published after this returns will be in the stream.
    pub async fn subscribe(&self, channel: impl AsRef<[u8]>) -> Result<Subscription, Error> {
        let mut subscription = Subscription::open(self.0.core.clone())?;
        subscription.subscribe(channel).await?;
        Ok(subscription)
    }

    /// Subscribes to every channel that matches a Redis glob pattern, such as `news.*`.
    pub async fn psubscribe(&self, pattern: impl AsRef<[u8]>) -> Result<Subscription, Error> {
        let mut subscription = Subscription::open(self.0.core.clone())?;
        subscription.psubscribe(pattern).await?;
        Ok(subscription)
    }

    /// Stops taking publishes, delivers those that were counted, for up to `shutdown-timeout`, and
    /// stops the broker for all of its clones.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.0.core.life.stop.notify_one();
        self.stopped().await
    }

    /// Waits until the broker has stopped. The error says why, if nobody asked it to.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.0.core.life.ended.wait().await;
        self.0.core.hub.lifecycle().failure().map_or(Ok(()), |reason| Err(Error::Failed(reason.to_owned())))
    }
}

impl std::fmt::Debug for Broker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Broker").field("local_addr", &self.0.address).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, IoSlice};
    use std::task::{Context, Poll};

    use super::*;
    use crate::broker::Output;
    use crate::client::Origin;
    use crate::client::{Sink, Written};

    struct Exploding;

    impl Sink for Exploding {
        fn try_write(&self, _: &[IoSlice<'_>]) -> io::Result<Written> {
            panic!("a fault in delivery");
        }

        fn poll_write(&self, _: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<Written>> {
            Poll::Ready(self.try_write(parts))
        }
    }

    #[tokio::test]
    async fn a_panic_in_delivery_is_reported_to_everyone() {
        let broker = Broker::builder().workers(1).start().unwrap();
        let mut bystander = broker.subscribe("other").await.unwrap();
        let hub = &broker.0.core.hub;
        let mut output =
            Output::new(hub.clients().admit(Origin::InProcess).unwrap(), Arc::new(Exploding), hub.meter());
        let names = vec![(Kind::Channel, b"c"[..].into())];
        hub.subscribe(&mut output, names, Batch::Atomic, |_, _, _| {}).await.unwrap();

        // The panic may be on this thread or on the lane's task.
        let publisher = broker.clone();
        let _ = tokio::spawn(async move { publisher.publish("c", "x").await }).await;

        assert!(matches!(broker.stopped().await, Err(Error::Failed(_))));
        assert!(matches!(broker.publish("c", "x").await, Err(Error::Failed(_))));
        assert!(matches!(bystander.recv().await, Some(Err(Error::Failed(_)))));
        assert_eq!(bystander.recv().await, None);
    }
}
