//! fanwire's targets, as ratios within one run.

use super::table::Table;
use crate::bystander::WAIT_MICROS_MAX;
use crate::kind::Kind;
use crate::results::Metric::{self, *};
use crate::results::{Results, ServerInfo, WIRE, best};
use crate::units;

#[derive(Clone, Copy)]
enum Baseline {
    BestPeer,
    Wire,
    /// This peer in the named case.
    Peer(Kind, &'static str),
    /// fanwire itself in the named case.
    Own(&'static str),
    /// The target is for fanwire with two workers, and this is the one with one.
    OneWorker,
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
    target("broadcast", DeliveriesPerSecond, Baseline::Wire, 0.9),
    target("crowd", DeliveriesPerSecond, Baseline::BestPeer, 8.0),
    target("chatty", DeliveriesPerSecond, Baseline::BestPeer, 10.0),
    target("rooms", DeliveriesPerSecond, Baseline::BestPeer, 15.0),
    target("direct", DeliveriesPerSecond, Baseline::BestPeer, 6.0),
    target("large", DeliveriesPerSecond, Baseline::BestPeer, 2.3),
    target("patterns", DeliveriesPerSecond, Baseline::BestPeer, 12.0),
    target("direct", DeliveriesPerSecond, Baseline::OneWorker, 0.8),
    target("patterns", DeliveriesPerSecond, Baseline::OneWorker, 0.8),
    target("rooms", DeliveriesPerSecond, Baseline::OneWorker, 1.1),
    target("broadcast@2000", P99Us, Baseline::BestPeer, 1.0 / 3.0),
    target("broadcast@50", P99Us, Baseline::BestPeer, 1.05),
    target("pair", P50Us, Baseline::BestPeer, 1.05),
    target("broadcast+churn", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.8),
    target("broadcast+resp3", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.9),
    target("broadcast+mixed", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.9),
    target("broadcast+relay", DeliveriesPerSecond, Baseline::Peer(Kind::Redis, "broadcast"), 5.0),
    target("broadcast@50+interval", CpuNsPerDelivery, Baseline::Peer(Kind::Redis, "broadcast@50"), 0.3),
    target("broadcast@50+interval", P99Us, Baseline::Absolute, 115_000.0),
    target("broadcast+xread", DeliveriesPerSecond, Baseline::BestPeer, 6.0),
    target("broadcast+kept", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.9),
    target("direct+kept", DeliveriesPerSecond, Baseline::Own("direct"), 0.7),
    target("replay", RssAddedBytes, Baseline::Absolute, 50e6),
    target("replay", WorstPingUs, Baseline::Absolute, WAIT_MICROS_MAX),
    target("kept/messages", BytesEach, Baseline::Absolute, 160.0),
    target("kept/channels", PeakRssBytes, Baseline::Absolute, 96e6),
    target("broadcast+websocket", DeliveriesPerSecond, Baseline::BestPeer, 10.0),
    target("broadcast+websocket", DeliveriesPerSecond, Baseline::Peer(Kind::Bun, "broadcast+topics"), 10.0),
    target("broadcast+websocket", BytesPerSecond, Baseline::Own("broadcast"), 0.8),
    target("broadcast+events", BytesPerSecond, Baseline::Own("broadcast"), 0.8),
    target("idle+websocket", BytesEach, Baseline::Absolute, 3_000.0),
    target("idle+events", BytesEach, Baseline::Absolute, 3_000.0),
    target("resume", StallUs, Baseline::Absolute, 100_000.0),
    target("broadcast+acl", DeliveriesPerSecond, Baseline::Own("broadcast"), 0.95),
    target("publish+prefixes", MessagesPerSecond, Baseline::Own("publish"), 0.5),
    target("publish+suffixes", MessagesPerSecond, Baseline::Own("publish"), 0.5),
    target("stuck/4096", PeakRssBytes, Baseline::Absolute, 100e6),
    target("stuck/64", PeakRssBytes, Baseline::Absolute, 200e6),
    target("idle", BytesEach, Baseline::Peer(Kind::Redis, "idle"), 0.5),
    target("storm", CpuSeconds, Baseline::Peer(Kind::Redis, "storm"), 1.25),
    target("subscriptions", MakeSeconds, Baseline::Peer(Kind::Redis, "subscriptions"), 1.1),
    target("subscriptions", DropSeconds, Baseline::Peer(Kind::Redis, "subscriptions"), 1.1),
    target("subscriptions", BytesEach, Baseline::Peer(Kind::Redis, "subscriptions"), 1.25),
    target("resubscribe", PeakRssBytes, Baseline::Peer(Kind::Redis, "resubscribe"), 1.0),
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
            Baseline::Peer(kind, name) => {
                let peers = peers.filter(|peer| peer.kind == kind);
                let value = results.case(name).and_then(|case| best(case, self.metric, peers));
                let place = if name == self.case { String::new() } else { format!(" in {name}") };
                (kind.name().to_owned() + &place, value.map(|(_, value)| value))
            }
            Baseline::Own(name) => (format!("itself in {name}"), median(name, &subject.name)),
            Baseline::OneWorker => {
                let one = results.fanwires().find(|server| server.threads == Some(1));
                ("two workers over one".to_owned(), one.and_then(|one| median(self.case, &one.name)))
            }
            Baseline::Absolute => (String::new(), Some(1.0)),
        }
    }
}

/// A row for each target whose case was run.
pub fn table(results: &Results) -> Table {
    let mut table = Table::new(&["case", "metric", "against"], ["target", "measured", "verdict"]);
    let Some(subject) = results.subject() else { return table };
    for target in TARGETS {
        let judged = match target.baseline {
            Baseline::OneWorker => results.fanwires().find(|server| server.threads == Some(2)),
            _ => Some(subject),
        };
        let Some(entry) = judged.and_then(|server| results.case(target.case)?.servers.get(&server.name))
        else {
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
