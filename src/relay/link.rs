//! What a kind of upstream must provide. Everything else in a relay is the same for all kinds.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::heartbeat::Heartbeat;
use super::node::Totals;
use crate::broker::Hub;
use crate::broker::upstream::{Forwarded, Refusal, Relayed};
use crate::routing::{Kind, Name};

/// The error code of a command that failed for want of a link, and may succeed later.
pub const DOWN: &str = "UPSTREAMDOWN";

/// Enough for any of an upstream's explanations, which may quote a name of any length.
const QUOTED_CHARS_MAX: usize = 300;

/// Opens links to the servers of one upstream.
pub trait Connector: Send + 'static {
    type Link: Link;

    /// How many servers there are to try. It may change with each link that is opened.
    fn servers(&self) -> usize;

    fn address(&self, server: usize) -> String;

    fn connect(&mut self, server: usize) -> impl Future<Output = Result<Self::Link, ConnectError>> + Send;
}

pub enum ConnectError {
    /// Another attempt may succeed.
    Failed(String),
    OwnUpstream,
}

impl From<String> for ConnectError {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

/// One unbroken stream of messages. A link never reconnects: whatever may have cost it a message ends it.
pub trait Link: Send {
    fn address(&self) -> String;

    /// Serves until the link breaks, and says why it did. Dropping the future closes the link.
    fn serve(self, requests: Requests, inlet: &Inlet) -> impl Future<Output = String> + Send;
}

pub struct Requests {
    pub changes: mpsc::Receiver<Change>,
    pub publishes: mpsc::Receiver<Publish>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Subscribe,
    Unsubscribe,
}

/// Applies to all of its names or to none. A link answers it only after it has delivered every message that
/// came before the upstream's confirmation.
pub struct Change {
    pub verb: Verb,
    pub kind: Kind,
    pub names: Vec<Name>,
    pub done: Done,
}

pub type Done = oneshot::Sender<Result<(), Refusal>>;

pub struct Publish {
    pub messages: Vec<Forwarded>,
    pub atomic: bool,
    pub receipt: Receipt,
}

/// The way back to a publisher, and its share of the bytes that may be on their way to the upstream.
pub struct Receipt {
    pub done: oneshot::Sender<Vec<Result<(), Refusal>>>,
    pub room: OwnedSemaphorePermit,
}

impl Receipt {
    /// Takes one result for each message. Keep the room until any copies for this node have come back.
    pub fn answer(self, results: Vec<Result<(), Refusal>>) -> OwnedSemaphorePermit {
        _ = self.done.send(results);
        self.room
    }
}

/// Where a link hands in what it receives.
pub struct Inlet {
    pub hub: Arc<Hub>,
    pub heartbeat: Heartbeat,
    pub totals: Arc<Totals>,
}

impl Inlet {
    pub async fn deliver(&self, messages: &[Relayed<'_>]) {
        if !messages.is_empty() {
            self.totals.count_in(messages.len());
            self.hub.deliver_relayed(messages).await;
        }
    }

    /// Call between batches. While the lanes are behind, the backlog stays with the upstream.
    pub async fn wait_for_room(&self) {
        // A lane's task that was just woken sits in this worker's private slot until this task steps aside.
        tokio::task::yield_now().await;
        self.heartbeat.excuse(self.hub.wait_for_room()).await;
    }
}

/// An upstream's error as a reply for a local client.
pub fn refused(error: &str) -> Refusal {
    let error = printable(error);
    Refusal(if error.starts_with(DOWN) { error } else { format!("ERR the upstream refused: {error}") })
}

/// An upstream's text, fit for a reply or a log line.
pub fn printable(text: &str) -> String {
    text.chars().take(QUOTED_CHARS_MAX).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Refuses what would make the upstream close the link, and so harm every client of this node.
pub fn check_size(what: &str, bytes: usize, bytes_max: usize) -> Result<(), Refusal> {
    if bytes <= bytes_max {
        return Ok(());
    }
    Err(Refusal(format!("ERR {what} too large for the upstream: {bytes} bytes, and it takes {bytes_max}")))
}
