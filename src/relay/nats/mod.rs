//! A NATS server or cluster as the upstream.
//!
//! Each link runs async-nats on a thread and a runtime of its own. The client reads its socket for as long as
//! it runs and has no way to be closed at once, so not running it is the only back-pressure, and dropping the
//! runtime the only sure end. One thread also puts its errors and its messages in a known order.

mod client;
mod exchange;
mod funnel;
mod subject;
mod subscriptions;

use tokio::sync::{mpsc, oneshot};

pub use self::client::Access;
use self::client::Connection;
use self::exchange::{Batch, Exchange};
pub use self::subject::Subjects;
use self::subscriptions::Delivery;
use super::link::{ConnectError, Connector, Inlet, Link, Requests};
use super::url::Address;

/// With more waiting for the lanes, the socket is not read.
const QUEUED_BATCHES_MAX: usize = 2;
/// How many times the client may run before its messages are collected. It bounds the size of a batch.
const POLLS_PER_BATCH_MAX: u32 = 4;
/// Keeps one entry of the log, and the wait of other tasks on this worker, short.
const DELIVERIES_PER_CALL_MAX: usize = 4096;
const THREAD_ENDED: &str = "the NATS client's thread ended";

pub struct NatsConnector {
    access: Access,
    subjects: Subjects,
    /// The listed servers, then the others that the last link's server knew of.
    servers: Vec<Address>,
    listed: usize,
}

pub struct NatsLink {
    address: Address,
    requests: oneshot::Sender<Requests>,
    /// Dropping this ends the thread.
    batches: mpsc::Receiver<Result<Batch, String>>,
}

/// The thread's ends of the channels to its link.
struct Wires {
    /// Takes the addresses of the cluster.
    connected: oneshot::Sender<Vec<String>>,
    requests: oneshot::Receiver<Requests>,
    batches: mpsc::Sender<Result<Batch, String>>,
}

impl NatsConnector {
    pub fn new(servers: Vec<Address>, access: Access, subjects: Subjects) -> Self {
        Self { access, subjects, listed: servers.len(), servers }
    }
}

impl Connector for NatsConnector {
    type Link = NatsLink;

    fn servers(&self) -> usize {
        self.servers.len()
    }

    fn address(&self, server: usize) -> String {
        self.servers[server].to_string()
    }

    async fn connect(&mut self, server: usize) -> Result<NatsLink, ConnectError> {
        let (connected, cluster) = oneshot::channel();
        let (requests, requests_receiver) = oneshot::channel();
        let (batch_sender, mut batches) = mpsc::channel(QUEUED_BATCHES_MAX);
        let wires = Wires { connected, requests: requests_receiver, batches: batch_sender.clone() };
        let address = self.servers[server].clone();
        let (access, subjects, target) = (self.access.clone(), self.subjects.clone(), address.clone());
        let thread = move || {
            if let Err(reason) = run_client(&access, &target, subjects, wires) {
                _ = batch_sender.blocking_send(Err(reason));
            }
        };
        std::thread::Builder::new()
            .name("fanwire-nats".into())
            .spawn(thread)
            .map_err(|error| error.to_string())?;

        let Ok(cluster) = cluster.await else {
            return Err(batches.recv().await.and_then(Result::err).unwrap_or(THREAD_ENDED.into()).into());
        };
        self.servers.truncate(self.listed);
        for member in cluster.iter().filter_map(|member| Address::parse(member, address.port).ok()) {
            if !self.servers.contains(&member) {
                self.servers.push(member);
            }
        }
        Ok(NatsLink { address, requests, batches })
    }
}

impl Link for NatsLink {
    fn address(&self) -> String {
        self.address.to_string()
    }

    async fn serve(mut self, requests: Requests, inlet: &Inlet) -> String {
        _ = self.requests.send(requests);
        loop {
            let batch = match self.batches.recv().await {
                Some(Ok(batch)) => batch,
                Some(Err(reason)) => return reason,
                None => return THREAD_ENDED.into(),
            };
            // One connection serves both ways, and a marker may be behind a long backlog.
            inlet.heartbeat.inbound.beat();
            inlet.heartbeat.outbound.beat();
            for deliveries in batch.deliveries.chunks(DELIVERIES_PER_CALL_MAX) {
                inlet.deliver(&deliveries.iter().map(Delivery::as_relayed).collect::<Vec<_>>()).await;
                inlet.wait_for_room().await;
            }
            for (done, result) in batch.changes {
                _ = done.send(result);
            }
        }
    }
}

/// The link's thread. It returns `Ok` when the link is dropped.
fn run_client(access: &Access, address: &Address, subjects: Subjects, wires: Wires) -> Result<(), String> {
    // async-nats logs every message at the debug level, and this crate reports on the link itself.
    let _silence = tracing::dispatcher::set_default(&tracing::Dispatch::none());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .event_interval(POLLS_PER_BATCH_MAX)
        .build()
        .map_err(|error| error.to_string())?;
    // Dropping a subscription spawns a task.
    let _inside = runtime.enter();
    let Wires { connected, requests, batches } = wires;

    let start = async {
        let connection = Connection::open(access, address).await?;
        let cluster = connection.client.server_info().connect_urls;
        let exchange = Exchange::start(connection, subjects).await?;
        _ = connected.send(cluster);
        Ok::<_, String>((exchange, requests.await.map_err(|error| error.to_string())?))
    };
    let Some(started) = runtime.block_on(unless_closed(&batches, start)) else { return Ok(()) };
    let (mut exchange, mut requests) = started?;
    while let Some(batch) = runtime.block_on(unless_closed(&batches, exchange.next_batch(&mut requests))) {
        _ = batches.blocking_send(Ok(batch?));
    }
    Ok(())
}

async fn unless_closed<T, U>(sender: &mpsc::Sender<T>, work: impl Future<Output = U>) -> Option<U> {
    tokio::select! {
        biased;
        () = sender.closed() => None,
        output = work => Some(output),
    }
}
