//! All kept channels, under one cap on their memory. It does no I/O and is handed the time.
//!
//! A channel whose messages are all gone stays, as the proof that nothing came after them. Only the
//! cap removes a channel, and its rule then remembers the highest number that was forgotten.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use super::channel::{Channel, NewEntry, Totals};
use super::chunk::{EntryWriter, Millis, allocated};
use super::rules::{RuleIndex, Rules};
use super::table::{ChannelTable, Key};
use super::timeline::Timeline;
use crate::budget::{Budget, Meter};
use crate::routing::Name;

/// Set in the rank of a channel that has only its newest message, so that it goes after all others.
const NEWEST_ONLY: u64 = 1 << 63;

/// A channel's place in the two B-trees, whose nodes may be half empty.
const TREE_BYTES: usize = 2 * (size_of::<Name>() + size_of::<(u64, Name)>()) + 16;

/// A chunk addresses its entries with 32 bits.
const ENTRY_BYTES_MAX: usize = i32::MAX as usize;

pub struct Store {
    pub rules: Arc<Rules>,
    pub timeline: Timeline,
    /// Grows each time that the store is emptied, which ends the reads in progress.
    generation: u64,
    writer: EntryWriter,
    channels: ChannelTable,
    /// The same names in order, for walks that others may interrupt, and for patterns' prefixes.
    names: BTreeSet<Name>,
    /// The order of eviction. A channel's true rank may have grown since it was put here.
    ranks: BTreeSet<(u64, Name)>,
    /// By rule: the highest number of any channel that was removed.
    forgotten: Vec<u64>,
    totals: Totals,
    bytes_max: usize,
}

/// What the history holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub channels: usize,
    pub messages: usize,
    pub bytes: usize,
}

impl Store {
    pub fn new(rules: Arc<Rules>, timeline: Timeline, bytes_max: usize, meter: Arc<Meter>) -> Self {
        Self {
            forgotten: vec![0; rules.all().len()],
            rules,
            timeline,
            generation: 0,
            writer: EntryWriter::new(timeline.position.epoch),
            channels: ChannelTable::default(),
            names: BTreeSet::new(),
            ranks: BTreeSet::new(),
            totals: Totals { messages: 0, bytes: 0, meter },
            bytes_max,
        }
    }

    /// Starts again with nothing. Returns what it held, which may take long to free.
    #[must_use]
    pub fn restart(&mut self, timeline: Timeline) -> Self {
        let mut empty =
            Self::new(Arc::clone(&self.rules), timeline, self.bytes_max, Arc::clone(self.meter()));
        empty.generation = self.generation + 1;
        std::mem::replace(self, empty)
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.totals.meter
    }

    pub fn usage(&self) -> Usage {
        Usage { channels: self.channels.len(), messages: self.totals.messages, bytes: self.bytes() }
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.totals.bytes + self.channels.held_bytes()
    }

    #[inline]
    pub fn table(&self) -> &ChannelTable {
        &self.channels
    }

    /// Keeps messages of one channel, whose numbers must rise. Any that the channel has had are skipped.
    #[inline]
    pub fn record<'a>(
        &mut self,
        key: Key<'_>,
        rule: RuleIndex,
        time: Millis,
        messages: impl Iterator<Item = (u64, &'a [u8])>,
    ) {
        let channel = match self.channels.get_mut(key) {
            Some(channel) => channel,
            None => {
                self.add_channel(key.name, rule);
                self.channels.get_mut(key).expect("it was just added")
            }
        };
        let count_max = self.rules.get(rule).count;
        for (number, payload) in messages {
            let len = self.writer.len(number, payload);
            if number <= channel.latest() {
                continue;
            }
            if len > ENTRY_BYTES_MAX || len > self.bytes_max / 2 && allocated(len) > self.bytes_max {
                // It would push out everything else, and then go itself.
                channel.drop_through(number, &mut self.totals);
            } else {
                let entry = NewEntry { writer: &self.writer, number, payload, len, time };
                channel.push(entry, count_max, &mut self.totals);
            }
        }
        lower_rank(&mut self.ranks, channel, &mut self.totals);
        self.evict();
    }

    /// Takes note that a channel's messages up to `number` are missing.
    pub fn record_drop(&mut self, name: &[u8], rule: RuleIndex, number: u64) {
        let key = self.channels.key(name);
        if self.channels.get_mut(key).is_none() {
            self.add_channel(name, rule);
        }
        let channel = self.channels.get_mut(key).expect("it was just added");
        channel.drop_through(number, &mut self.totals);
        lower_rank(&mut self.ranks, channel, &mut self.totals);
        self.evict();
    }

    #[cold]
    fn add_channel(&mut self, name: &[u8], rule: RuleIndex) {
        let name = Name::from(name);
        let mut channel = Channel::new(name.clone(), rule, self.forgotten(rule));
        channel.rank = NEWEST_ONLY | channel.latest();
        self.totals.bytes += channel_bytes(&name);
        self.names.insert(name.clone());
        self.ranks.insert((channel.rank, name));
        self.channels.insert(channel);
    }

