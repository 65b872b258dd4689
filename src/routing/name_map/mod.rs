//! A copy-on-write map from names to their subscribers.
//!
//! It is a hash trie whose leaves are buckets of whole entries. A change copies one bucket, mostly
//! as plain bytes, and the few branches above it. General persistent maps allocate for each entry,
//! which costs more time and memory than Redis spends on a subscription.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Name, Remaining, Slot, Subscribers, WARMED_NAMES_MIN, step_together};
use crate::system::prefetch::{prefetch_shared, prefetch_value};

const BITS_PER_LEVEL: u32 = 4;
const BRANCH_WIDTH: usize = 1 << BITS_PER_LEVEL;
const BUCKET_ENTRIES_MAX: usize = 24;

/// The branches above this level are few, and stay in the cache.
const SPARE_LEVEL_MIN: u32 = 2;

/// Spares and [`Gone`] entries keep a removed name alive for a while, with no charge. So a longer one
/// is left in neither.
const LINGERING_NAME_BYTES_MAX: usize = 256;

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
    Bucket(Arc<[Entry]>, Gone),
    Branch(Arc<Branch>),
}

/// The entries of a bucket that were removed, a bit for each. Setting a bit spares a removal the copy of
/// its bucket, until half of that is gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Gone(u32);

impl Gone {
    #[inline]
    fn has(self, at: usize) -> bool {
        self.0.unbounded_shr(at as u32) & 1 == 1
    }

    /// The other entries, with their places.
    #[inline]
    fn others(self, entries: &[Entry]) -> impl Iterator<Item = (usize, &Entry)> {
        entries.iter().enumerate().filter(move |(at, _)| !self.has(*at))
    }

    #[inline]
    fn find(self, entries: &[Entry], hash: u64, name: &[u8]) -> Option<usize> {
        entries
            .iter()
            .position(|entry| entry.hash == hash && *entry.name == *name)
            .filter(|&at| !self.has(at))
    }
}

#[derive(Debug)]
struct Branch {
    children: [Node; BRANCH_WIDTH],
    /// The version that this one was copied from. Only changes touch it: see [`unshare`].
    spare: Mutex<Option<Arc<Branch>>>,
}

#[derive(Clone, Debug)]
struct Entry {
    hash: u64,
    name: Name,
    subscribers: Subscribers,
}

impl Node {
    fn bucket(entries: impl IntoIterator<Item = Entry>) -> Self {
        Self::Bucket(entries.into_iter().collect(), Gone(0))
    }

    #[inline]
    fn prefetch_entries(&self) {
        if let Self::Bucket(entries, _) = self {
            prefetch_value(&**entries);
        }
    }

    /// As `clone_from`, but it touches no count of what the two already share.
    #[inline]
    fn make_like(&mut self, other: &Self) {
        match (self, other) {
            (Self::Bucket(own, own_gone), Self::Bucket(entries, gone)) if Arc::ptr_eq(own, entries) => {
                *own_gone = *gone
            }
            (Self::Branch(own), Self::Branch(branch)) if Arc::ptr_eq(own, branch) => {}
            (own, _) => *own = other.clone(),
        }
    }
}

impl Branch {
    fn new(children: [Node; BRANCH_WIDTH]) -> Arc<Self> {
        Arc::new(Self { children, spare: Mutex::new(None) })
    }

    /// Makes a copy out of the spare, if there is one that no snapshot holds any longer.
    fn copy_from_spare(&self) -> Option<Arc<Self>> {
        let mut spare = self.spare.lock().take()?;
        let children = &mut Arc::get_mut(&mut spare)?.children;
        children.iter_mut().zip(&self.children).for_each(|(old, new)| old.make_like(new));
        Some(spare)
    }
}

