//! Finds the patterns that match a channel without trying them all.
//!
//! A pattern hangs in a byte trie at the end of its literal prefix, so a lookup meets only those
//! whose prefix the channel has, and the glob matcher sees only their rest. A pattern with no
//! prefix hangs in a second trie, by its literal suffix read backwards. Those with neither hang at
//! the first trie's root, where every lookup tries them.

use std::sync::Arc;

use super::glob;
use super::{Name, NameMap, Remaining, Slot, Subscribers, WARMED_NAMES_MIN, step_together};
use crate::budget::{Budget, Exhausted};
use crate::system::prefetch::prefetch_value;

/// Only this much of a prefix or suffix is indexed. It bounds the depth of the tries.
const KEY_BYTES_MAX: usize = 256;

/// Reaching one pattern and starting to match it.
const TRIAL_STEPS: usize = 4;

const FIRST_BYTES: usize = size_of::<u128>();

/// A clone is a snapshot: later changes do not show in it.
#[derive(Clone, Debug, Default)]
pub struct PatternIndex {
    by_prefix: Arc<Node>,
    by_suffix: Arc<Node>,
    len: usize,
}

/// A node of a radix trie. Its label is the part of the key between its parent and itself.
#[derive(Clone, Debug, Default)]
struct Node {
    label: Name,
    patterns: NameMap,
    children: Children,
}

/// Whole nodes, side by side, so that a step down the trie follows one pointer.
#[derive(Clone, Debug, Default)]
struct Children {
    /// The first byte of each label, as far as they fit, so that they are all compared at once.
    first_bytes: [u8; FIRST_BYTES],
    /// Sorted by the first byte of their labels. None rather than empty.
    nodes: Option<Arc<[Node]>>,
}

enum Side {
    Prefix,
    Suffix,
}

fn key_of(pattern: &[u8]) -> (Side, Vec<u8>) {
    let (prefix, suffix) = (glob::literal_prefix(pattern), glob::literal_suffix(pattern));
    if prefix.is_empty() && !suffix.is_empty() {
        (Side::Suffix, suffix.iter().rev().take(KEY_BYTES_MAX).copied().collect())
    } else {
        (Side::Prefix, prefix.iter().take(KEY_BYTES_MAX).copied().collect())
    }
}

impl PatternIndex {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no pattern was joined or left between the two.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.by_prefix, &other.by_prefix) && Arc::ptr_eq(&self.by_suffix, &other.by_suffix)
    }

    /// The subscribers of exactly this pattern.
    pub fn get(&self, pattern: &[u8]) -> Option<&Subscribers> {
        let (side, key) = key_of(pattern);
        let mut node = match side {
            Side::Prefix => &*self.by_prefix,
            Side::Suffix => &*self.by_suffix,
        };
        let mut rest = &key[..];
        while let Some(&byte) = rest.first() {
            node = node.children.get(byte)?;
            rest = rest.strip_prefix(&*node.label)?;
        }
        node.patterns.get(pattern)
    }

    /// Adds a subscriber that `pattern` does not have yet.
    pub fn join(&mut self, pattern: &Name, slot: Slot) {
        let (side, key) = key_of(pattern);
        let is_first = self.root_mut(side).reach(&key).patterns.join(pattern, slot);
        self.len += usize::from(is_first);
    }

    /// Removes a subscriber that `pattern` has.
    pub fn leave(&mut self, pattern: &[u8], slot: Slot) -> Remaining {
        let (side, key) = key_of(pattern);
        let remaining = self.root_mut(side).leave(&key, pattern, slot);
        self.len -= usize::from(remaining == Remaining::Nobody);
        remaining
    }

    fn root_mut(&mut self, side: Side) -> &mut Node {
        Arc::make_mut(match side {
            Side::Prefix => &mut self.by_prefix,
            Side::Suffix => &mut self.by_suffix,
        })
    }

    /// As [`NameMap::warm`], for the patterns whose prefixes `channels` have.
    #[inline]
    pub fn warm<'a>(&self, channels: impl Iterator<Item = &'a [u8]>) {
        if self.len < WARMED_NAMES_MIN {
            return;
        }
        step_together(channels.map(|channel| (&*self.by_prefix, channel)), |(node, rest)| {
            let rest = rest.get(node.label.len()..).unwrap_or_default();
            let Some(child) = rest.first().and_then(|&byte| node.children.get(byte)) else {
                node.patterns.prefetch_entries();
                return None;
            };
            prefetch_value(child);
            Some((child, rest))
        });
    }

    /// Visits each pattern that matches `channel`.
    #[inline]
    pub fn for_each_match<'a>(
        &'a self,
        channel: &[u8],
        budget: &mut Budget,
        mut visit: impl FnMut(&'a Name, &'a Subscribers),
    ) -> Result<(), Exhausted> {
        if self.len == 0 {
            return Ok(());
        }
        let mut try_patterns = |node: &'a Node, known: usize| {
            if node.patterns.is_empty() {
                return Ok(());
            }
            node.patterns.try_for_each(&mut |pattern, subscribers| {
                budget.spend(TRIAL_STEPS)?;
                if glob::matches_after(known, pattern, channel, budget)? {
                    visit(pattern, subscribers);
                }
                Ok(())
            })
        };
        self.by_prefix.follow(channel.iter().copied(), &mut try_patterns)?;
        self.by_suffix.follow(channel.iter().rev().copied(), |node, _| try_patterns(node, 0))
    }
}

