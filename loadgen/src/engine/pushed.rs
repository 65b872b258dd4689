//! Decodes the frames that a server pushes to a subscriber, or only counts their bytes.

use std::io;

use hdrhistogram::Histogram;

use super::carry::Carry;
use super::frame::{Stamp, Template};
use super::progress::Progress;
use super::tally::{Arrival, State, Tally};
use crate::client::{Connection, Dialect, Scratch, web};
use crate::workload::Via;

const WEB_PING: &[u8] = br#"{"type":"ping""#;
/// The lines of an event stream that are no message: ids, comments, pings, and the end of their event.
const IDLE_LINES: [&[u8]; 5] = [b"id:", b":", b"event: ping", br#"data: {"type":"ping""#, b"\n"];

/// What all subscribers of one protocol share.
pub struct Form {
    pub via: Via,
    pub dialect: Dialect,
    pub template: Template,
}

pub struct Pushed<'a> {
    form: &'a Form,
    carry: Carry,
    owes_pong: bool,
    /// Without a checker: all bytes so far.
    bytes: u64,
    /// Without a checker, while closing: the bytes with which the stream will end, and the latest ones.
    ending: Vec<u8>,
    latest: Vec<u8>,
}

impl<'a> Pushed<'a> {
    pub fn new(form: &'a Form) -> Self {
        let carry = Carry::default();
        Self { form, carry, owes_pong: false, bytes: 0, ending: Vec::new(), latest: Vec::new() }
    }

    pub fn receive(
        &mut self,
        connection: &mut Connection,
        scratch: &mut Scratch,
        tally: &mut Tally,
        progress: &Progress,
        latency: &mut Histogram<u64>,
    ) -> io::Result<()> {
        if tally.checker.is_none() {
            let result = match tally.state {
                State::Closing => connection.receive(scratch, |bytes| self.await_ending(bytes, tally)),
                _ => connection.discard(scratch, &mut self.bytes),
            };
            tally.messages = self.bytes / self.form.template.frame_bytes() as u64;
            return result;
        }
        connection.receive(scratch, |bytes| self.feed(bytes, tally, &mut Arrival::now(progress, latency)))?;
        if std::mem::take(&mut self.owes_pong) { connection.send(Dialect::NATS_PONG) } else { Ok(()) }
    }

    pub fn start_closing(&mut self, connection: &mut Connection, tally: &Tally) -> io::Result<()> {
        if self.form.via == Via::Subscribe {
            self.ending = self.form.dialect.subscriber_pong().to_vec();
            return connection.send(self.form.dialect.ping());
        }
        if tally.checker.is_none() {
            for &channel in &tally.channels {
                self.form.template.write(&mut self.ending, channel, Stamp::FAREWELL);
            }
        }
        Ok(())
    }

    fn await_ending(&mut self, bytes: &[u8], tally: &mut Tally) {
        let length = self.ending.len();
        self.bytes += bytes.len() as u64;
        self.latest.extend_from_slice(&bytes[bytes.len().saturating_sub(length)..]);
        self.latest.drain(..self.latest.len().saturating_sub(length));
        if self.latest == self.ending {
            self.bytes -= length as u64;
            let whole = self.bytes.is_multiple_of(self.form.template.frame_bytes() as u64);
            tally.state = if whole { State::Done } else { State::Corrupted };
        }
    }

    fn feed(&mut self, bytes: &[u8], tally: &mut Tally, arrival: &mut Arrival) {
        let mut carry = std::mem::take(&mut self.carry);
        carry.feed(bytes, self.form.template.frame_bytes(), |bytes| self.parse(bytes, tally, arrival));
        self.carry = carry;
    }

    /// Returns how many bytes it used. What is left over is less than a frame.
    fn parse(&mut self, bytes: &[u8], tally: &mut Tally, arrival: &mut Arrival) -> usize {
        let template = &self.form.template;
        let mut rest = bytes;
        while tally.state != State::Corrupted {
            if let Some((channel, stamp)) = template.read(rest)
                && tally.note(channel, stamp)
            {
                arrival.record(stamp);
                rest = &rest[template.frame_bytes()..];
            } else if let Some(length) = self.between_messages(rest, tally) {
                rest = &rest[length..];
            } else if rest.len() < template.frame_bytes() {
                return bytes.len() - rest.len();
            } else {
                tally.state = State::Corrupted;
            }
        }
        bytes.len()
    }

