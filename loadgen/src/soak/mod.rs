//! `soak`: a long run among badly behaved clients, in which the server must lose nothing, not grow, and
//! keep serving the others.

mod neighbours;
mod reach;
mod stop;
mod usage;

use std::collections::BTreeMap;
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;

use self::neighbours::{Activity, Neighbour, Setup};
use self::reach::Memory;
use self::stop::Stop;
use self::usage::Usage;
use crate::bystander::{self, Waits};
use crate::client::Endpoint;
use crate::engine::{self, Length, Options, Outcome, Verify};
use crate::host::Process;
use crate::kind::Kind;
use crate::target::{Target, TargetArgs, positive_duration};
use crate::workload::{Resp, Via, Workload};
use crate::{FORMAT_VERSION, Verdict, run, units};

const CHANNELS: u32 = 4;
const WORKLOAD: Workload = Workload {
    subscribers: 200,
    channels: CHANNELS as usize,
    publishers: 4,
    payload_bytes: 1_024,
    resp: Resp::Mixed,
    churn: 2_000,
    ..Workload::BROADCAST
};
/// Long enough at the default rate for the server to close a stuck subscriber itself.
const STUCK_LIFETIME: Duration = Duration::from_secs(30);
/// Low enough for a stuck subscriber to reach it before all of them together reach the cap.
const OUTPUT_LIMIT: [&str; 5] = ["--client-output-buffer-limit", "pubsub", "8mb", "0", "0"];
/// The counts in INFO that show which of the server's defences the neighbours met.
const DEFENCES: [&str; 3] =
    ["client_output_buffer_limit_disconnections", "evicted_clients", "total_deliveries_dropped"];

#[derive(Args)]
pub struct SoakArgs {
    /// How long to run
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = positive_duration)]
    duration: Duration,
    /// Messages a second, each 1 KiB and to 50 healthy subscribers
    #[arg(long, default_value_t = 2_000, value_parser = clap::value_parser!(u64).range(1..))]
    rate: u64,
    /// The badly behaved clients [default: all]
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    neighbours: Vec<Neighbour>,
    /// The cap of the fanwire that is started
    #[arg(long, value_name = "SIZE", default_value = "64mb", conflicts_with = "address")]
    maxmemory_clients: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Serialize)]
struct Report {
    format: &'static str,
    version: u32,
    workload: Workload,
    result: Outcome,
    resets: u64,
    neighbours: BTreeMap<Neighbour, Activity>,
    defences: BTreeMap<&'static str, u64>,
    bystander_worst_us: Waits,
    memory: Memory,
    before: Usage,
    samples: Vec<Usage>,
    after: Usage,
    failures: Vec<String>,
}

/// What was seen while the soak ran.
struct Observed {
    outcome: Outcome,
    neighbours: BTreeMap<Neighbour, Activity>,
    samples: Vec<Usage>,
}

pub fn soak(args: &SoakArgs) -> Result<Verdict> {
    let settings = [&["--maxmemory-clients", &args.maxmemory_clients][..], &OUTPUT_LIMIT].concat();
    let target = args.target.open(Via::Subscribe, &settings)?;
    let report = target.explain(measure(args, &target))?;
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        describe(&mut out, &report)?;
    }
    Ok(if report.failures.is_empty() { Verdict::Passed } else { Verdict::Failed })
}

