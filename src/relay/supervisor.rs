//! The life of links: connect, resubscribe, serve, announce the gap, back off, and again.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::HashSet;
use tokio::sync::mpsc;

use super::heartbeat::Heartbeat;
use super::interest::{Key, Leftover};
use super::keeper::Keeper;
use super::link::{ConnectError, Connector, DOWN, Inlet, Link, Requests};
use super::node::Node;
use super::session::Session;
use crate::broker::upstream::Refusal;
use crate::broker::{Hub, off_worker};

const BACKOFF_MIN: Duration = Duration::from_millis(50);
const BACKOFF_MAX: Duration = Duration::from_secs(2);
/// While the upstream stays down, each server's reason is logged this often.
const REMINDER_PERIOD: Duration = Duration::from_secs(30);
/// The keeper's largest batch, asked for one name at a time.
const QUEUED_CHANGES_MAX: usize = 512;

pub struct Supervisor<C> {
    hub: Arc<Hub>,
    node: Arc<Node>,
    connector: C,
    /// For an attempt to connect, and for silence on a link.
    timeout: Duration,
    next_server: usize,
    /// The names of the subscribers that outlived the last link.
    to_restore: Vec<Key>,
    warn_from: Instant,
}

struct OwnUpstream(String);

impl<C: Connector> Supervisor<C> {
    pub fn new(hub: Arc<Hub>, node: Arc<Node>, connector: C, timeout: Duration) -> Self {
        Self {
            hub,
            node,
            connector,
            timeout,
            next_server: 0,
            to_restore: Vec::new(),
            warn_from: Instant::now(),
        }
    }

    /// Returns only with a reason why this node must not run.
    pub async fn run(mut self) -> String {
        let mut failures = 0;
        loop {
            match self.connect().await {
                Err(OwnUpstream(address)) => return format!("this node is its own upstream, at {address}"),
                Ok(None) => {}
                Ok(Some(link)) => {
                    let since = Instant::now();
                    self.serve(link).await;
                    // A link that breaks at once is no reason to hurry back.
                    if since.elapsed() > BACKOFF_MAX {
                        failures = 0;
                    }
                }
            }
            self.node.end_starting();
            tokio::time::sleep(backoff(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    /// Tries each server once, starting after the one that was tried last.
    async fn connect(&mut self) -> Result<Option<C::Link>, OwnUpstream> {
        let warn = Instant::now() >= self.warn_from;
        for _ in 0..self.connector.servers() {
            let server = self.next_server % self.connector.servers();
            self.next_server = server + 1;
            let address = self.connector.address(server);
            let reason = match tokio::time::timeout(self.timeout, self.connector.connect(server)).await {
                Ok(Ok(link)) => {
                    self.warn_from = Instant::now();
                    return Ok(Some(link));
                }
                Ok(Err(ConnectError::OwnUpstream)) => return Err(OwnUpstream(address)),
                Ok(Err(ConnectError::Failed(reason))) => reason,
                Err(_) => format!("no answer for {} s", self.timeout.as_secs()),
            };
            if warn {
                tracing::warn!(address, reason, "cannot connect to the upstream");
                self.warn_from = Instant::now() + REMINDER_PERIOD;
            } else {
                tracing::debug!(address, reason, "cannot connect to the upstream");
            }
        }
        Ok(None)
    }

    async fn serve(&mut self, link: C::Link) {
        let address = link.address();
        let (session, publishes) = Session::new();
        self.node.connected(&session, address.clone());
        let to_restore = mem::take(&mut self.to_restore);

        let (sender, changes) = mpsc::channel(QUEUED_CHANGES_MAX);
        let keeper = Keeper { hub: &self.hub, session: &session, changes: sender };
        let inlet = Inlet {
            hub: self.hub.clone(),
            heartbeat: Heartbeat::default(),
            totals: self.node.totals.clone(),
        };
        let reason = tokio::select! {
            // First, so that the table has the names even if the link breaks at once.
            biased;
            Err(Refusal(reason)) = restore(&self.hub, &self.node, &session, to_restore, &address) => reason,
            reason = inlet.heartbeat.stopped(self.timeout) => reason,
            never = keeper.run() => match never {},
            reason = link.serve(Requests { changes, publishes }, &inlet) => reason,
        };

        if self.node.close(&self.hub).await {
            tracing::warn!(address, reason, "upstream link is down");
        } else {
            tracing::warn!(address, reason, "upstream link broke while resubscribing");
        }
        let is_used = |Leftover { key: (kind, name), is_being_joined }: &Leftover| {
            *is_being_joined || self.hub.has_subscribers(*kind, name)
        };
        self.to_restore =
            off_worker(|| session.close().filter(is_used).map(|leftover| leftover.key).collect());
    }
}

/// Subscribes again for those who stayed, then opens the link to commands.
async fn restore(
    hub: &Hub,
    node: &Node,
    session: &Arc<Session>,
    keys: Vec<Key>,
    address: &str,
) -> Result<Infallible, Refusal> {
    let resubscribed = keys.len();
    let held = session.clone().hold(keys).await?;
    let mut forbidden = HashSet::default();
    let mut reason = String::new();
    for (key, refusal) in held.refusals() {
        if refusal.0.starts_with(DOWN) {
            return Err(refusal);
        }
        forbidden.insert(key.clone());
        reason = refusal.0;
    }
    drop(held);
    if !forbidden.is_empty() {
        // They would wait for ever on a name that brings nothing.
        hub.close_subscribers_of(&forbidden).await;
        tracing::warn!(
            names = forbidden.len(),
            reason,
            "closed subscribers whose names the upstream refuses"
        );
    }
    node.open(hub, session, resubscribed > 0).await;
    tracing::info!(address, resubscribed, "upstream link is up");
    std::future::pending().await
}

/// Doubles up to the limit, and is spread over its upper half so that nodes do not return in step.
fn backoff(failures: u32) -> Duration {
    let ceiling = BACKOFF_MIN.saturating_mul(2u32.saturating_pow(failures)).min(BACKOFF_MAX);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_grows_to_two_seconds_and_is_spread() {
        fastrand::seed(1);
        assert!(backoff(0) <= Duration::from_millis(50));
        let late = [6, 7, 31, 32, u32::MAX].map(backoff);
        assert!(late.iter().all(|delay| (1000..=2000).contains(&delay.as_millis())), "{late:?}");
        assert!(late.windows(2).all(|pair| pair[0] != pair[1]), "{late:?}");
    }
}
