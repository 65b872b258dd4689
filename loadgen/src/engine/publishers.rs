//! The publishers of a run, in a closed loop or on a schedule.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use mio::event::Event;
use mio::{Interest, Registry, Token};

use super::frame::{Stamp, Template};
use crate::client::{Connection, Dialect, Endpoint, Scratch};
use crate::workload::Workload;

/// Above every subscriber's token.
const FIRST_TOKEN: usize = usize::MAX / 2;
/// The most that a publisher which is behind its schedule encodes at once.
const CATCH_UP_BYTES: usize = 256 << 10;
const REPLY_BYTES_MAX: usize = 64 << 10;

struct Publisher {
    connection: Connection,
    partial_reply: Vec<u8>,
    unanswered: usize,
    latest_nanos: u64,
}

pub struct Publishers<'a> {
    workload: &'a Workload,
    dialect: Dialect,
    template: Template,
    publishers: Vec<Publisher>,
    /// Publishers whose last batch has been answered, in the order of their turns.
    idle: VecDeque<usize>,
    /// The next sequence number, by channel and then publisher.
    sequences: Vec<u64>,
    fan_outs: Vec<u32>,
    random: fastrand::Rng,
    pub published: u64,
    pub deliveries_due: u64,
    pub answers: u64,
    pub unanswered: usize,
}

impl<'a> Publishers<'a> {
    pub fn connect(
        endpoint: &Endpoint,
        workload: &'a Workload,
        fan_outs: Vec<u32>,
        random: fastrand::Rng,
        registry: &Registry,
    ) -> Result<Self> {
        let endpoint =
            Endpoint { address: endpoint.publish_address.unwrap_or(endpoint.address), ..endpoint.clone() };
        let connect = |index| -> Result<Publisher> {
            let connection = endpoint.connect()?.into_connection()?;
            connection.register(
                registry,
                Token(FIRST_TOKEN + index),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            Ok(Publisher { connection, partial_reply: Vec::new(), unanswered: 0, latest_nanos: 0 })
        };
        Ok(Self {
            workload,
            dialect: endpoint.dialect(),
            template: Template::publish(endpoint.dialect(), workload),
            publishers: (0..workload.publishers).map(connect).collect::<Result<_>>()?,
            idle: (0..workload.publishers).collect(),
            sequences: vec![0; workload.channels * workload.publishers],
            fan_outs,
            random,
            published: 0,
            deliveries_due: 0,
            answers: 0,
            unanswered: 0,
        })
    }

    pub fn published_by_channel(&self) -> Vec<u64> {
        self.sequences.chunks(self.publishers.len()).map(|counts| counts.iter().sum()).collect()
    }

    /// Sends a batch from each idle publisher while the window has room, and at most `allowance` messages.
    pub fn fill_window(&mut self, delivered: u64, mut allowance: u64, now: impl Fn() -> u64) -> Result<()> {
        let room = (self.workload.window - self.workload.pipeline) as f64 * self.workload.fan_out();
        while allowance > 0
            && self.deliveries_due.saturating_sub(delivered) as f64 <= room
            && let Some(index) = self.idle.pop_front()
        {
            let count = allowance.min(self.workload.pipeline as u64);
            allowance -= count;
            self.send(index, std::iter::repeat_n(now(), count as usize))?;
        }
        Ok(())
    }

    /// Sends up to `count` more messages, the publishers taking turns. `time_of` gives the scheduled time
    /// of each by its place among them. Returns false if a full socket holds the schedule up.
    pub fn send_scheduled(&mut self, count: u64, time_of: impl Fn(u64) -> u64) -> Result<bool> {
        let total = self.publishers.len();
        let count = count.min((total * (CATCH_UP_BYTES / self.template.frame_bytes()).max(1)) as u64);
        let first = self.published;
        let turns =
            (0..count.min(total as u64)).map(|place| (place, ((first + place) % total as u64) as usize));
        if turns.clone().any(|(_, index)| self.publishers[index].connection.has_unsent()) {
            return Ok(false);
        }
        for (place, index) in turns {
            self.send(index, (place..count).step_by(total).map(&time_of))?;
        }
        Ok(true)
    }

    fn send(&mut self, index: usize, times: impl Iterator<Item = u64>) -> Result<()> {
        let publisher = &mut self.publishers[index];
        let mut count = 0;
        publisher.connection.queue_with(|out| {
            for time in times {
                let channel = self.random.u32(..self.workload.channels as u32);
                let sequence = &mut self.sequences[channel as usize * self.workload.publishers + index];
                publisher.latest_nanos = time.max(publisher.latest_nanos + 1);
                let stamp = Stamp {
                    scheduled_nanos: publisher.latest_nanos,
                    publisher: index as u16,
                    sequence: *sequence,
                };
                self.template.write(out, channel, stamp);
                *sequence += 1;
                self.deliveries_due += u64::from(self.fan_outs[channel as usize]);
                count += 1;
            }
            if self.dialect == Dialect::Nats {
                out.extend_from_slice(Dialect::NATS_PING);
            }
        })?;
        let answers_due = if self.dialect == Dialect::Nats { 1 } else { count };
        publisher.unanswered += answers_due;
        self.unanswered += answers_due;
        self.published += count as u64;
        publisher.connection.flush().context("cannot publish")
    }

    /// Handles an event if it is a publisher's.
    pub fn handle(&mut self, event: &Event, scratch: &mut Scratch) -> Result<()> {
        let index = event.token().0.wrapping_sub(FIRST_TOKEN);
        let Some(publisher) = self.publishers.get_mut(index) else { return Ok(()) };
        if event.is_readable() {
            let received =
                publisher.connection.receive(scratch, |bytes| publisher.partial_reply.extend(bytes));
            let answers = publisher.take_answers()?;
            received.context("a publisher lost its connection")?;
            ensure!(answers <= publisher.unanswered, "the server answered a publish twice");
            publisher.unanswered -= answers;
            self.unanswered -= answers;
            self.answers += answers as u64;
            if answers > 0 && publisher.unanswered == 0 && self.workload.rate.is_none() {
                self.idle.push_back(index);
            }
        }
        ensure!(!event.is_read_closed(), "the server closed a publisher's connection");
        publisher.connection.flush().context("cannot publish")
    }
}

impl Publisher {
    fn take_answers(&mut self) -> Result<usize> {
        let whole = memchr::memrchr(b'\n', &self.partial_reply).map_or(0, |end| end + 1);
        let mut answers = 0;
        for line in self.partial_reply[..whole].split_inclusive(|&byte| byte == b'\n') {
            match line {
                [b':', ..] | Dialect::NATS_PONG => answers += 1,
                Dialect::NATS_PING => self.connection.send(Dialect::NATS_PONG)?,
                _ => bail!("the server answered a publish with \"{}\"", line.trim_ascii_end().escape_ascii()),
            }
        }
        self.partial_reply.drain(..whole);
        ensure!(self.partial_reply.len() < REPLY_BYTES_MAX, "the server's answer to a publish has no end");
        Ok(answers)
    }
}