    /// The length of what `bytes` starts with, if that is whole and may stand between two messages.
    fn between_messages(&mut self, bytes: &[u8], tally: &mut Tally) -> Option<usize> {
        let pong = self.form.dialect.subscriber_pong();
        match self.form.via {
            Via::Websocket => {
                let event = web::next_event(Via::Websocket, bytes)?;
                event.text?.starts_with(WEB_PING).then_some(event.length)
            }
            Via::Events if IDLE_LINES.iter().any(|start| bytes.starts_with(start)) => {
                Some(memchr::memchr(b'\n', bytes)? + 1)
            }
            Via::Subscribe if tally.state == State::Closing && bytes.starts_with(pong) => {
                tally.state = State::Done;
                Some(pong.len())
            }
            Via::Subscribe if self.form.dialect == Dialect::Nats && bytes.starts_with(Dialect::NATS_PING) => {
                self.owes_pong = true;
                Some(Dialect::NATS_PING.len())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::checker::Checker;
    use crate::engine::{Faults, empty_histogram};
    use crate::kind::Kind;
    use crate::workload::Workload;

    /// The faults in a web stream of these messages, each after `between`, however its reads are cut.
    fn faults(via: Via, between: &[u8], sequences: &[u64], parsed: bool) -> Faults {
        let workload = Workload { via, ..Workload::BROADCAST };
        let template = Template::delivery(Kind::Fanwire, Dialect::Resp2, &workload);
        let form = Form { via, dialect: Dialect::Resp2, template };
        let (mut stream, mut ending) = (Vec::new(), Vec::new());
        for &sequence in sequences {
            stream.extend(between);
            form.template.write(&mut stream, 0, Stamp { scheduled_nanos: sequence, publisher: 0, sequence });
        }
        form.template.write(&mut ending, 0, Stamp::FAREWELL);
        stream.extend(&ending);
        let [first, others @ ..] = [1, 7, 200, stream.len()].map(|read_bytes| {
            let mut pushed = Pushed { ending: ending.clone(), ..Pushed::new(&form) };
            let checker = parsed.then(|| Checker::new(1, 1));
            let mut tally = Tally { state: State::Closing, ..Tally::new(vec![0], checker) };
            let arrival =
                &mut Arrival { now_nanos: 9, measured_from_nanos: 0, latency: &mut empty_histogram() };
            for read in stream.chunks(read_bytes) {
                if parsed {
                    pushed.feed(read, &mut tally, arrival);
                } else {
                    pushed.await_ending(read, &mut tally);
                    tally.messages = pushed.bytes / form.template.frame_bytes() as u64;
                }
            }
            tally.faults(&[3])
        });
        assert_eq!(others, [first; 3]);
        first
    }

    #[test]
    fn loss_and_duplicates_show_on_the_web() {
        let none = Faults::default();
        for (via, parsed) in
            [Via::Websocket, Via::Events].into_iter().flat_map(|via| [(via, true), (via, false)])
        {
            assert_eq!(faults(via, b"", &[0, 1, 2], parsed), none);
            assert_eq!(faults(via, b"", &[0, 2], parsed), Faults { lost: 1, ..none });
            assert_eq!(faults(via, b"", &[0, 1, 2, 2], parsed), Faults { duplicated: 1, ..none });
        }
    }

    #[test]
    fn pings_and_ids_may_come_between_messages_but_not_a_notice_of_loss() {
        for via in [Via::Websocket, Via::Events] {
            assert!(!faults(via, &web::delivery(via, br#"{"type":"ping"}"#), &[0, 1, 2], true).any());
            assert_eq!(
                faults(via, &web::delivery(via, br#"{"type":"lost"}"#), &[0, 1, 2], true).corrupted,
                1
            );
        }
        assert!(!faults(Via::Events, b"id: 1700000000:12\n", &[0, 1, 2], true).any());
    }
}
