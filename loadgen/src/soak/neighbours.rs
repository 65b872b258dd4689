//! The badly behaved clients of a soak. Each kind has a thread, and repeats a round of its own.
//!
//! The server may refuse or close any of them. Only what the other clients suffer is judged.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use super::CHANNELS;
use super::stop::Stop;
use crate::client::{Connection, Endpoint, Refusal, Scratch, Session, command};
use crate::engine;
use crate::storm::{self, Storm};

const TICK: Duration = Duration::from_millis(100);
const REST: Duration = Duration::from_secs(1);
/// Subscribers that join on one tick and reset their sockets on the next.
const RESETS_PER_TICK: usize = 10;
/// Stuck subscribers of the healthy ones' channels. The oldest is replaced again and again.
const STUCK: u32 = 30;

const ONE_SHOT_READERS: usize = 20;
const ONE_SHOTS_AT_ONCE: usize = 8;
const ONE_SHOT_WAVES: usize = 12;
const ONE_SHOT_BYTES: usize = 100_000;

const STORM_CLIENTS: usize = 100;
const STORM_NAMES: usize = 1_000;

/// Patterns that a publish under their prefix has to try one by one.
const COSTLY_PATTERNS: usize = 10_000;
const COSTLY_CLIENTS: usize = 3;

const INTERLEAVED_SUBSCRIBERS: usize = 512;
const INTERLEAVED_CHANNELS: usize = 32;
/// The stuck subscribers of one lifetime are sent 160 MB, which is well over the default cap.
const INTERLEAVED_BATCHES: u32 = 320;
const INTERLEAVED_BATCH: usize = 1_984;
const INTERLEAVED_BYTES: usize = 256;
const POLICIES: [&str; 2] = ["disconnect", "drop-oldest"];
const LOSS_CHANNEL: &str = "__fanwire__:lost";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Neighbour {
    /// Subscribers that reset their sockets, and some that never read
    Resets,
    /// Publishers that connect, publish and close
    OneShots,
    /// Many clients that subscribe to many names at once
    Storms,
    /// Publishes and listings that meet costly patterns
    Patterns,
    /// Stuck subscribers of interleaved channels, under both policies
    Backlogs,
}

/// What a kind of neighbour has done.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Activity {
    /// In the kind's own [`Neighbour::unit`].
    pub count: u64,
    /// Requests that got an error, and connections that were closed in the middle of one.
    pub refused: u64,
}

pub struct Setup<'a> {
    pub endpoint: &'a Endpoint,
    pub stop: &'a Stop,
    /// How long a stuck subscriber stays.
    pub lifetime: Duration,
    /// False for a server that the soak did not start, whose settings stay as they are.
    pub switches_policy: bool,
}

impl Neighbour {
    pub fn name(self) -> String {
        self.to_possible_value().map_or(String::new(), |value| value.get_name().to_owned())
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Resets => "connections reset",
            Self::OneShots => "publishers",
            Self::Storms => "subscriptions",
            Self::Patterns => "costly requests",
            Self::Backlogs => "messages to stuck subscribers",
        }
    }

    /// Its connections that may or may not be open at any one instant.
    pub fn passing_connections(self) -> usize {
        match self {
            Self::Resets => 2 * RESETS_PER_TICK,
            Self::OneShots => ONE_SHOT_READERS + ONE_SHOTS_AT_ONCE,
            Self::Storms => STORM_CLIENTS,
            Self::Patterns => 1 + COSTLY_CLIENTS,
            Self::Backlogs => INTERLEAVED_SUBSCRIBERS,
        }
    }

    /// Runs until the soak is over.
    pub fn run(self, setup: &Setup) -> Result<Activity> {
        let mut activity = Activity::default();
        match self {
            Self::Resets => setup.resets(&mut activity)?,
            Self::OneShots => setup.repeat(&mut activity, Setup::one_shots)?,
            Self::Storms => setup.repeat(&mut activity, Setup::storm)?,
            Self::Patterns => setup.repeat(&mut activity, Setup::costly_patterns)?,
            Self::Backlogs => setup.backlogs(&mut activity)?,
        }
        Ok(activity)
    }
}

