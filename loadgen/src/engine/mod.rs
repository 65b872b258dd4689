//! Runs one workload against one server.
//!
//! The client must cost far less than the server. Every frame of a run has the same size, so a
//! subscriber's byte count says exactly how many messages it has received. Most subscribers only count,
//! and a sample is parsed for order, duplicates and latency. The calling thread publishes and reads its
//! share of the subscribers; further threads only read.

mod alarm;
mod burst;
mod checker;
mod churn;
mod frame;
mod outcome;
mod progress;
mod publishers;
mod reader;
mod subscriber;

use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use mio::{Poll, Token, Waker};

use self::alarm::Alarm;
pub use self::burst::Length;
use self::burst::{Burst, Driver};
use self::checker::Checker;
pub use self::checker::Faults;
use self::churn::Churn;
pub use self::frame::{STAMP_BYTES, Template, channel, subscription};
pub use self::outcome::{CLIENT_BUSY_MAX, Latency, Outcome};
use self::progress::Progress;
use self::publishers::Publishers;
use self::reader::Reader;
use self::subscriber::Subscriber;
use crate::client::{Connection, Dialect, Endpoint};
use crate::host::{self, Process};
use crate::workload::{Resp, Workload};

/// The longest that a thread sleeps before it looks at the clock and the flags.
const TICK: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: usize = 16;
/// Up to this many deliveries a second, parsing all of them costs little beside receiving them.
const PARSE_ALL_RATE_MAX: f64 = 2.5e6;
/// Connections opened before their replies are awaited: fewer than any server's listen backlog.
const CONNECT_BATCH: usize = 100;
/// Every run deals the same channels and publishes in the same order.
const SEED: u64 = 0x6661_6e77;
const WAKER: Token = Token(usize::MAX - 1);
const ALARM: Token = Token(usize::MAX - 2);

/// Which subscribers are parsed, beyond having their bytes counted.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Verify {
    /// All at a fixed rate of up to 2.5 million deliveries a second, otherwise a sample.
    Auto,
    /// Every 16th.
    Sample,
    All,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub warmup: Duration,
    pub length: Length,
    pub threads: usize,
    pub verify: Verify,
}

pub fn empty_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, 3_600_000_000_000, 3).expect("an hour in nanoseconds is a valid bound")
}

/// Connects a subscriber for each hand of channels.
pub fn subscribe_all(
    endpoint: &Endpoint,
    workload: &Workload,
    hands: &[Vec<u32>],
) -> Result<Vec<Connection>> {
    let mut connections = Vec::with_capacity(hands.len());
    for batch in hands.chunks(CONNECT_BATCH) {
        let mut sessions = Vec::with_capacity(batch.len());
        for hand in batch {
            let dialect = dialect_of(endpoint, workload, connections.len() + sessions.len());
            let mut session = endpoint.connect_as(dialect)?;
            session
                .request_all(hand.iter().map(|&channel| subscription(dialect, channel, workload.patterns)))?;
            sessions.push(session);
        }
        for session in sessions {
            let number = connections.len() + 1;
            connections
                .push(session.into_connection().with_context(|| format!("subscriber {number} failed"))?);
        }
    }
    Ok(connections)
}

fn dialect_of(endpoint: &Endpoint, workload: &Workload, subscriber: usize) -> Dialect {
    match workload.resp {
        Resp::Three => Dialect::Resp3,
        // Neighbours differ, and so do neighbours in the sample.
        Resp::Mixed if (subscriber + subscriber / SAMPLE_EVERY) % 2 == 1 => Dialect::Resp3,
        Resp::Two | Resp::Mixed => endpoint.dialect(),
    }
}

fn parse_every(endpoint: &Endpoint, workload: &Workload, verify: Verify) -> usize {
    let light = workload.rate.is_some_and(|rate| rate as f64 * workload.fan_out() <= PARSE_ALL_RATE_MAX);
    // A NATS server puts pings among the messages, so there a byte count says nothing.
    if endpoint.nats || verify == Verify::All || (verify == Verify::Auto && light) { 1 } else { SAMPLE_EVERY }
}