    /// A channel, without the messages that are too old by now.
    pub fn channel(&mut self, name: &[u8], now: Millis) -> Option<&mut Channel> {
        let channel = self.channels.get_mut(self.channels.key(name))?;
        match self.rules.get(channel.rule).age.as_millis() as Millis {
            0 => channel.settle(&mut self.totals),
            age => channel.drop_until(now - age, &mut self.totals),
        }
        lower_rank(&mut self.ranks, channel, &mut self.totals);
        Some(channel)
    }

    /// What stands for the highest dropped number of any channel of this rule that is not in the store.
    pub fn forgotten(&self, rule: RuleIndex) -> u64 {
        self.forgotten[usize::from(rule)]
    }

    pub fn forget_through(&mut self, rule: RuleIndex, number: u64) {
        let forgotten = &mut self.forgotten[usize::from(rule)];
        *forgotten = number.max(*forgotten);
    }

    /// The first name that starts with `prefix` and comes after `previous`.
    pub fn next_name(&self, prefix: &[u8], previous: Option<&[u8]>) -> Option<Name> {
        let start = previous.map_or(Bound::Included(prefix), Bound::Excluded);
        self.names
            .range::<[u8], _>((start, Bound::Unbounded))
            .next()
            .filter(|name| name.starts_with(prefix))
            .cloned()
    }

    /// Frees what is too old in the channels after `previous`, until the budget is spent. Returns where to go on.
    pub fn expire(&mut self, mut previous: Option<Name>, now: Millis, budget: &mut Budget) -> Option<Name> {
        while !budget.is_spent() {
            let name = self.next_name(b"", previous.as_deref())?;
            budget.charge(lookup_steps(&name));
            self.channel(&name, now);
            previous = Some(name);
        }
        previous
    }

    /// Sets the cap, but frees only about `step_bytes` to get under it. Returns whether the cap is set.
    pub fn move_cap(&mut self, bytes_max: usize, step_bytes: usize) -> bool {
        self.bytes_max = bytes_max.max(self.bytes().saturating_sub(step_bytes));
        self.evict();
        self.bytes_max == bytes_max
    }

    #[inline]
    fn evict(&mut self) {
        while self.bytes() > self.bytes_max && !self.ranks.is_empty() {
            self.evict_first();
        }
    }

    /// Takes a chunk from the channel of the lowest rank, or removes it, or finds that its rank has grown.
    fn evict_first(&mut self) {
        let (rank, name) = self.ranks.pop_first().expect("there is a channel");
        let channel = self.channels.get_mut(self.channels.key(&name)).expect("each rank has its channel");
        let bytes_before = self.totals.bytes;
        channel.settle(&mut self.totals);
        if self.totals.bytes == bytes_before && true_rank(channel) == rank {
            if channel.count() <= 1 {
                return self.remove(&name);
            }
            channel.drop_oldest_chunk(&mut self.totals);
        }
        channel.rank = true_rank(channel);
        self.ranks.insert((channel.rank, name));
    }

    fn remove(&mut self, name: &Name) {
        let mut channel = self.channels.remove(self.channels.key(name)).expect("the channel is in the store");
        channel.drop_through(channel.latest(), &mut self.totals);
        self.forget_through(channel.rule, channel.latest());
        self.names.remove(&**name);
        self.totals.bytes -= channel_bytes(name);
    }
}

/// Finding one channel, which is seldom in the cache.
pub fn lookup_steps(name: &[u8]) -> usize {
    100 + 2 * Budget::steps_for_bytes(name.len())
}

/// What a channel takes beside its chunks and its place in the hash table.
fn channel_bytes(name: &[u8]) -> usize {
    let shared_name = if Name::is_allocated(name.len()) { allocated(name.len() + 16) } else { 0 };
    allocated(size_of::<Channel>()) + TREE_BYTES + shared_name
}

/// Old messages and empty channels go in the order of their age, and then the channels' newest messages.
fn true_rank(channel: &Channel) -> u64 {
    match channel.count() {
        0 => channel.latest(),
        1 => NEWEST_ONLY | channel.latest(),
        _ => channel.number_at(channel.kept().start),
    }
}

/// A rank only ever falls when a channel ceases to have exactly one message.
#[inline]
fn lower_rank(ranks: &mut BTreeSet<(u64, Name)>, channel: &mut Channel, totals: &mut Totals) {
    if channel.rank & NEWEST_ONLY != 0 && channel.count() != 1 {
        channel.settle(totals);
        let (_, name) = ranks.take(&(channel.rank, channel.name.clone())).expect("each channel has its rank");
        channel.rank = true_rank(channel);
        ranks.insert((channel.rank, name));
    }
}
