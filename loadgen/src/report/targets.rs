//! fanwire's targets, as ratios within one run.

use super::table::Table;
use crate::results::Metric::{self, *};
use crate::results::{Results, ServerInfo, WIRE, best};
use crate::server::Kind;
use crate::units;

#[derive(Clone, Copy)]
enum Baseline {
    BestPeer,
    Wire,
    /// Redis in the named case.
    Redis(&'static str),
    /// fanwire itself in the named case.
    Own(&'static str),
    /// The bound is a value of the metric.
    Absolute,
}

pub struct Target {
    pub case: &'static str,
    pub metric: Metric,
    baseline: Baseline,
    /// A floor if more of the metric is better, and otherwise a ceiling.
    bound: f64,
}

const fn target(case: &'static str, metric: Metric, baseline: Baseline, bound: f64) -> Target {
    Target { case, metric, baseline, bound }
}

pub const TARGETS: &[Target] = &[
    target("broadcast", DeliveriesPerSecond, Baseline::BestPeer, 10.0),
    target("broadcast", DeliveriesPerSecond, Baseline::Wire, 0.85),
    target("crowd", DeliveriesPerSecond, Baseline::BestPeer, 8.0),
    target("chatty", DeliveriesPerSecond, Baseline::BestPeer, 8.0),
    target("rooms", DeliveriesPerSecond, Baseline::BestPeer, 12.0),
    target("direct", DeliveriesPerSecond, Baseline::BestPeer, 3.5),
    target("large", DeliveriesPerSecond, Baseline::BestPeer, 2.3),
    target("patterns", DeliveriesPerSecond, Baseline::BestPeer, 6.0),
    target("broadcast@2000", P99Us, Baseline::BestPeer, 1.0 / 3.0),
    target("broadcast@50", P99Us, Baseline::BestPeer, 1.05),
    target("pair", P50Us, Baseline::BestPeer, 1.05),
    target("broadcast+churn", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.8),
    target("broadcast+resp3", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.9),
    target("broadcast+mixed", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.9),
    target("broadcast+relay", DeliveriesPerSecond, Baseline::Redis("broadcast"), 5.0),
    target("broadcast+acl", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.95),
    target("publish+prefixes", MessagesPerSecond, Baseline::Own("publish"), 0.5),
    target("publish+suffixes", MessagesPerSecond, Baseline::Own("publish"), 0.5),
    target("stuck/4096", PeakRssBytes, Baseline::Absolute, 100e6),
    target("stuck/64", PeakRssBytes, Baseline::Absolute, 200e6),
    target("idle", BytesEach, Baseline::Redis("idle"), 0.5),
    target("storm", CpuSeconds, Baseline::Redis("storm"), 1.25),
    target("subscriptions", MakeSeconds, Baseline::Redis("subscriptions"), 2.0),
    target("subscriptions", DropSeconds, Baseline::Redis("subscriptions"), 2.0),
    target("subscriptions", BytesEach, Baseline::Redis("subscriptions"), 1.25),
];

impl Target {
    /// What fanwire is held against, and its value if the run has it.
    fn baseline(&self, results: &Results, subject: &ServerInfo) -> (String, Option<f64>) {
        let median = |case, server| results.case(case)?.median(server, self.metric);
        let peers = results.peers(subject);
        match self.baseline {
            Baseline::BestPeer => {
                match results.case(self.case).and_then(|case| best(case, self.metric, peers)) {
                    Some((name, value)) => (format!("best peer ({name})"), Some(value)),
                    None => ("best peer".to_owned(), None),
                }
            }
            Baseline::Wire => (WIRE.to_owned(), median(self.case, WIRE)),
            Baseline::Redis(name) => {
                let redis = peers.filter(|peer| peer.kind == Kind::Redis);
                let value = results.case(name).and_then(|case| best(case, self.metric, redis));
                let label = if name == self.case { "redis".to_owned() } else { format!("redis in {name}") };
                (label, value.map(|(_, value)| value))
            }
            Baseline::Own(name) => (format!("itself in {name}"), median(name, &subject.name)),
            Baseline::Absolute => (String::new(), Some(1.0)),
        }
    }
}

/// A row for each target whose case was run.
pub fn table(results: &Results) -> Table {
    let mut table = Table::new(&["case", "metric", "against"], ["target", "measured", "verdict"]);
    let Some(subject) = results.subject() else { return table };
    for target in TARGETS {
        let Some(entry) = results.case(target.case).and_then(|case| case.servers.get(&subject.name)) else {
            continue;
        };
        let (against, baseline) = target.baseline(results, subject);
        let measured = entry.median(target.metric).zip(baseline).map(|(value, baseline)| value / baseline);
        let show = |value| match target.baseline {
            Baseline::Absolute => target.metric.show(value),
            _ => units::ratio(value),
        };
        let floor = target.metric.more_is_better();
        let verdict = match measured {
            _ if entry.failed() => "FAILED",
            None => "no baseline",
            Some(value) if if floor { value >= target.bound } else { value <= target.bound } => "met",
            Some(_) => "MISSED",
        };
        table.push([
            target.case.to_owned(),
            target.metric.label().to_owned(),
            against,
            format!("{} {}", if floor { "≥" } else { "≤" }, show(target.bound)),
            measured.map_or("-".to_owned(), show),
            verdict.to_owned(),
        ]);
    }
    table
}
