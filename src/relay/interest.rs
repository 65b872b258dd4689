//! The names that one link holds upstream, and when each is asked for and let go. No I/O; it is handed the time.
//!
//! Local subscribers are not counted here: the routes know them. A name is only *checked* against the routes,
//! a while after each moment at which it may have lost its last user.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use tokio::sync::oneshot;

use crate::broker::upstream::Refusal;
use crate::routing::{Kind, Name};

pub type Key = (Kind, Name);

/// How finely the time to let go is kept.
pub const TICK: Duration = Duration::from_millis(250);
/// A client that reconnects within about a second finds its names still subscribed.
const LINGER_TICKS: u32 = 4;
/// With the next limit, keeps a command and its confirmations short enough not to hold up messages.
const BATCH_NAMES_MAX: usize = 512;
const BATCH_BYTES_MAX: usize = 256 * 1024;

pub struct Interest {
    entries: AHashMap<Key, Entry>,
    confirmed: usize,
    /// Why each name that is neither confirmed nor asked for was refused.
    refusals: AHashMap<Key, Refusal>,
    wanted: VecDeque<Key>,
    /// How many names have ever joined `wanted`, and how many of them have been answered, in that order.
    asked: u64,
    answered: u64,
    /// Each waits for `answered` to reach its number.
    waiters: VecDeque<(u64, oneshot::Sender<()>)>,
    checks: BTreeMap<u32, Vec<Key>>,
    origin: Instant,
    closed: bool,
}

/// A name that a broken link held.
pub struct Leftover {
    pub key: Key,
    /// A long command may be adding it to the routes, which would not show it yet.
    pub is_being_joined: bool,
}

struct Entry {
    state: State,
    /// Commands that count on this name and have not added their routes yet.
    holds: u32,
    /// The tick from which it may be let go. It is in `checks` once exactly while this is set, perhaps
    /// under an earlier tick.
    check_at: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Asked,
    Confirmed,
    Refused,
}

impl Interest {
    pub fn new(now: Instant) -> Self {
        Self {
            entries: AHashMap::new(),
            confirmed: 0,
            refusals: AHashMap::new(),
            wanted: VecDeque::new(),
            asked: 0,
            answered: 0,
            waiters: VecDeque::new(),
            checks: BTreeMap::new(),
            origin: now,
            closed: false,
        }
    }

    pub fn confirmed(&self) -> usize {
        self.confirmed
    }

    /// Keeps `key` until `release`. Returns whether the upstream has yet to confirm it.
    pub fn hold(&mut self, key: &Key) -> bool {
        let new = Entry { state: State::Refused, holds: 0, check_at: None };
        let entry = self.entries.entry(key.clone()).or_insert(new);
        entry.holds += 1;
        if entry.state == State::Refused {
            entry.state = State::Asked;
            self.wanted.push_back(key.clone());
            self.asked += 1;
        }
        entry.state == State::Asked
    }

    pub fn release(&mut self, key: &Key, now: Instant) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.holds = entry.holds.saturating_sub(1);
            self.check_later(key, now);
        }
    }

    pub fn check_later(&mut self, key: &Key, now: Instant) {
        let tick = self.tick(now) + LINGER_TICKS + 1;
        if self.entries.get_mut(key).is_some_and(|entry| entry.check_at.replace(tick).is_none()) {
            self.checks.entry(tick).or_default().push(key.clone());
        }
    }

    /// Resolves once every name held so far has been confirmed or refused, and fails if the link breaks first.
    pub fn answers(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        if !self.closed {
            self.waiters.push_back((self.asked, sender));
            self.wake_waiters();
        }
        receiver
    }

    pub fn refusal(&self, key: &Key) -> Option<&Refusal> {
        self.refusals.get(key)
    }

    /// The next names to subscribe to. All of them must be given to `settle` before the next call.
    pub fn take_wanted(&mut self) -> Vec<Key> {
        take_batch(|| self.wanted.pop_front())
    }

    pub fn settle(&mut self, answers: Vec<(Key, Result<(), Refusal>)>, now: Instant) {
        self.answered += answers.len() as u64;
        for (key, answer) in answers {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            entry.state = if answer.is_ok() { State::Confirmed } else { State::Refused };
            if entry.holds == 0 {
                self.check_later(&key, now);
            }
            match answer {
                Ok(()) => {
                    self.confirmed += 1;
                    self.refusals.remove(&key);
                }
                Err(refusal) => _ = self.refusals.insert(key, refusal),
            }
        }
        self.wake_waiters();
    }

    /// The next names to check against the routes.
    pub fn take_due(&mut self, now: Instant) -> Vec<Key> {
        let now = self.tick(now);
        take_batch(|| {
            loop {
                let mut first = self.checks.first_entry().filter(|first| *first.key() <= now)?;
                let Some(key) = first.get_mut().pop() else {
                    first.remove();
                    continue;
                };
                let Some(entry) = self.entries.get_mut(&key) else { continue };
                match entry.check_at {
                    Some(later) if later > now => self.checks.entry(later).or_default().push(key),
                    _ => {
                        entry.check_at = None;
                        return Some(key);
                    }
                }
            }
        })
    }

    /// Forgets a name from `take_due` that had no subscribers, unless it has been used since. Returns whether
    /// to unsubscribe from it.
    pub fn forget(&mut self, key: &Key) -> bool {
        let state = match self.entries.get(key) {
            Some(&Entry { state, holds: 0, check_at: None }) if state != State::Asked => state,
            _ => return false,
        };
        self.entries.remove(key);
        self.refusals.remove(key);
        self.confirmed -= usize::from(state == State::Confirmed);
        state == State::Confirmed
    }

    /// Gives back the memory of a burst of names.
    pub fn shrink(&mut self) {
        if self.entries.capacity() > 8 * self.entries.len().max(BATCH_NAMES_MAX) {
            self.entries.shrink_to_fit();
            self.refusals.shrink_to_fit();
            self.wanted.shrink_to_fit();
        }
    }

    /// Fails all who wait, and returns every name that local subscribers may have.
    pub fn close(&mut self) -> impl Iterator<Item = Leftover> + use<> {
        let closed = Self { closed: true, ..Self::new(self.origin) };
        std::mem::replace(self, closed).entries.into_iter().map(|(key, entry)| Leftover {
            key,
            is_being_joined: entry.state == State::Confirmed && entry.holds > 0,
        })
    }

    fn wake_waiters(&mut self) {
        while self.waiters.front().is_some_and(|(asked, _)| *asked <= self.answered) {
            _ = self.waiters.pop_front().map(|(_, waiter)| waiter.send(()));
        }
    }

    fn tick(&self, now: Instant) -> u32 {
        (now.saturating_duration_since(self.origin).as_millis() / TICK.as_millis()) as u32
    }
}

