//! A copy-on-write map from names to their subscribers.
//!
//! It is a hash trie whose leaves are buckets of whole entries. A change copies one bucket, mostly
//! as plain bytes, and the few branches above it. General persistent maps allocate for each entry,
//! which costs more time and memory than Redis spends on a subscription.

use std::sync::{Arc, LazyLock};

use super::{Name, Remaining, Slot, Subscribers, WARMED_NAMES_MIN, step_together};
use crate::system::prefetch::{prefetch_counts, prefetch_value};

const BITS_PER_LEVEL: u32 = 4;
const BRANCH_WIDTH: usize = 1 << BITS_PER_LEVEL;
const BUCKET_ENTRIES_MAX: usize = 24;

/// Keyed at random, so that clients cannot choose names that collide.
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

/// A clone is a snapshot: later changes do not show in it.
#[derive(Clone, Debug, Default)]
pub struct NameMap {
    root: Node,
    len: usize,
}

/// One pointer for each level, since a lookup mostly waits for memory.
#[derive(Clone, Debug, Default)]
enum Node {
    #[default]
    Empty,
    Bucket(Arc<[Entry]>),
    Branch(Arc<[Node; BRANCH_WIDTH]>),
}

#[derive(Clone, Debug)]
struct Entry {
    hash: u64,
    name: Name,
    subscribers: Subscribers,
}

impl Entry {
    #[inline]
    fn is(&self, hash: u64, name: &[u8]) -> bool {
        self.hash == hash && *self.name == *name
    }
}

impl Node {
    #[inline]
    fn prefetch_entries(&self) {
        if let Self::Bucket(entries) = self {
            prefetch_value(&**entries);
        }
    }
}

/// The children of a branch, to be changed. A copy counts itself in each child, and those atomic
/// steps would wait for memory one after another.
fn unshare(children: &mut Arc<[Node; BRANCH_WIDTH]>) -> &mut [Node; BRANCH_WIDTH] {
    if Arc::strong_count(children) > 1 {
        children.iter().for_each(|child| match child {
            Node::Empty => {}
            Node::Bucket(entries) => prefetch_counts(entries),
            Node::Branch(children) => prefetch_counts(children),
        });
    }
    Arc::make_mut(children)
}

fn child_index(hash: u64, shift: u32) -> usize {
    (hash >> shift) as usize % BRANCH_WIDTH
}

impl NameMap {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&Subscribers> {
        if self.is_empty() {
            return None;
        }
        let (mut node, hash, mut shift) = (&self.root, HASHER.hash_one(name), 0);
        loop {
            match node {
                Node::Empty => return None,
                Node::Branch(children) => node = &children[child_index(hash, shift)],
                Node::Bucket(entries) => {
                    return entries.iter().find(|entry| entry.is(hash, name)).map(|entry| &entry.subscribers);
                }
            }
            shift += BITS_PER_LEVEL;
        }
    }

    /// Brings the entries of `names` into the cache.
    #[inline]
    pub fn warm<'a>(&self, names: impl Iterator<Item = &'a [u8]>) {
        if self.len < WARMED_NAMES_MIN {
            return;
        }
        step_together(names.map(|name| (&self.root, HASHER.hash_one(name))), |(node, hash)| {
            let Node::Branch(children) = node else {
                node.prefetch_entries();
                return None;
            };
            let child = &children[child_index(hash, 0)];
            prefetch_value(child);
            Some((child, hash >> BITS_PER_LEVEL))
        });
    }

    /// Asks for the first entries of a small map.
    #[inline]
    pub fn prefetch_entries(&self) {
        self.root.prefetch_entries();
    }

    /// Adds a subscriber that `name` does not have yet. Returns whether it is the first.
    pub fn join(&mut self, name: &Name, slot: Slot) -> bool {
        let entry =
            Entry { hash: HASHER.hash_one(&**name), name: name.clone(), subscribers: Subscribers::One(slot) };
        let is_first = join(&mut self.root, 0, entry, slot);
        self.len += usize::from(is_first);
        is_first
    }

    /// Removes a subscriber that `name` has. A name with nobody left goes away.
    pub fn leave(&mut self, name: &[u8], slot: Slot) -> Remaining {
        let remaining = leave(&mut self.root, 0, HASHER.hash_one(name), name, slot);
        self.len -= usize::from(remaining == Remaining::Nobody);
        remaining
    }

    /// Visits the entries, in no particular order, until `visit` fails.
    #[inline]
    pub fn try_for_each<'a, E>(
        &'a self,
        visit: &mut impl FnMut(&'a Name, &'a Subscribers) -> Result<(), E>,
    ) -> Result<(), E> {
        match &self.root {
            // Most nodes of the pattern trie have one pattern, and a call would cost as much as its match.
            Node::Bucket(entries) => {
                entries.iter().try_for_each(|entry| visit(&entry.name, &entry.subscribers))
            }
            root => walk(root, visit),
        }
    }
}

