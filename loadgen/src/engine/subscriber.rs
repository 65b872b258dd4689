//! One subscriber: its connection, the decoder for its protocol, and its tally.

use hdrhistogram::Histogram;

use super::entries::Entries;
use super::progress::Progress;
use super::pushed::Pushed;
use super::tally::{State, Tally};
use crate::client::{Connection, Scratch};

pub enum Decoder<'a> {
    Pushed(Pushed<'a>),
    Entries(Entries<'a>),
}

pub struct Subscriber<'a> {
    pub connection: Connection,
    pub decoder: Decoder<'a>,
    pub tally: Tally,
}

impl Subscriber<'_> {
    /// Makes a reader of a stream ask for its first entries. The others have subscribed already.
    pub fn start(&mut self) -> std::io::Result<()> {
        match &mut self.decoder {
            Decoder::Pushed(_) => Ok(()),
            Decoder::Entries(entries) => entries.ask(&mut self.connection),
        }
    }

    /// Takes in what has arrived, and returns how many messages that completed.
    pub fn receive(
        &mut self,
        hung_up: bool,
        scratch: &mut Scratch,
        progress: &Progress,
        latency: &mut Histogram<u64>,
    ) -> u64 {
        let Self { connection, decoder, tally } = self;
        if !tally.is_open() {
            return 0;
        }
        let before = tally.messages;
        let result = match decoder {
            Decoder::Pushed(pushed) => pushed.receive(connection, scratch, tally, progress, latency),
            Decoder::Entries(entries) => entries.receive(connection, scratch, tally, progress, latency),
        };
        if (result.is_err() || hung_up) && tally.is_open() {
            tally.state = State::Disconnected;
        }
        if matches!(tally.state, State::Corrupted | State::Disconnected) {
            progress.report_broken();
        }
        tally.messages.saturating_sub(before)
    }

    pub fn start_closing(&mut self) {
        if self.tally.state == State::Receiving {
            let asked = match &mut self.decoder {
                Decoder::Pushed(pushed) => pushed.start_closing(&mut self.connection, &self.tally),
                Decoder::Entries(_) => Ok(()),
            };
            self.tally.state = if asked.is_ok() { State::Closing } else { State::Disconnected };
        }
    }
}