impl Children {
    fn of(nodes: impl IntoIterator<Item = Node>) -> Self {
        let nodes: Arc<[Node]> = nodes.into_iter().collect();
        let first_bytes = std::array::from_fn(|at| nodes.get(at).map_or(0, |node| node.label[0]));
        Self { first_bytes, nodes: (!nodes.is_empty()).then_some(nodes) }
    }

    #[inline]
    fn nodes(&self) -> &[Node] {
        self.nodes.as_deref().unwrap_or_default()
    }

    /// The child whose label starts with `byte`.
    #[inline]
    fn get(&self, byte: u8) -> Option<&Node> {
        const ONES: u128 = u128::from_ne_bytes([1; FIRST_BYTES]);
        let nodes = self.nodes.as_deref()?;
        // A byte that is equal becomes zero, and the lowest zero is the first to borrow when all lose one.
        let differences = u128::from_le_bytes(self.first_bytes) ^ u128::from_ne_bytes([byte; FIRST_BYTES]);
        let equal = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
        let at = equal.trailing_zeros() as usize / 8;
        if at < FIRST_BYTES || nodes.len() <= FIRST_BYTES {
            return nodes.get(at);
        }
        self.position(byte).ok().map(|at| &nodes[at])
    }

    fn position(&self, byte: u8) -> Result<usize, usize> {
        self.nodes().binary_search_by_key(&byte, |node| node.label[0])
    }

    /// The caller must leave the first byte of the child's label as it is.
    fn get_mut(&mut self, at: usize) -> &mut Node {
        &mut Arc::make_mut(self.nodes.as_mut().expect("the child was found"))[at]
    }

    fn insert(&mut self, at: usize, node: Node) {
        let (before, after) = self.nodes().split_at(at);
        *self = Self::of(before.iter().cloned().chain([node]).chain(after.iter().cloned()));
    }

    fn remove(&mut self, at: usize) {
        *self = Self::of(self.nodes()[..at].iter().chain(&self.nodes()[at + 1..]).cloned());
    }
}

impl Node {
    /// Visits each node whose key starts `bytes`, with the length of that key.
    #[inline]
    fn follow<'a>(
        &'a self,
        mut bytes: impl Iterator<Item = u8>,
        mut visit: impl FnMut(&'a Self, usize) -> Result<(), Exhausted>,
    ) -> Result<(), Exhausted> {
        let (mut node, mut depth) = (self, 0);
        loop {
            visit(node, depth)?;
            let Some(child) = bytes.next().and_then(|byte| node.children.get(byte)) else { return Ok(()) };
            if !child.label[1..].iter().all(|&byte| bytes.next() == Some(byte)) {
                return Ok(());
            }
            node = child;
            depth += child.label.len();
        }
    }

