//! `soak`: a long run among badly behaved clients, in which the server must lose nothing and not grow.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use crate::client::{Endpoint, Session};
use crate::engine::{self, Length, Options, Verify};
use crate::host::Process;
use crate::target::{TargetArgs, positive_duration};
use crate::workload::{Resp, Workload};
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
const TICK: Duration = Duration::from_millis(100);
/// Subscribers that join on one tick and reset their sockets on the next.
const RESETS_PER_TICK: usize = 10;
/// Stuck subscribers at any time. The oldest is replaced again and again.
const STUCK: u32 = 30;
/// Long enough at the default rate for the server to close a stuck subscriber itself.
const STUCK_LIFETIME: Duration = Duration::from_secs(30);
const SAMPLES: u32 = 60;
/// RSS is flat if it grows by no more than this share plus this many bytes.
const RSS_SLACK: (f64, f64) = (0.1, 8e6);
/// The connections that may or may not be open at the instant of a sample.
const DESCRIPTOR_SLACK: f64 = (2 * RESETS_PER_TICK) as f64;

#[derive(Args)]
pub struct SoakArgs {
    /// How long to run
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = positive_duration)]
    duration: Duration,
    /// Messages a second, each 1 KiB and to 50 healthy subscribers
    #[arg(long, default_value_t = 2_000, value_parser = clap::value_parser!(u64).range(1..))]
    rate: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Clone, Copy, Serialize)]
struct Usage {
    seconds: f64,
    rss_bytes: u64,
    descriptors: u64,
}

impl Usage {
    fn of(server: Process, start: Instant) -> Result<Self> {
        let (rss_bytes, descriptors) = server
            .rss_bytes()
            .zip(server.descriptors())
            .context("cannot read the server's entry in /proc")?;
        Ok(Self { seconds: start.elapsed().as_secs_f64(), rss_bytes, descriptors })
    }
}

pub fn soak(args: &SoakArgs) -> Result<Verdict> {
    let target = args.target.open()?;
    let endpoint = &target.endpoint;
    ensure!(!endpoint.nats, "the soak is for RESP servers");
    let server =
        target.process.context("the soak watches the server's process: pass --pid with --address")?;
    let workload = Workload { rate: Some(args.rate), ..WORKLOAD };
    let (length, threads) = (Length::Time(args.duration), target.client_threads);
    let options = Options { warmup: Duration::ZERO, length, threads, verify: Verify::All };

    let start = Instant::now();
    let before = Usage::of(server, start)?;
    let (outcome, resets, samples) = target.explain(thread::scope(|scope| {
        let ((stop_disturbing, disturbing), (stop_watching, watching)) = (channel(), channel());
        let disturber = scope.spawn(|| disturb(endpoint, args.duration, disturbing));
        let watcher = scope.spawn(|| watch(server, start, args.duration, watching));
        let outcome = engine::run(endpoint, &workload, options, &[server]);
        drop((stop_disturbing, stop_watching));
        Ok((outcome?, engine::join(disturber)?, engine::join(watcher)?))
    }))?;
    let deadline = Instant::now() + endpoint.patience;
    while server.descriptors() > Some(before.descriptors) && Instant::now() < deadline {
        thread::sleep(TICK);
    }
    let after = Usage::of(server, start)?;

    let mut failures = growth(&samples);
    if after.descriptors > before.descriptors {
        failures.push(format!(
            "{} descriptors stay open after the clients have gone",
            after.descriptors - before.descriptors
        ));
    }
    if outcome.unsent > 0 {
        failures.push(format!("the server fell behind by {} messages", outcome.unsent));
    }
    failures.extend(outcome.faults.any().then(|| format!("healthy subscribers: {}", outcome.faults)));

    let mut out = std::io::stdout().lock();
    if args.json {
        let document = serde_json::json!({
            "format": "fanwire-loadgen/soak", "version": FORMAT_VERSION, "workload": workload, "result": outcome,
            "resets": resets, "before": before, "samples": samples, "after": after, "failures": failures,
        });
        writeln!(out, "{document:#}")?;
    } else {
        run::describe(&mut out, &workload, &outcome, server.peak_rss_bytes())?;
        writeln!(out, "{:<12}{resets}\n{:<12}{before}\n{:<12}{after}", "resets", "before", "after")?;
        failures.iter().try_for_each(|failure| writeln!(out, "{:<12}{failure}", "FAILED"))?;
        if failures.is_empty() {
            writeln!(out, "{:<12}nothing lost; RSS and descriptors are flat", "passed")?;
        }
    }
    Ok(if failures.is_empty() { Verdict::Passed } else { Verdict::Failed })
}

