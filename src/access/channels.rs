//! The `&pattern` rules of a user, arranged for a quick check on each publish.

use std::sync::Arc;

use ahash::AHashSet;

use super::error::Fault;
use crate::budget::{Budget, Exhausted};
use crate::routing::glob;

const PATTERNS_MAX: usize = 100_000;

/// The channels that a new user starts with (`acl-pubsub-default`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelDefault {
    AllChannels,
    #[default]
    ResetChannels,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ChannelRules {
    all: bool,
    /// The patterns in the order given, for listing.
    listed: Vec<Arc<[u8]>>,
    /// The same patterns, for PSUBSCRIBE, which needs the very text of a rule.
    texts: AHashSet<Arc<[u8]>>,
    /// Each pattern is also in one of the next three, the cheapest that can decide a match.
    literals: AHashSet<Arc<[u8]>>,
    prefixes: Vec<Box<[u8]>>,
    globs: Vec<Arc<[u8]>>,
    /// The summed length of the prefixes, and of the globs.
    prefix_bytes: usize,
    glob_bytes: usize,
}

impl ChannelRules {
    pub fn new(start: ChannelDefault) -> Self {
        Self { all: start == ChannelDefault::AllChannels, ..Self::default() }
    }

    pub fn add(&mut self, pattern: &[u8]) -> Result<(), Fault> {
        if self.all {
            return Err(Fault::AfterAllChannels);
        }
        if super::grant::has_space_or_nul(pattern) {
            return Err(Fault::Syntax);
        }
        if self.texts.contains(pattern) {
            return Ok(());
        }
        if self.listed.len() == PATTERNS_MAX {
            return Err(Fault::TooMany(PATTERNS_MAX, "channel patterns"));
        }
        let shared = Arc::<[u8]>::from(pattern);
        self.listed.push(shared.clone());
        self.texts.insert(shared.clone());
        match pattern.iter().position(|byte| b"*?[\\".contains(byte)) {
            None => drop(self.literals.insert(shared)),
            Some(at) if &pattern[at..] == b"*" => {
                self.prefix_bytes += at;
                self.prefixes.push(pattern[..at].into());
            }
            Some(_) => {
                self.glob_bytes += pattern.len();
                self.globs.push(shared);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn allows_all(&self) -> bool {
        self.all
    }

    pub fn allows_any(&self) -> bool {
        self.all || !self.listed.is_empty()
    }

    #[inline]
    pub fn allows_channel(&self, channel: &[u8], budget: &mut Budget) -> Result<bool, Exhausted> {
        if self.all {
            return Ok(true);
        }
        budget.spend(self.prefixes.len() + Budget::steps_for_bytes(self.prefix_bytes + channel.len()))?;
        if self.prefixes.iter().any(|prefix| channel.starts_with(prefix)) || self.literals.contains(channel) {
            return Ok(true);
        }
        for pattern in &self.globs {
            if glob::matches_after(0, pattern, channel, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    pub fn allows_pattern(&self, pattern: &[u8], budget: &mut Budget) -> Result<bool, Exhausted> {
        if self.all {
            return Ok(true);
        }
        budget.spend_bytes(pattern.len())?;
        Ok(self.texts.contains(pattern))
    }

    pub fn len(&self) -> usize {
        self.listed.len()
    }

    /// No fewer steps than it takes to check `names` names of `bytes` bytes in all.
    pub fn check_steps_max(&self, names: usize, bytes: usize) -> usize {
        let prefixes = self.prefixes.len() + Budget::steps_for_bytes(self.prefix_bytes);
        names.saturating_mul(prefixes).saturating_add(bytes.saturating_mul(1 + 2 * self.glob_bytes))
    }

    pub fn describe(&self) -> Vec<u8> {
        if self.all {
            return b"&*".to_vec();
        }
        self.listed.iter().map(|pattern| [b"&", &pattern[..]].concat()).collect::<Vec<_>>().join(&b' ')
    }
}
