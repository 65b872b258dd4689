//! One subscriber, which either parses its stream or only counts the bytes.

use hdrhistogram::Histogram;

use super::checker::{Checker, Faults};
use super::frame::Template;
use super::progress::Progress;
use crate::client::{Connection, Dialect, Scratch};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Receiving,
    /// A ping is on its way. Its answer follows every message, so a last duplicate cannot hide.
    Closing,
    Done,
    Corrupted,
    Disconnected,
}

pub struct Subscriber<'a> {
    pub connection: Connection,
    stream: Stream<'a>,
}

struct Stream<'a> {
    dialect: Dialect,
    template: &'a Template,
    /// Sorted.
    channels: Vec<u32>,
    state: State,
    /// Bytes of messages, or of any kind when there is no checker.
    bytes: u64,
    checker: Option<Checker>,
    /// With a checker, the start of a frame. Without one, the latest bytes while closing.
    carried: Vec<u8>,
    owes_pong: bool,
}

impl<'a> Subscriber<'a> {
    pub fn new(
        connection: Connection,
        dialect: Dialect,
        template: &'a Template,
        channels: Vec<u32>,
        checker: Option<Checker>,
    ) -> Self {
        let (state, carried) = (State::Receiving, Vec::new());
        let stream =
            Stream { dialect, template, channels, state, bytes: 0, checker, carried, owes_pong: false };
        Self { connection, stream }
    }

    /// Takes in what has arrived, and returns how many messages that completed.
    pub fn receive(
        &mut self,
        hung_up: bool,
        scratch: &mut Scratch,
        progress: &Progress,
        latency: &mut Histogram<u64>,
    ) -> u64 {
        let stream = &mut self.stream;
        if !matches!(stream.state, State::Receiving | State::Closing) {
            return 0;
        }
        let before = stream.messages();
        let mut result = match (&stream.checker, stream.state) {
            (Some(_), _) => self.connection.receive(scratch, |bytes| stream.feed(bytes, progress, latency)),
            (None, State::Closing) => self.connection.receive(scratch, |bytes| stream.await_pong(bytes)),
            (None, _) => self.connection.discard(scratch, &mut stream.bytes),
        };
        if std::mem::take(&mut stream.owes_pong) {
            result = result.and(self.connection.send(Dialect::NATS_PONG));
        }
        if (result.is_err() || hung_up) && matches!(stream.state, State::Receiving | State::Closing) {
            stream.state = State::Disconnected;
        }
        if matches!(stream.state, State::Corrupted | State::Disconnected) {
            progress.report_broken();
        }
        stream.messages().saturating_sub(before)
    }

    pub fn start_closing(&mut self) {
        if self.stream.state == State::Receiving {
            let sent = self.connection.send(self.stream.dialect.ping());
            self.stream.state = if sent.is_ok() { State::Closing } else { State::Disconnected };
        }
    }

    pub fn is_closing(&self) -> bool {
        self.stream.state == State::Closing
    }

    /// Compares what arrived with the number of messages published to each channel.
    pub fn faults(&self, published: &[u64]) -> Faults {
        let stream = &self.stream;
        let expected: u64 = stream.channels.iter().map(|&channel| published[channel as usize]).sum();
        let (repeats, reordered) =
            stream.checker.as_ref().map_or((0, 0), |checker| (checker.duplicated, checker.reordered));
        let distinct = stream.messages() - repeats;
        let ragged = stream.state == State::Done && !stream.bytes.is_multiple_of(stream.frame_bytes());
        Faults {
            lost: expected.saturating_sub(distinct),
            duplicated: repeats + distinct.saturating_sub(expected),
            reordered,
            corrupted: u64::from(stream.state == State::Corrupted || ragged),
            disconnected: u64::from(matches!(stream.state, State::Disconnected | State::Closing)),
        }
    }
}

impl Stream<'_> {
    fn frame_bytes(&self) -> u64 {
        self.template.frame_bytes() as u64
    }

    fn messages(&self) -> u64 {
        self.bytes / self.frame_bytes()
    }

    fn await_pong(&mut self, bytes: &[u8]) {
        let pong = self.dialect.subscriber_pong();
        self.bytes += bytes.len() as u64;
        self.carried.extend_from_slice(&bytes[bytes.len().saturating_sub(pong.len())..]);
        self.carried.drain(..self.carried.len().saturating_sub(pong.len()));
        if self.carried == pong {
            self.bytes -= pong.len() as u64;
            self.state = State::Done;
        }
    }

    fn feed(&mut self, mut bytes: &[u8], progress: &Progress, latency: &mut Histogram<u64>) {
        let (now, measured_from) = (progress.now_nanos(), progress.measured_from_nanos());
        let mut record = |scheduled: u64| {
            if scheduled >= measured_from {
                latency.saturating_record(now.saturating_sub(scheduled));
            }
        };
        let mut carried = std::mem::take(&mut self.carried);
        while !carried.is_empty() && !bytes.is_empty() {
            let (head, tail) = bytes.split_at(bytes.len().min(self.template.frame_bytes() - carried.len()));
            carried.extend_from_slice(head);
            let left = self.parse(&carried, &mut record).len();
            carried.drain(..carried.len() - left);
            bytes = tail;
        }
        carried.extend_from_slice(self.parse(bytes, &mut record));
        self.carried = carried;
    }

    /// Returns what is left over, which is less than a frame.
    fn parse<'b>(&mut self, mut bytes: &'b [u8], record: &mut impl FnMut(u64)) -> &'b [u8] {
        while self.state != State::Corrupted {
            if let Some((channel, stamp)) = self.template.read(bytes)
                && let Ok(held_index) = self.channels.binary_search(&channel)
                && self.checker.as_mut().is_some_and(|checker| checker.note(held_index, stamp))
            {
                record(stamp.scheduled_nanos);
                self.bytes += self.frame_bytes();
                bytes = &bytes[self.template.frame_bytes()..];
            } else if self.state == State::Closing
                && let Some(rest) = bytes.strip_prefix(self.dialect.subscriber_pong())
            {
                self.state = State::Done;
                bytes = rest;
            } else if self.dialect == Dialect::Nats
                && let Some(rest) = bytes.strip_prefix(Dialect::NATS_PING)
            {
                self.owes_pong = true;
                bytes = rest;
            } else if bytes.len() < self.template.frame_bytes() {
                return bytes;
            } else {
                self.state = State::Corrupted;
            }
        }
        &[]
    }
}
