//! Connects the subscribers of a run, and decides which of them are parsed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result};

use super::Verify;
use super::checker::Checker;
use super::entries::Entries;
use super::frame::{self, Template};
use super::pushed::{Form, Pushed};
use super::subscriber::{Decoder, Subscriber};
use super::tally::Tally;
use crate::client::{Connection, Dialect, Endpoint, Session, web};
use crate::kind::Kind;
use crate::workload::{Resp, Via, Workload};

const SAMPLE_EVERY: usize = 16;
/// Up to this many deliveries a second, parsing all of them costs little beside receiving them.
const PARSE_ALL_RATE_MAX: f64 = 2.5e6;
/// Connections opened before their replies are awaited: fewer than any server's listen backlog.
const CONNECT_BATCH: usize = 100;

enum Joining {
    Session(Session),
    Web(Connection),
}

/// Connects a subscriber for each hand of channels.
pub fn subscribe_all(
    endpoint: &Endpoint,
    workload: &Workload,
    hands: &[Vec<u32>],
) -> Result<Vec<Connection>> {
    let start = |index: usize, hand: &[u32]| -> Result<Joining> {
        if workload.via.is_web() {
            let target = frame::web_subscription(hand, workload.patterns);
            return Ok(Joining::Web(web::request(endpoint, workload.via, &target)?));
        }
        let dialect = dialect_of(endpoint, workload, index);
        let mut session = endpoint.connect_as(dialect)?;
        match workload.via {
            Via::Xread => session.request_all([dialect.ping().to_vec()])?,
            _ => session.request_all(
                hand.iter().map(|&channel| frame::subscription(dialect, channel, workload.patterns)),
            )?,
        }
        Ok(Joining::Session(session))
    };
    let finish = |joining| match joining {
        Joining::Session(session) => session.into_connection(),
        Joining::Web(mut connection) => {
            web::await_ready(&mut connection, endpoint.kind, workload.via).map(|()| connection)
        }
    };
    let mut connections = Vec::with_capacity(hands.len());
    for batch in hands.chunks(CONNECT_BATCH) {
        let started = (connections.len()..).zip(batch).map(|(index, hand)| start(index, hand));
        for joining in started.collect::<Result<Vec<_>>>()? {
            let number = connections.len() + 1;
            connections.push(finish(joining).with_context(|| format!("subscriber {number} failed"))?);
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

pub struct Audience<'a> {
    endpoint: &'a Endpoint,
    workload: &'a Workload,
    /// For the endpoint's own dialect, and for RESP3.
    forms: [Form; 2],
    parse_every: usize,
}

impl<'a> Audience<'a> {
    pub fn new(endpoint: &'a Endpoint, workload: &'a Workload, verify: Verify) -> Self {
        let form = |dialect| Form {
            via: workload.via,
            dialect,
            template: Template::delivery(endpoint.kind, dialect, workload),
        };
        let light = workload.rate.is_some_and(|rate| rate as f64 * workload.fan_out() <= PARSE_ALL_RATE_MAX);
        // NATS puts pings among the messages and Nchan ids, so there a byte count says nothing.
        let countable = match workload.via {
            Via::Subscribe | Via::Websocket => endpoint.kind != Kind::Nats,
            Via::Events => endpoint.kind != Kind::Nchan,
            Via::Xread => workload.publishers == 1 && endpoint.tls.is_none(),
        };
        let sampled = countable && (verify == Verify::Sample || (verify == Verify::Auto && !light));
        let parse_every = if sampled { SAMPLE_EVERY } else { 1 };
        Self { endpoint, workload, forms: [endpoint.dialect(), Dialect::Resp3].map(form), parse_every }
    }

    pub fn parsed_subscribers(&self) -> usize {
        self.workload.subscribers.div_ceil(self.parse_every)
    }

    /// The size of a delivery, if all have the same.
    pub fn frame_bytes(&self) -> Option<usize> {
        (self.workload.via != Via::Xread).then(|| self.forms[0].template.frame_bytes())
    }

    pub fn connect(&self, hands: Vec<Vec<u32>>) -> Result<Vec<Subscriber<'_>>> {
        let Self { endpoint, workload, .. } = *self;
        let cursors =
            if workload.via == Via::Xread { newest_ids(endpoint, &hands)? } else { BTreeMap::new() };
        let connections = subscribe_all(endpoint, workload, &hands)?;
        let subscriber = |(index, (connection, hand)): (usize, (Connection, Vec<u32>))| {
            let form = &self.forms[usize::from(dialect_of(endpoint, workload, index) == Dialect::Resp3)];
            let parsed = index % self.parse_every == 0;
            let decoder = match workload.via {
                Via::Xread => {
                    Decoder::Entries(Entries::new(&form.template, hand[0], &cursors[&hand[0]], !parsed))
                }
                _ => Decoder::Pushed(Pushed::new(form)),
            };
            let checked = parsed || workload.via == Via::Xread;
            let checker = checked.then(|| Checker::new(workload.held, workload.publishers));
            Subscriber { connection, decoder, tally: Tally::new(hand, checker) }
        };
        Ok(connections.into_iter().zip(hands).enumerate().map(subscriber).collect())
    }
}

/// Where the readers of each stream start, since a running server may hold the entries of an earlier run.
fn newest_ids(endpoint: &Endpoint, hands: &[Vec<u32>]) -> Result<BTreeMap<u32, String>> {
    let (mut session, mut ids) = (endpoint.connect()?, BTreeMap::new());
    for &channel in hands.iter().flatten() {
        if let Entry::Vacant(entry) = ids.entry(channel) {
            entry.insert(session.newest_id(&frame::channel(channel))?);
        }
    }
    Ok(ids)
}