impl std::fmt::Display for Usage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "RSS {}, {} descriptors", units::bytes(self.rss_bytes as f64), self.descriptors)
    }
}

/// Waits for `interval`. Returns false at once when the sender of `stop` is dropped.
fn pause(stop: &Receiver<()>, interval: Duration) -> bool {
    stop.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
}

/// Keeps subscribers getting stuck and resetting. Returns how many connections it reset.
fn disturb(endpoint: &Endpoint, duration: Duration, stop: Receiver<()>) -> Result<u64> {
    let join = || -> Result<Session> {
        let mut session = endpoint.connect()?;
        session.request_all(
            (0..CHANNELS).map(|channel| engine::subscription(endpoint.dialect(), channel, false)),
        )?;
        session.settle().context("a subscriber could not join")?;
        Ok(session)
    };
    // The number of stuck subscribers must be steady well before the first third of the run is over.
    let stuck_interval = STUCK_LIFETIME.min(duration / 5) / STUCK;
    let (start, mut stuck_joined, mut resets) = (Instant::now(), 0, 0);
    let (mut stuck, mut brief) = (VecDeque::new(), Vec::new());
    while pause(&stop, TICK) {
        resets += brief.drain(..).count() as u64;
        for _ in 0..RESETS_PER_TICK {
            brief.push(join()?);
        }
        for _ in 0..STUCK {
            if stuck_interval * stuck_joined <= start.elapsed() {
                stuck_joined += 1;
                stuck.push_back(join()?);
                resets += stuck.drain(..stuck.len().saturating_sub(STUCK as usize)).count() as u64;
            }
        }
    }
    Ok(resets)
}

fn watch(server: Process, start: Instant, duration: Duration, stop: Receiver<()>) -> Result<Vec<Usage>> {
    let mut samples = Vec::new();
    while samples.len() < SAMPLES as usize && pause(&stop, duration / SAMPLES) {
        let usage = Usage::of(server, start)?;
        eprintln!("{:>7.1} s  {usage}", usage.seconds);
        samples.push(usage);
    }
    Ok(samples)
}

/// Compares the medians of the last third of the samples and the middle third. The first is warm-up.
fn growth(samples: &[Usage]) -> Vec<String> {
    let third = samples.len() / 3;
    if third == 0 {
        return vec!["the run ended before it could show whether the server grows".to_owned()];
    }
    let medians = |field: fn(&Usage) -> u64| {
        [&samples[third..2 * third], &samples[samples.len() - third..]].map(|part| {
            let mut values: Vec<u64> = part.iter().map(field).collect();
            *values.select_nth_unstable(third / 2).1 as f64
        })
    };
    let mut failures = Vec::new();
    let [middle, last] = medians(|usage| usage.rss_bytes);
    if last > middle * (1.0 + RSS_SLACK.0) + RSS_SLACK.1 {
        failures.push(format!("RSS grew from {} to {}", units::bytes(middle), units::bytes(last)));
    }
    let [middle, last] = medians(|usage| usage.descriptors);
    if last > middle + DESCRIPTOR_SLACK {
        failures.push(format!("descriptors grew from {middle} to {last}"));
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failures(usage: fn(u64) -> (u64, u64)) -> Vec<String> {
        let sample =
            |(megabytes, descriptors)| Usage { seconds: 0.0, rss_bytes: megabytes * 1_000_000, descriptors };
        growth(&(0..60).map(usage).map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn a_warm_up_and_a_sawtooth_are_flat() {
        assert_eq!(failures(|time| (time.min(15) * 4 + time % 5 * 10, 250 + time % 10)), [""; 0]);
    }

    #[test]
    fn leaks_are_not() {
        assert_eq!(failures(|time| (50 + time, 250)), ["RSS grew from 80.0 MB to 100 MB"]);
        assert_eq!(failures(|time| (50, 250 + 2 * time)), ["descriptors grew from 310 to 350"]);
    }
}