fn join(node: &mut Node, shift: u32, new: Entry, slot: Slot) -> bool {
    *node = match node {
        Node::Empty => Node::Bucket(Arc::new([new])),
        Node::Branch(children) => {
            let child = &mut unshare(children)[child_index(new.hash, shift)];
            return join(child, shift + BITS_PER_LEVEL, new, slot);
        }
        Node::Bucket(entries) => {
            if let Some(at) = entries.iter().position(|entry| entry.is(new.hash, &new.name)) {
                Arc::make_mut(entries)[at].subscribers.insert(slot);
                return false;
            }
            let all = entries.iter().cloned().chain([new]);
            if entries.len() < BUCKET_ENTRIES_MAX || shift == u64::BITS {
                Node::Bucket(all.collect())
            } else {
                split(all, shift)
            }
        }
    };
    true
}

fn split(entries: impl Iterator<Item = Entry>, shift: u32) -> Node {
    let mut buckets: [Vec<Entry>; BRANCH_WIDTH] = Default::default();
    entries.for_each(|entry| buckets[child_index(entry.hash, shift)].push(entry));
    Node::Branch(Arc::new(
        buckets.map(|bucket| if bucket.is_empty() { Node::Empty } else { Node::Bucket(bucket.into()) }),
    ))
}

fn leave(node: &mut Node, shift: u32, hash: u64, name: &[u8], slot: Slot) -> Remaining {
    const HELD: &str = "only a name that was joined is left";
    let (remaining, is_empty) = match node {
        Node::Empty => unreachable!("{HELD}"),
        Node::Branch(children) => {
            let children = unshare(children);
            let remaining =
                leave(&mut children[child_index(hash, shift)], shift + BITS_PER_LEVEL, hash, name, slot);
            (remaining, children.iter().all(|child| matches!(child, Node::Empty)))
        }
        Node::Bucket(entries) => {
            let at = entries.iter().position(|entry| entry.is(hash, name)).expect(HELD);
            if entries[at].subscribers.count() > 1 {
                return Arc::make_mut(entries)[at].subscribers.remove(slot);
            }
            *entries = entries[..at].iter().chain(&entries[at + 1..]).cloned().collect();
            (Remaining::Nobody, entries.is_empty())
        }
    };
    if is_empty {
        *node = Node::Empty;
    }
    remaining
}

fn walk<'a, E>(
    node: &'a Node,
    visit: &mut impl FnMut(&'a Name, &'a Subscribers) -> Result<(), E>,
) -> Result<(), E> {
    match node {
        Node::Empty => Ok(()),
        Node::Bucket(entries) => entries.iter().try_for_each(|entry| visit(&entry.name, &entry.subscribers)),
        Node::Branch(children) => children.iter().try_for_each(|child| walk(child, visit)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_and_go_and_snapshots_stay() {
        let names: Vec<_> =
            (0..5000).map(|n| Name::from(format!("{n:0width$}", width = n % 40).as_bytes())).collect();
        let (first, second) = (Slot::new(0, 0), Slot::new(1, 0));
        let mut map = NameMap::default();
        assert!(names.iter().all(|name| map.join(name, first)));
        let snapshot = map.clone();
        assert!(names.iter().all(|name| !map.join(name, second)));
        assert!(names.iter().all(|name| map.leave(name, first) == Remaining::Others));
        assert!(names.iter().all(|name| map.leave(name, second) == Remaining::Nobody));
        assert!(map.is_empty() && matches!(map.root, Node::Empty));

        assert!(names.iter().all(|name| snapshot.get(name).unwrap().is_same(&Subscribers::One(first))));
        let mut listed = 0;
        let Ok(()) = snapshot.try_for_each::<std::convert::Infallible>(&mut |_, _| {
            listed += 1;
            Ok(())
        });
        assert_eq!((listed, snapshot.len()), (5000, 5000));
    }
}