/// The children of a branch, for a change of `name`.
///
/// A new copy counts itself in all 16 children, and the old version takes its counts back when it is
/// dropped. In a large map each of those is a wait for memory, and together they are half of a change.
/// So the old version is kept as a spare, and the next change brings up to date the few children that differ.
fn unshare<'a>(branch: &'a mut Arc<Branch>, shift: u32, name: &[u8]) -> &'a mut [Node; BRANCH_WIDTH] {
    if Arc::strong_count(branch) > 1 {
        let copy = branch.copy_from_spare().unwrap_or_else(|| Branch::new(branch.children.clone()));
        let old = std::mem::replace(branch, copy);
        if shift >= SPARE_LEVEL_MIN * BITS_PER_LEVEL {
            *branch.spare.lock() = Some(old);
        }
    }
    let branch = Arc::get_mut(branch).expect("no snapshot has the copy");
    if name.len() > LINGERING_NAME_BYTES_MAX {
        *branch.spare.get_mut() = None;
    }
    &mut branch.children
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
                Node::Branch(branch) => node = &branch.children[child_index(hash, shift)],
                Node::Bucket(entries, gone) => {
                    return gone.find(entries, hash, name).map(|at| &entries[at].subscribers);
                }
            }
            shift += BITS_PER_LEVEL;
        }
    }

    /// Brings the entries of `names` into the cache.
    #[inline]
    pub fn warm<'a>(&self, names: impl Iterator<Item = &'a [u8]>) {
        self.descend_together(names, |_, child| prefetch_value(child), Node::prefetch_entries);
    }

    /// As [`NameMap::warm`], for all that a change of each name reads.
    pub fn warm_for_changes<'a>(&self, names: impl Iterator<Item = &'a [u8]>) {
        let at_branch = |branch: &Branch, child: &Node| {
            match child {
                Node::Empty => {}
                Node::Bucket(entries, _) => prefetch_shared(entries),
                Node::Branch(below) => prefetch_shared(below),
            }
            branch.spare.lock().iter().for_each(prefetch_shared);
        };
        self.descend_together(names, at_branch, |_| {});
    }

    /// Shows `at_branch` each branch on the way to a name, with the child that the way goes on to.
    #[inline(always)]
    fn descend_together<'a>(
        &self,
        names: impl Iterator<Item = &'a [u8]>,
        at_branch: impl Fn(&Branch, &Node),
        at_end: impl Fn(&Node),
    ) {
        if self.len < WARMED_NAMES_MIN {
            return;
        }
        step_together(names.map(|name| (&self.root, HASHER.hash_one(name))), |(node, hash)| {
            let Node::Branch(branch) = node else {
                at_end(node);
                return None;
            };
            let child = &branch.children[child_index(hash, 0)];
            at_branch(branch, child);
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
            Node::Bucket(entries, Gone(0)) => {
                entries.iter().try_for_each(|entry| visit(&entry.name, &entry.subscribers))
            }
            root => walk(root, visit),
        }
    }
}

fn join(node: &mut Node, shift: u32, new: Entry, slot: Slot) -> bool {
    *node = match node {
        Node::Empty => Node::bucket([new]),
        Node::Branch(branch) => {
            let child = &mut unshare(branch, shift, &new.name)[child_index(new.hash, shift)];
            return join(child, shift + BITS_PER_LEVEL, new, slot);
        }
        Node::Bucket(entries, gone) => {
            if let Some(at) = gone.find(entries, new.hash, &new.name) {
                Arc::make_mut(entries)[at].subscribers.insert(slot);
                return false;
            }
            if *gone != Gone(0) {
                Node::bucket(gone.others(entries).map(|(_, entry)| entry.clone()).chain([new]))
            } else if entries.len() < BUCKET_ENTRIES_MAX || shift == u64::BITS {
                Node::bucket(entries.iter().cloned().chain([new]))
            } else {
                split(entries.iter().cloned().chain([new]), shift)
            }
        }
    };
    true
}

fn split(entries: impl Iterator<Item = Entry>, shift: u32) -> Node {
    let mut buckets: [Vec<Entry>; BRANCH_WIDTH] = Default::default();
    entries.for_each(|entry| buckets[child_index(entry.hash, shift)].push(entry));
    Node::Branch(Branch::new(
        buckets.map(|bucket| if bucket.is_empty() { Node::Empty } else { Node::bucket(bucket) }),
    ))
}

fn leave(node: &mut Node, shift: u32, hash: u64, name: &[u8], slot: Slot) -> Remaining {
    const HELD: &str = "only a name that was joined is left";
    let (remaining, is_empty) = match node {
        Node::Empty => unreachable!("{HELD}"),
        Node::Branch(branch) => {
            let children = unshare(branch, shift, name);
            let remaining =
                leave(&mut children[child_index(hash, shift)], shift + BITS_PER_LEVEL, hash, name, slot);
            (remaining, children.iter().all(|child| matches!(child, Node::Empty)))
        }
        Node::Bucket(entries, gone) => {
            let at = gone.find(entries, hash, name).expect(HELD);
            if entries[at].subscribers.count() > 1 {
                return Arc::make_mut(entries)[at].subscribers.remove(slot);
            }
            let left = entries.len() - gone.0.count_ones() as usize - 1;
            if 2 * left >= entries.len() && at < u32::BITS as usize && name.len() <= LINGERING_NAME_BYTES_MAX
            {
                gone.0 |= 1 << at;
            } else if left > 0 {
                let others = gone.others(entries).filter(|(other, _)| *other != at);
                *node = Node::bucket(others.map(|(_, entry)| entry.clone()));
            }
            (Remaining::Nobody, left == 0)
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
        Node::Bucket(entries, gone) => {
            gone.others(entries).try_for_each(|(_, entry)| visit(&entry.name, &entry.subscribers))
        }
        Node::Branch(branch) => branch.children.iter().try_for_each(|child| walk(child, visit)),
    }
}

#[cfg(test)]
mod tests;