fn measure(args: &SoakArgs, target: &Target) -> Result<Report> {
    let endpoint = &target.endpoint;
    ensure!(endpoint.kind != Kind::Nats, "the soak is for RESP servers");
    let server =
        target.process.context("the soak watches the server's process: pass --pid with --address")?;
    let workload = Workload { rate: Some(args.rate), ..WORKLOAD };
    let start = Instant::now();
    let before = Usage::of(server, start)?;
    // A user may be allowed to publish and subscribe, and nothing else.
    let cap = endpoint.connect()?.call(&["CONFIG", "GET", "maxmemory-clients"]).ok();
    let cap_bytes = cap.and_then(|cap| cap.parse().ok()).filter(|&cap| cap > 0);
    let patient = Endpoint { patience: 3 * endpoint.patience, ..endpoint.clone() };
    let (Observed { outcome, neighbours, samples }, waits) =
        bystander::watch(&patient, || observe(args, target, &workload, server, start))?;
    let defences = defences(endpoint)?;
    let deadline = Instant::now() + endpoint.patience;
    while server.descriptors() > Some(before.descriptors) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(100));
    }
    let after = Usage::of(server, start)?;

    let most_descriptors = samples.iter().map(|usage| usage.descriptors).max().unwrap_or(0);
    let peak_rss_bytes = server.peak_rss_bytes().context("cannot read the server's entry in /proc")?;
    let connections = most_descriptors.saturating_sub(before.descriptors);
    let memory = Memory::new(peak_rss_bytes, cap_bytes, before.rss_bytes, connections);

    let mut failures =
        usage::growth(&samples, neighbours.keys().map(|kind| kind.passing_connections()).sum());
    if after.descriptors > before.descriptors {
        let open = after.descriptors - before.descriptors;
        failures.push(format!("{open} descriptors stay open after the clients have gone"));
    }
    if outcome.unsent > 0 {
        failures.push(format!("the server fell behind by {} messages", outcome.unsent));
    }
    failures.extend(outcome.faults.any().then(|| format!("healthy subscribers: {}", outcome.faults)));
    failures.extend(reach::failures(waits, memory));
    Ok(Report {
        format: "fanwire-loadgen/soak",
        version: FORMAT_VERSION,
        workload,
        result: outcome,
        resets: neighbours.get(&Neighbour::Resets).map_or(0, |activity| activity.count),
        neighbours,
        defences,
        bystander_worst_us: waits,
        memory,
        before,
        samples,
        after,
        failures,
    })
}

fn observe(
    args: &SoakArgs,
    target: &Target,
    workload: &Workload,
    server: Process,
    start: Instant,
) -> Result<Observed> {
    let (length, threads) = (Length::Time(args.duration), target.client_threads);
    let options = Options { warmup: Duration::ZERO, length, threads, verify: Verify::All };
    let stop = &Stop::default();
    let setup = &Setup {
        // Costly work takes its turn, and so may wait far longer than a healthy client.
        endpoint: &Endpoint { patience: 6 * target.endpoint.patience, ..target.endpoint.clone() },
        stop,
        // Each third of the run has both policies, so that the thirds can be compared.
        lifetime: STUCK_LIFETIME.min(args.duration / 6),
        switches_policy: target.is_own(),
    };
    let chosen = |kind: &&Neighbour| args.neighbours.is_empty() || args.neighbours.contains(kind);
    thread::scope(|scope| {
        let kinds = Neighbour::value_variants().iter().filter(chosen);
        let running: Vec<_> = kinds.map(|&kind| (kind, scope.spawn(move || kind.run(setup)))).collect();
        let watcher = scope.spawn(|| usage::watch(server, start, args.duration, stop));
        let outcome = engine::run(&target.endpoint, workload, options, &[server]);
        stop.stop();
        let outcome = outcome?;
        let mut neighbours = BTreeMap::new();
        for (kind, thread) in running {
            let activity = engine::join(thread).with_context(|| format!("the {} failed", kind.name()))?;
            neighbours.insert(kind, activity);
        }
        Ok(Observed { outcome, neighbours, samples: engine::join(watcher)? })
    })
}

/// Those of [`DEFENCES`] that the server shows.
fn defences(endpoint: &Endpoint) -> Result<BTreeMap<&'static str, u64>> {
    let mut session = endpoint.connect()?;
    let mut count = |field| session.info(&[field]).ok()??.parse().ok();
    Ok(DEFENCES.into_iter().filter_map(|field| Some((field, count(field)?))).collect())
}

fn describe(out: &mut impl Write, report: &Report) -> Result<()> {
    run::describe(out, &report.workload, &report.result, Some(report.memory.peak_rss_bytes))?;
    let mut row = |label: &str, text: String| writeln!(out, "{label:<12}{text}");
    for (kind, Activity { count, refused }) in &report.neighbours {
        row(&kind.name(), format!("{count} {}, {refused} refusals", kind.unit()))?;
    }
    report.defences.iter().try_for_each(|(field, count)| row("INFO", format!("{field}: {count}")))?;
    let Waits { ping, subscribe, publish } = report.bystander_worst_us;
    let [ping, subscribe, publish] = [ping, subscribe, publish].map(units::micros);
    row("bystanders", format!("worst PING {ping}, SUBSCRIBE {subscribe}, PUBLISH {publish}"))?;
    row("memory", report.memory.to_string())?;
    row("before", report.before.to_string())?;
    row("after", report.after.to_string())?;
    report.failures.iter().try_for_each(|failure| row("FAILED", failure.clone()))?;
    if report.failures.is_empty() {
        row("passed", "nothing lost; RSS and descriptors are flat; bystanders were not held up".to_owned())?;
    }
    Ok(())
}
