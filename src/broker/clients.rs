//! The connections that are open, from admission to departure.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Hub, Output};
use crate::client::{Client, ClientId, CloseReason, Closure, Origin};
use crate::delivery::Chore;
use crate::stats::Throttle;

/// A departing client with more subscriptions than this waits its turn to drop them.
const QUICK_DEPARTURE_SUBSCRIPTIONS_MAX: usize = 8;

/// How many it then drops before others get the worker.
const DEPARTURE_STEP_SUBSCRIPTIONS: usize = 1024;

#[derive(Default)]
pub struct Clients {
    table: Mutex<Table>,
    emptied: Notify,
    /// Lets one large departure run at a time, so that thousands of them do not fill the run queue.
    departures: tokio::sync::Mutex<()>,
    close_log: Throttle,
    pub handshake_log: Throttle,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<ClientId, Arc<Client>>,
    last_id: ClientId,
}

/// Figures over all clients at one time.
#[derive(Debug, Default)]
pub struct Census {
    pub connected: usize,
    pub subscribed: usize,
    pub input_bytes_max: usize,
    pub output_bytes_max: usize,
    /// As if nothing were shared.
    pub output_bytes: usize,
}

impl Clients {
    pub fn census(&self) -> Census {
        self.all().iter().fold(Census::default(), |so_far, client| Census {
            connected: so_far.connected + 1,
            subscribed: so_far.subscribed + usize::from(client.subscription_count() > 0),
            input_bytes_max: so_far.input_bytes_max.max(client.activity.input_capacity.get()),
            output_bytes_max: so_far.output_bytes_max.max(client.output_bytes()),
            output_bytes: so_far.output_bytes + client.output_bytes(),
        })
    }

    pub fn count(&self) -> usize {
        self.table.lock().open.len()
    }

    pub fn get(&self, id: ClientId) -> Option<Arc<Client>> {
        self.table.lock().open.get(&id).filter(|client| client.closure().is_none()).cloned()
    }

    /// Those that have not been told to close, oldest first.
    pub fn all(&self) -> Vec<Arc<Client>> {
        self.table.lock().open.values().filter(|client| client.closure().is_none()).cloned().collect()
    }

    /// What is held by those that have been told to close.
    pub fn closing_bytes(&self) -> usize {
        let table = self.table.lock();
        table
            .open
            .values()
            .filter(|client| client.closure().is_some())
            .map(|client| client.held_bytes())
            .sum()
    }

    /// Resolves once there are none. Only one task may wait.
    pub async fn emptied(&self) {
        while self.count() > 0 {
            self.emptied.notified().await;
        }
    }
}

impl Hub {
    /// Registers a connection, unless there are `maxclients` already. [`Hub::forget`] must follow.
    pub fn admit(&self, origin: Origin) -> Option<Arc<Client>> {
        let config = self.config();
        let mut table = self.clients.table.lock();
        if table.open.len() >= config.settings.maxclients && !matches!(origin, Origin::InProcess) {
            return None;
        }
        table.last_id += 1;
        let client = Arc::new(Client::new(table.last_id, origin, config.users.default_user().name().into()));
        table.open.insert(client.id, Arc::clone(&client));
        self.stats.local().connections_accepted.add(1);
        Some(client)
    }

    /// Ends a connection's subscriptions, and waits until its lane has let go of it. Unless the
    /// client is closed, the lane first writes all that it has for it.
    pub async fn depart(&self, output: &Output) {
        if !output.is_attached() {
            return;
        }
        let client = Arc::clone(&output.client);
        while client.subscription_count() > QUICK_DEPARTURE_SUBSCRIPTIONS_MAX {
            let _turn = self.clients.departures.lock().await;
            self.drop_some_subscriptions(&client);
            tokio::task::yield_now().await;
            self.wait_for_room().await;
        }
        self.detach(output);
        let mut is_flushing = client.closure().is_none();
        poll_fn(|context| {
            client.register(context.waker());
            if is_flushing && client.closure().is_some() && !client.is_released() {
                is_flushing = false;
                self.lanes.request(Chore::CheckLimits);
            }
            if client.is_released() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn drop_some_subscriptions(&self, client: &Client) {
        let mut change = self.begin_change();
        change.drop_subscriptions(client.id, DEPARTURE_STEP_SUBSCRIPTIONS);
        self.deliver(change.finish());
    }

    /// Ends a connection's subscriptions and gives up its slot, all at once.
    pub fn detach(&self, output: &Output) {
        let mut change = self.begin_change();
        change.drop_subscriptions(output.client.id, usize::MAX);
        change.detach(output);
        self.deliver(change.finish());
    }

    /// Removes a connection that has departed. `reason` counts unless it was closed for another.
    pub fn forget(&self, client: &Client, reason: CloseReason) {
        let Closure { reason, held_bytes } = client.closure().unwrap_or(Closure { reason, held_bytes: 0 });
        self.stats.local().connections_closed[reason as usize].add(1);
        match reason {
            CloseReason::OutputHardLimit | CloseReason::OutputSoftLimit | CloseReason::MemoryLimit => {
                if let Some(unlogged) = self.clients.close_log.admit() {
                    let reason = reason.label();
                    tracing::warn!(%client, reason, backlog_bytes = held_bytes, unlogged, "closed a client that held too much");
                }
            }
            _ => tracing::debug!(%client, reason = reason.label(), "connection closed"),
        }
        let mut table = self.clients.table.lock();
        table.open.remove(&client.id);
        if table.open.is_empty() {
            self.clients.emptied.notify_one();
        }
    }
}