    /// The node for `key`, made if there is none.
    fn reach(&mut self, key: &[u8]) -> &mut Self {
        let Some(&first) = key.first() else { return self };
        let at = self.children.position(first).unwrap_or_else(|at| {
            self.children.insert(at, Self { label: key.into(), ..Self::default() });
            at
        });
        let child = self.children.get_mut(at);
        let shared = child.label.iter().zip(key).take_while(|(a, b)| a == b).count();
        if shared < child.label.len() {
            let mut lower = std::mem::replace(child, Self { label: key[..shared].into(), ..Self::default() });
            lower.label = lower.label[shared..].into();
            child.children = Children::of([lower]);
        }
        child.reach(&key[shared..])
    }

    fn leave(&mut self, key: &[u8], pattern: &[u8], slot: Slot) -> Remaining {
        let Some(&first) = key.first() else { return self.patterns.leave(pattern, slot) };
        let at = self.children.position(first).expect("only a pattern that was joined is left");
        let child = self.children.get_mut(at);
        let remaining = child.leave(&key[child.label.len()..], pattern, slot);
        match child.children.nodes() {
            _ if !child.patterns.is_empty() => {}
            [] => self.children.remove(at),
            [only] => {
                *child =
                    Self { label: [&*child.label, &*only.label].concat()[..].into(), ..Self::clone(only) }
            }
            _ => {}
        }
        remaining
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn word(random: &mut fastrand::Rng, letters: &[u8]) -> Vec<u8> {
        let short = (0..random.usize(..7)).map(|_| letters[random.usize(..letters.len())]).collect();
        let long = vec![b'a'; KEY_BYTES_MAX - 2];
        match random.u8(..20) {
            0 => [long, short].concat(),
            1 => [short, long].concat(),
            _ => short,
        }
    }

    #[test]
    fn agrees_with_a_loop_over_the_glob_matcher() {
        let slot = Slot::new(0, 0);
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut index, mut held) = (PatternIndex::default(), BTreeSet::new());
            let mut matches = 0;
            for _ in 0..1000 {
                let pattern = word(&mut random, b"aaaabbb***?[]^-\\");
                assert_eq!(index.get(&pattern).is_some(), held.contains(&pattern), "seed {seed}");
                if held.insert(pattern.clone()) {
                    index.join(&pattern[..].into(), slot);
                }
                if random.u8(..3) == 0 {
                    let leaving = held.iter().nth(random.usize(..held.len())).unwrap().clone();
                    held.remove(&leaving);
                    assert_eq!(index.leave(&leaving, slot), Remaining::Nobody, "seed {seed}");
                }

                let channel = word(&mut random, b"aaaabbb*\\");
                let mut found = Vec::new();
                index
                    .for_each_match(&channel, &mut { Budget::UNLIMITED }, |name, _| found.push(name.to_vec()))
                    .unwrap();
                found.sort();
                assert!(
                    found.iter().eq(held.iter().filter(|held| glob::matches(held, &channel))),
                    "seed {seed}"
                );
                assert_eq!(index.len(), held.len(), "seed {seed}");
                matches += found.len();
            }
            assert!(matches > 1000, "seed {seed}");
            held.iter().for_each(|pattern| assert_eq!(index.leave(pattern, slot), Remaining::Nobody));
            assert!(
                index.by_prefix.children.nodes.is_none() && index.by_suffix.children.nodes.is_none(),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_node_finds_each_of_any_number_of_children_and_no_other() {
        let mut bytes: Vec<u8> = (0..=u8::MAX).collect();
        for seed in 0..20 {
            fastrand::Rng::with_seed(seed).shuffle(&mut bytes);
            let mut children = Children::default();
            for (count, &new) in bytes.iter().enumerate().take(2 * FIRST_BYTES) {
                let at = children.position(new).unwrap_err();
                children.insert(at, Node { label: [new][..].into(), ..Node::default() });
                for (index, &byte) in bytes.iter().enumerate() {
                    let found = children.get(byte).map(|child| child.label[0]);
                    assert_eq!(found, (index <= count).then_some(byte), "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn patterns_with_another_prefix_or_suffix_cost_no_effort() {
        let mut index = PatternIndex::default();
        for pattern in (0..1000).flat_map(|n| [format!("tenant:{n}:*"), format!("*:{n}:end")]) {
            index.join(&pattern.as_bytes().into(), Slot::new(0, 0));
        }
        assert_eq!(index.for_each_match(b"tenant:x:end", &mut Budget::steps(0), |_, _| panic!()), Ok(()));
    }
}
