//! One round of one case on one server, which is started afresh so that its peak RSS is the case's own.

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use super::catalog::{Case, Trial};
use super::contestants::Source;
use super::{costs, history, resume};
use crate::bystander::Waits;
use crate::client::Endpoint;
use crate::engine::{self, Faults, Length, Options, Outcome};
use crate::host::Process;
use crate::results::Metric;
use crate::server::Launch;

const IDLE_PATTERNS: usize = 10_000;

#[derive(Default)]
pub struct Sample {
    pub metrics: Vec<(Metric, f64)>,
    pub faults: Faults,
    pub unsent: u64,
    pub client_bound: bool,
    pub histogram: Option<Histogram<u64>>,
}

impl Sample {
    /// Adds a metric, if it could be measured.
    pub fn with(mut self, metric: Metric, value: impl Into<Option<f64>>) -> Self {
        self.metrics.extend(value.into().map(|value| (metric, value)));
        self
    }

    pub fn with_waits(self, waits: Waits) -> Self {
        self.with(Metric::WorstPingUs, waits.ping)
            .with(Metric::WorstSubscribeUs, waits.subscribe)
            .with(Metric::WorstPublishUs, waits.publish)
    }

    pub fn get(&self, wanted: Metric) -> Option<f64> {
        self.metrics.iter().find(|(metric, _)| *metric == wanted).map(|&(_, value)| value)
    }

    pub fn of(outcome: Outcome, servers: &[Process]) -> Self {
        let (faults, unsent, client_bound) = (outcome.faults, outcome.unsent, outcome.client_bound());
        let latency = outcome.latency_us;
        let peak_rss: Option<u64> =
            servers.first().and(servers.iter().map(|server| server.peak_rss_bytes()).sum());
        let sample = Self { faults, unsent, client_bound, ..Self::default() }
            .with(Metric::DeliveriesPerSecond, outcome.deliveries_per_second)
            .with(Metric::MessagesPerSecond, outcome.messages_per_second)
            .with(Metric::BytesPerSecond, outcome.bytes_per_second)
            .with(Metric::ChangesPerSecond, outcome.changes_per_second)
            .with(Metric::P50Us, latency.map(|latency| latency.p50))
            .with(Metric::P90Us, latency.map(|latency| latency.p90))
            .with(Metric::P99Us, latency.map(|latency| latency.p99))
            .with(Metric::P999Us, latency.map(|latency| latency.p999))
            .with(Metric::MaxUs, latency.map(|latency| latency.max))
            .with(Metric::CpuNsPerDelivery, outcome.server_cpu_nanos_per_delivery())
            .with(Metric::ServerBusy, outcome.server_cpu_seconds.map(|cpu| cpu / outcome.seconds))
            .with(Metric::ClientBusy, outcome.client_busy)
            .with(Metric::PeakRssBytes, peak_rss.map(|bytes| bytes as f64));
        Self { histogram: latency.map(|_| outcome.histogram), ..sample }
    }
}

pub fn run(case: &Case, source: &Source, upstream: Option<&Launch>, options: Options) -> Result<Sample> {
    let mut launch = match source {
        Source::Remote(endpoint) => return drive(case, endpoint.clone(), &[], options),
        Source::Local(launch) => launch.serving(case.workload.via, case.settings),
    };
    if case.trial == Trial::Relay {
        // The two servers share the cores that one server has in every other case.
        let mut upstream = upstream.context("a relay needs Redis or Valkey")?.clone();
        upstream.cores = launch.cores.clone();
        let upstream = upstream.start()?;
        launch.upstream = Some(upstream.endpoint.address);
        let relay = launch.start()?;
        let endpoint =
            Endpoint { publish_address: Some(upstream.endpoint.address), ..relay.endpoint.clone() };
        let sample = drive(case, endpoint, &[relay.process(), upstream.process()], options);
        return upstream.explain(relay.explain(sample));
    }
    launch.tls = case.trial == Trial::Tls;
    launch.topics = case.trial == Trial::Topics;
    let server = launch.start()?;
    let (endpoint, process) = (&server.endpoint, server.process());
    server.explain(match case.trial {
        Trial::StuckMemory(_) => {
            costs::watch_memory(process, || drive(case, endpoint.clone(), &[process], options))
        }
        Trial::IdleSubscribers => costs::idle_subscribers(endpoint, process, &case.workload),
        Trial::Storm => costs::storm(endpoint, process, &case.workload),
        Trial::Subscriptions => costs::subscriptions(endpoint, process),
        Trial::Resubscribe => costs::resubscribe(endpoint, process),
        Trial::Kept => drive(case, endpoint.clone(), &[process], options)
            .and_then(|sample| history::ensure_kept(endpoint, &case.workload).map(|()| sample)),
        Trial::Replay(messages) => history::replay(endpoint, process, &case.workload, messages),
        Trial::Fill { channels, messages } => history::fill(endpoint, process, channels, messages),
        Trial::Resume => resume::resume(endpoint, process, case.workload.subscribers),
        _ => drive(case, endpoint.clone(), &[process], options),
    })
}

fn drive(case: &Case, mut endpoint: Endpoint, servers: &[Process], mut options: Options) -> Result<Sample> {
    let mut bystander = None;
    match case.trial {
        Trial::Counted(messages) | Trial::StuckMemory(messages) => {
            options = Options { warmup: Default::default(), length: Length::Messages(messages), ..options };
            // NATS holds publishers up for ten seconds before it closes a stuck subscriber.
            endpoint.patience *= 3;
        }
        Trial::Acl => {
            endpoint.connect()?.call(&[
                "ACL",
                "SETUSER",
                "rooms",
                "on",
                ">rooms",
                "resetchannels",
                "&room.*",
                "+@all",
            ])?;
            endpoint.user = Some("rooms".to_owned());
            endpoint.password = Some("rooms".to_owned());
        }
        Trial::IdlePatterns(form) => {
            let session = bystander.insert(endpoint.connect()?);
            let patterns = (0..IDLE_PATTERNS).map(|number| form.replace('N', &number.to_string()));
            session.request_all(patterns.map(|pattern| endpoint.dialect().subscribe(&pattern, "", true)))?;
            session.settle()?;
        }
        _ => {}
    }
    Ok(Sample::of(engine::run(&endpoint, &case.workload, options, servers)?, servers))
}
