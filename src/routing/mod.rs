//! Who listens to what, as one immutable value. Nothing here does I/O or takes a lock.

pub mod glob;
mod name;
mod name_map;
mod patterns;
mod subscribers;

pub use name::Name;
pub use name_map::NameMap;
pub use patterns::PatternIndex;
pub use subscribers::{LANES_MAX, LaneSet, ListId, Remaining, Slot, Subscribers};

/// How many lookups are [warmed](Routes::warm) at once.
pub const WARMED_LOOKUPS: usize = 32;

/// Fewer names than this stay in the cache by themselves.
const WARMED_NAMES_MIN: usize = 1024;

/// Moves all walks on by one step before any takes its next, so that they wait for memory at the same
/// time. A walk ends when `step` gives it no further place.
#[inline]
fn step_together<T: Copy>(starts: impl Iterator<Item = T>, step: impl Fn(T) -> Option<T>) {
    let mut all: smallvec::SmallVec<[T; WARMED_LOOKUPS]> = starts.collect();
    let mut walks = &mut all[..];
    while !walks.is_empty() {
        let mut going = 0;
        for at in 0..walks.len() {
            if let Some(next) = step(walks[at]) {
                walks[going] = next;
                going += 1;
            }
        }
        walks = &mut walks[..going];
    }
}

/// Whether a channel is one of the server's own, which clients may listen to but not publish to.
#[inline]
pub fn is_reserved(name: &[u8]) -> bool {
    name.starts_with(b"__fanwire__:")
}

/// The three kinds of subscription. Each has names of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Channel,
    Pattern,
    Shard,
}

impl Kind {
    /// The word for it in replies and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Channel => "channel",
            Self::Pattern => "pattern",
            Self::Shard => "shard",
        }
    }

    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];
}

/// Every subscription at one instant. A clone is a snapshot, and a change copies only the path to
/// what changed.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    pub channels: NameMap,
    pub patterns: PatternIndex,
    pub shards: NameMap,
}

impl Routes {
    /// The subscribers of exactly this name.
    #[inline]
    pub fn get(&self, kind: Kind, name: &[u8]) -> Option<&Subscribers> {
        match kind {
            Kind::Channel => self.channels.get(name),
            Kind::Pattern => self.patterns.get(name),
            Kind::Shard => self.shards.get(name),
        }
    }

    /// Makes the lookups for publishes to `channels` faster, if they follow at once.
    #[inline]
    pub fn warm<'a>(&self, channels: impl Iterator<Item = &'a [u8]> + Clone) {
        self.channels.warm(channels.clone());
        self.shards.warm(channels.clone());
        self.patterns.warm(channels);
    }

    /// Makes changes to these names faster, if they follow at once.
    pub fn warm_names<'a>(&self, kind: Kind, names: impl Iterator<Item = &'a [u8]>) {
        match kind {
            Kind::Channel => self.channels.warm_for_changes(names),
            Kind::Pattern => self.patterns.warm(names),
            Kind::Shard => self.shards.warm_for_changes(names),
        }
    }

    /// Adds a subscription that `slot` does not have yet.
    pub fn join(&mut self, kind: Kind, name: &Name, slot: Slot) {
        match kind {
            Kind::Channel => drop(self.channels.join(name, slot)),
            Kind::Pattern => self.patterns.join(name, slot),
            Kind::Shard => drop(self.shards.join(name, slot)),
        }
    }

    /// Removes a subscription that `slot` has.
    pub fn leave(&mut self, kind: Kind, name: &[u8], slot: Slot) -> Remaining {
        match kind {
            Kind::Channel => self.channels.leave(name, slot),
            Kind::Pattern => self.patterns.leave(name, slot),
            Kind::Shard => self.shards.leave(name, slot),
        }
    }
}
