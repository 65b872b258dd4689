//! Changes a subscription from any task.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::instance::Instance;
use super::subscriber::{Call, Request, check_open};
use super::{Error, Names, Start};
use crate::broker::is_reserved;
use crate::client::Client;
use crate::sync::answer_unless_closed;

/// Changes a [`Subscription`](crate::Subscription) while another task reads it. It keeps neither the
/// subscription nor the broker alive, and fails once either has ended.
///
/// Changes take effect in the order of their calls. A call that is cancelled takes effect whole or
/// not at all.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), fanwire::Error> {
/// use fanwire::{Broker, Names};
///
/// let broker = Broker::builder().workers(1).start()?;
/// let mut inbox = broker.subscribe("lobby").await?;
/// let handle = inbox.handle();
/// let reader = tokio::spawn(async move { inbox.recv().await });
///
/// handle.subscribe(&Names::channels(["room.1", "room.2"])).await?;
/// handle.unsubscribe(&Names::channels(["lobby"])).await?;
/// assert_eq!(broker.publish_batch(&[("lobby", "a"), ("room.2", "b")]).await?, [0, 1]);
///
/// assert_eq!(reader.await.unwrap().unwrap()?.payload(), "b");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct SubscriptionHandle {
    pub(super) instance: Arc<Instance>,
    pub(super) client: Arc<Client>,
    pub(super) calls: mpsc::UnboundedSender<Call>,
}

impl SubscriptionHandle {
    /// Adds all of `names`, or none if one is refused. Every message published after this returns will
    /// be in the stream, once for each channel or pattern that it matches. A name that the
    /// subscription has already changes nothing.
    pub async fn subscribe(&self, names: &Names) -> Result<(), Error> {
        self.instance.check_names(names.0.iter().map(|(_, name)| &**name))?;
        self.call(Request::Subscribe(names.0.clone())).await
    }

    /// Adds `names` as [`Broker::subscribe_from`](crate::Broker::subscribe_from) does. Their past comes
    /// after what the stream has already, and a name that it has already gets its past again.
    ///
    /// No single id says how far the stream is while that past is unread, so until then it has no
    /// [position](crate::Subscription::position).
    pub async fn subscribe_from(&self, names: &Names, start: Start) -> Result<(), Error> {
        self.instance.check_names(names.0.iter().map(|(_, name)| &**name))?;
        self.call(Request::SubscribeFrom(names.0.clone(), start.for_history())).await
    }

    /// Removes those of `names` that the subscription has. It does not wait for an upstream.
    ///
    /// The stream still yields each message that a publish counted for it, and none that is published
    /// after this returns. It stays open even with no name left.
    pub async fn unsubscribe(&self, names: &Names) -> Result<(), Error> {
        let names = names.0.iter().filter(|(_, name)| !is_reserved(name)).cloned().collect();
        self.call(Request::Unsubscribe(names)).await
    }

    async fn call(&self, request: Request) -> Result<(), Error> {
        let (sender, outcome) = oneshot::channel();
        let _ = self.calls.send(Box::new((request, sender)));
        let outcome = answer_unless_closed(outcome, self.calls.closed()).await;
        check_open(&self.instance, &self.client)?;
        outcome.map_or(Err(Error::Stopped), |outcome| outcome.map_err(Error::from_rejection))
    }
}

impl std::fmt::Debug for SubscriptionHandle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("SubscriptionHandle")
            .field("client_id", &self.client.id)
            .finish_non_exhaustive()
    }
}