impl Activity {
    /// Counts a refusal or a close, and passes any other error on.
    fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let closed = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
            )
        };
        match result {
            Err(error) if error.is::<Refusal>() || error.downcast_ref().is_some_and(closed) => {
                self.refused += 1;
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

fn start_subscribing(endpoint: &Endpoint, channels: impl IntoIterator<Item = String>) -> Result<Session> {
    let mut session = endpoint.connect()?;
    session.request_all(channels.into_iter().map(|name| endpoint.dialect().subscribe(&name, "", false)))?;
    Ok(session)
}

fn subscribe(endpoint: &Endpoint, channels: impl IntoIterator<Item = String>) -> Result<Session> {
    let mut session = start_subscribing(endpoint, channels)?;
    session.settle()?;
    Ok(session)
}

impl Setup<'_> {
    fn repeat(&self, activity: &mut Activity, round: fn(&Self, &mut Activity) -> Result<()>) -> Result<()> {
        loop {
            let result = round(self, activity);
            activity.tolerate(result)?;
            if !self.stop.pause(REST) {
                return Ok(());
            }
        }
    }

    fn resets(&self, activity: &mut Activity) -> Result<()> {
        let join = || subscribe(self.endpoint, (0..CHANNELS).map(engine::channel));
        let (start, mut stuck_joined) = (Instant::now(), 0);
        let mut stuck = VecDeque::new();
        loop {
            let mut brief = Vec::new();
            for _ in 0..RESETS_PER_TICK {
                brief.extend(activity.tolerate(join())?);
            }
            activity.count += brief.len() as u64;
            for _ in 0..STUCK {
                if self.lifetime / STUCK * stuck_joined > start.elapsed() || self.stop.is_stopped() {
                    break;
                }
                stuck_joined += 1;
                stuck.extend(activity.tolerate(join())?);
                activity.count += stuck.drain(..stuck.len().saturating_sub(STUCK as usize)).count() as u64;
            }
            if !self.stop.pause(TICK) {
                return Ok(());
            }
        }
    }

    /// Like the pages of a web site, which have a connection for one request.
    fn one_shots(&self, activity: &mut Activity) -> Result<()> {
        let reader = |_| -> Result<Connection> {
            let connection = subscribe(self.endpoint, ["pages".to_owned()])?.into_connection()?;
            connection.set_nonblocking()?;
            Ok(connection)
        };
        let mut readers: Vec<Connection> = (0..ONE_SHOT_READERS).map(reader).collect::<Result<_>>()?;
        let (endpoint, payload) = (self.endpoint.for_publishers(), "x".repeat(ONE_SHOT_BYTES));
        let publish = |_| -> Result<Session> {
            let mut session = endpoint.connect()?;
            session.ask(&["PUBLISH", "pages", &payload])?;
            Ok(session)
        };
        let mut scratch = Scratch::default();
        for _ in 0..ONE_SHOT_WAVES {
            for mut session in (0..ONE_SHOTS_AT_ONCE).map(publish).collect::<Result<Vec<_>>>()? {
                session.reply()?;
                activity.count += 1;
            }
            readers.iter_mut().try_for_each(|reader| reader.discard(&mut scratch, &mut 0))?;
        }
        Ok(())
    }

    /// Like the services that come back after a restart. They stay for a while, and leave together.
    fn storm(&self, activity: &mut Activity) -> Result<()> {
        let mut sessions = Storm::prepare(self.endpoint, STORM_CLIENTS, STORM_NAMES)?.start()?;
        for session in &mut sessions {
            let confirmed = activity.tolerate(storm::confirm(session, STORM_NAMES))?;
            activity.count += confirmed.map_or(0, |()| STORM_NAMES as u64);
        }
        self.stop.pause(REST);
        Ok(())
    }

    /// All of these patterns have a prefix, so that the publishes of others need not try them.
    fn costly_patterns(&self, activity: &mut Activity) -> Result<()> {
        // Against this name, the long pattern takes some 16 million steps to fail.
        let (name, long) =
            (format!("costly.{}", "a".repeat(10_000)), format!("costly.*{}b*", "[a]?".repeat(1_000)));
        let patterns =
            (0..COSTLY_PATTERNS).map(|number| format!("costly.many.*[x]{number}*")).chain([long.clone()]);
        let mut holder = subscribe(self.endpoint, [name.clone()])?;
        holder.request_all(patterns.map(|pattern| self.endpoint.dialect().subscribe(&pattern, "", true)))?;
        holder.settle()?;

        let publish = |channel: &str| command(&[b"PUBLISH", channel.as_bytes(), b"x"]);
        let requests: [Vec<Vec<u8>>; COSTLY_CLIENTS] = [
            vec![publish("costly.many.unheard"); 50],
            vec![command(&[b"MULTI"]), command(&[b"PING"]), publish(&name), command(&[b"EXEC"])],
            vec![publish(&name), command(&[b"PUBSUB", b"CHANNELS", long.as_bytes()])],
        ];
        let mut sessions = Vec::new();
        for requests in requests {
            activity.count += requests.len() as u64;
            let mut session = self.endpoint.for_publishers().connect()?;
            session.request_all(requests)?;
            sessions.push(session);
        }
        sessions.iter_mut().try_for_each(|session| activity.tolerate(session.settle()).map(drop))
    }

    fn backlogs(&self, activity: &mut Activity) -> Result<()> {
        for policy in POLICIES.iter().cycle() {
            if self.switches_policy {
                self.endpoint.connect()?.call(&["CONFIG", "SET", "slow-subscriber-policy", policy])?;
            }
            let result = self.feed_stuck_subscribers(activity);
            activity.tolerate(result)?;
            if self.stop.is_stopped() {
                break;
            }
        }
        Ok(())
    }

    /// Every other message goes to the first channel, whose subscribers reach their own limit early. The
    /// other channels take turns, and reach the cap together.
    fn feed_stuck_subscribers(&self, activity: &mut Activity) -> Result<()> {
        let start = Instant::now();
        let channel = |number: usize| format!("backlog.{}", number % INTERLEAVED_CHANNELS);
        let narrow = Endpoint { narrow: true, ..self.endpoint.clone() };
        let join = |number| start_subscribing(&narrow, [LOSS_CHANNEL.to_owned(), channel(number)]);
        let mut stuck: Vec<Session> = (0..INTERLEAVED_SUBSCRIBERS).map(join).collect::<Result<_>>()?;
        stuck.iter_mut().try_for_each(|session| activity.tolerate(session.settle()).map(drop))?;

        let publish = |number: usize| {
            let channel = channel(if number.is_multiple_of(2) { 0 } else { number / 2 });
            self.endpoint.dialect().publish(&channel, &[b'x'; INTERLEAVED_BYTES])
        };
        let batch: Vec<u8> = (0..INTERLEAVED_BATCH).flat_map(publish).collect();
        let mut publisher = self.endpoint.for_publishers().connect()?;
        publisher.settle()?;
        for number in 1..=INTERLEAVED_BATCHES {
            publisher.send(&batch)?;
            (0..INTERLEAVED_BATCH).try_for_each(|_| publisher.reply().map(drop))?;
            activity.count += INTERLEAVED_BATCH as u64;
            let pause = (self.lifetime * number / INTERLEAVED_BATCHES).saturating_sub(start.elapsed());
            if !self.stop.pause(pause) || start.elapsed() >= self.lifetime {
                break;
            }
        }
        Ok(())
    }
}