/// Runs `workload`. The CPU time of `servers` is charged to its deliveries.
pub fn run(
    endpoint: &Endpoint,
    workload: &Workload,
    options: Options,
    servers: &[Process],
) -> Result<Outcome> {
    workload.validate()?;
    ensure!(!endpoint.nats || workload.resp == Resp::Two, "--resp does not apply to NATS");
    host::reserve_files(workload.subscribers + workload.stuck + workload.publishers)?;

    let mut random = fastrand::Rng::with_seed(SEED);
    let hands = workload.deal(workload.subscribers, &mut random);
    let mut fan_outs = vec![0; workload.channels];
    hands.iter().flatten().for_each(|&channel| fan_outs[channel as usize] += 1);
    let _stuck = subscribe_all(endpoint, workload, &workload.deal(workload.stuck, &mut random))?;
    let connections = subscribe_all(endpoint, workload, &hands)?;

    let templates = [endpoint.dialect(), Dialect::Resp3].map(|dialect| Template::delivery(dialect, workload));
    let parse_every = parse_every(endpoint, workload, options.verify);
    let threads = options.threads.clamp(1, workload.subscribers.max(1));
    let mut subscribers =
        connections.into_iter().zip(hands).enumerate().map(|(index, (connection, hand))| {
            let dialect = dialect_of(endpoint, workload, index);
            let checker =
                (index % parse_every == 0).then(|| Checker::new(workload.held, workload.publishers));
            Subscriber::new(
                connection,
                dialect,
                &templates[usize::from(dialect == Dialect::Resp3)],
                hand,
                checker,
            )
        });
    let mut share = || subscribers.by_ref().take(workload.subscribers.div_ceil(threads)).collect();

    let poll = Poll::new()?;
    let progress = &Progress::new(Waker::new(poll.registry(), WAKER)?);
    let mut driver = Driver {
        alarm: Alarm::new(poll.registry(), ALARM)?,
        publishers: Publishers::connect(endpoint, workload, fan_outs, random, poll.registry())?,
        reader: Reader::new(poll, share(), progress)?,
        progress,
        rate: workload.rate,
        patience: endpoint.patience,
    };
    let mut readers: Vec<Reader> =
        (1..threads).map(|_| Reader::new(Poll::new()?, share(), progress)).collect::<Result<_, _>>()?;
    let churn = (workload.churn > 0).then(|| Churn::connect(endpoint, workload.churn)).transpose()?;

    let (measured, changes_per_second) = thread::scope(|scope| -> Result<_> {
        let reading: Vec<_> =
            readers.iter_mut().map(|reader| scope.spawn(|| reader.run_until_finished())).collect();
        let churning = churn.map(|churn| scope.spawn(|| churn.run(progress)));
        let measured = measure(&mut driver, options, threads, servers);
        progress.finish();
        reading.into_iter().try_for_each(join)?;
        Ok((measured?, churning.map(join).transpose()?))
    })?;

    let published = driver.publishers.published_by_channel();
    let (mut faults, mut histogram) = (Faults::default(), empty_histogram());
    for reader in readers.iter_mut().chain([&mut driver.reader]) {
        faults += reader.close(&published, endpoint.patience)?;
        histogram.add(&reader.latency)?;
    }
    let Measured { burst, client_busy, server_cpu } = measured;
    // Deliveries that come only after a stall must not pass for a clean run.
    ensure!(burst.complete || faults.any(), "the server delivered nothing for {:?}", endpoint.patience);
    let seconds = burst.elapsed.as_secs_f64().max(f64::MIN_POSITIVE);
    Ok(Outcome {
        seconds,
        published: burst.published,
        deliveries: burst.delivered,
        unsent: burst.unsent,
        messages_per_second: burst.published as f64 / seconds,
        deliveries_per_second: burst.delivered as f64 / seconds,
        latency_us: Latency::of(&histogram),
        faults,
        parsed_subscribers: workload.subscribers.div_ceil(parse_every),
        changes_per_second,
        client_threads: threads,
        client_busy,
        server_cpu_seconds: server_cpu.map(|cpu| cpu.as_secs_f64()),
        histogram,
    })
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Measured {
    burst: Burst,
    client_busy: f64,
    server_cpu: Option<Duration>,
}

fn measure(driver: &mut Driver, options: Options, threads: usize, servers: &[Process]) -> Result<Measured> {
    if !options.warmup.is_zero() {
        let burst = driver.burst(Length::Time(options.warmup))?;
        if !burst.complete {
            return Ok(Measured { burst, client_busy: 0.0, server_cpu: None });
        }
    }
    let (server_before, meter) = (Process::total_cpu(servers), host::BusyMeter::start());
    driver.progress.start_measuring();
    let burst = driver.burst(options.length)?;
    let server_cpu =
        Process::total_cpu(servers).zip(server_before).map(|(now, then)| now.saturating_sub(then));
    Ok(Measured { burst, client_busy: meter.busy(threads), server_cpu })
}
