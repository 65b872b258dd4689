//! One thread's event loop over its share of the subscribers.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use mio::event::Event;
use mio::{Events, Interest, Poll, Token};

use super::checker::Faults;
use super::progress::Progress;
use super::subscriber::Subscriber;
use super::{TICK, empty_histogram};
use crate::client::Scratch;

/// Sockets read between two looks at the publishers: few, so that sends stay on schedule.
const EVENTS_PER_TURN: usize = 32;

pub struct Reader<'a> {
    poll: Poll,
    events: Events,
    /// A subscriber's token is its index here.
    subscribers: Vec<Subscriber<'a>>,
    scratch: Scratch,
    progress: &'a Progress,
    pub latency: Histogram<u64>,
}

impl<'a> Reader<'a> {
    pub fn new(poll: Poll, subscribers: Vec<Subscriber<'a>>, progress: &'a Progress) -> io::Result<Self> {
        for (index, subscriber) in subscribers.iter().enumerate() {
            subscriber.connection.register(poll.registry(), Token(index), Interest::READABLE)?;
        }
        let (events, scratch) = (Events::with_capacity(EVENTS_PER_TURN), Scratch::default());
        Ok(Self { poll, events, subscribers, scratch, progress, latency: empty_histogram() })
    }

    /// Waits for events, and passes those that are not a subscriber's to `other`. Returns the deliveries.
    pub fn turn(
        &mut self,
        timeout: Duration,
        mut other: impl FnMut(&Event, &mut Scratch) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(0),
            result => result?,
        }
        let mut delivered = 0;
        for event in &self.events {
            match self.subscribers.get_mut(event.token().0) {
                Some(subscriber) => {
                    let hung_up = event.is_read_closed();
                    delivered +=
                        subscriber.receive(hung_up, &mut self.scratch, self.progress, &mut self.latency);
                }
                None => other(event, &mut self.scratch)?,
            }
        }
        self.progress.add_delivered(delivered);
        Ok(delivered)
    }

    /// The life of a thread that has no publishers.
    pub fn run_until_finished(&mut self) -> anyhow::Result<()> {
        while !self.progress.is_finished() {
            if self.turn(TICK, |_, _| Ok(()))? > 0 {
                self.progress.wake_publisher()?;
            }
        }
        Ok(())
    }

    /// Reads every stream to its end, and returns what was wrong with them.
    pub fn close(&mut self, published: &[u64], patience: Duration) -> anyhow::Result<Faults> {
        self.subscribers.iter_mut().for_each(Subscriber::start_closing);
        let deadline = Instant::now() + patience;
        for index in 0..self.subscribers.len() {
            while self.subscribers[index].is_closing() && Instant::now() < deadline {
                self.turn(TICK, |_, _| Ok(()))?;
            }
        }
        let mut faults = Faults::default();
        self.subscribers.iter().for_each(|subscriber| faults += subscriber.faults(published));
        Ok(faults)
    }
}