fn take_batch(mut next: impl FnMut() -> Option<Key>) -> Vec<Key> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while batch.len() < BATCH_NAMES_MAX && bytes < BATCH_BYTES_MAX {
        let Some(key) = next() else { break };
        bytes += key.1.len();
        batch.push(key);
    }
    batch
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn key(name: &str) -> Key {
        (Kind::Channel, Name::from(name.as_bytes()))
    }

    fn confirm_batch(interest: &mut Interest, now: Instant) -> usize {
        let answers: Vec<_> = interest.take_wanted().into_iter().map(|key| (key, Ok(()))).collect();
        let count = answers.len();
        interest.settle(answers, now);
        count
    }

    fn after(start: Instant, millis: u64) -> Instant {
        start + Duration::from_millis(millis)
    }

    #[test]
    fn asks_once_for_each_name_and_answers_after_the_last_batch() {
        let now = Instant::now();
        let mut interest = Interest::new(now);
        for number in (0..600).chain(0..600) {
            assert!(interest.hold(&key(&number.to_string())));
        }
        let mut answers = interest.answers();
        assert_eq!(confirm_batch(&mut interest, now), 512);
        assert_eq!(answers.try_recv(), Err(TryRecvError::Empty));
        assert_eq!(confirm_batch(&mut interest, now), 88);
        assert_eq!(answers.try_recv(), Ok(()));
        assert!(!interest.hold(&key("7")));
        assert_eq!(interest.confirmed(), 600);
    }

    #[test]
    fn lets_go_a_second_after_the_last_use() {
        let start = Instant::now();
        let mut interest = Interest::new(start);
        interest.hold(&key("a"));
        confirm_batch(&mut interest, start);
        interest.release(&key("a"), start);
        interest.check_later(&key("a"), after(start, 900));
        assert!(interest.take_due(after(start, 1900)).is_empty());
        assert_eq!(interest.take_due(after(start, 2200)).len(), 1);
        assert!(interest.forget(&key("a")));
        assert_eq!(interest.confirmed(), 0);
        assert!(interest.hold(&key("a")));
    }

    #[test]
    fn keeps_a_name_that_was_used_while_the_routes_were_checked() {
        let start = Instant::now();
        let mut interest = Interest::new(start);
        interest.hold(&key("a"));
        confirm_batch(&mut interest, start);
        interest.release(&key("a"), start);
        assert_eq!(interest.take_due(after(start, 2000)).len(), 1);
        interest.hold(&key("a"));
        assert!(!interest.forget(&key("a")));
        interest.release(&key("a"), after(start, 2000));
        assert!(!interest.forget(&key("a")));
        assert_eq!(interest.confirmed(), 1);
    }

    #[test]
    fn asks_again_for_a_name_that_was_refused() {
        let now = Instant::now();
        let mut interest = Interest::new(now);
        interest.hold(&key("a"));
        interest.take_wanted();
        interest.settle(vec![(key("a"), Err(Refusal("no".into())))], now);
        assert!(interest.refusal(&key("a")).is_some());
        assert!(interest.hold(&key("a")));
        assert_eq!(confirm_batch(&mut interest, now), 1);
        assert!(interest.refusal(&key("a")).is_none());
    }

    #[test]
    fn closing_fails_present_and_future_waiters() {
        let mut interest = Interest::new(Instant::now());
        interest.hold(&key("a"));
        let mut before = interest.answers();
        assert_eq!(interest.close().count(), 1);
        assert_eq!(before.try_recv(), Err(TryRecvError::Closed));
        assert_eq!(interest.answers().try_recv(), Err(TryRecvError::Closed));
    }
}
