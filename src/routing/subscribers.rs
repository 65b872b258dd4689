//! The subscribers of one channel or pattern, as a copy-on-write snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// One bit of a [`LaneSet`] for each.
pub const LANES_MAX: usize = 64;
const INDEX_BITS: u32 = u32::BITS - LANES_MAX.ilog2();

/// A join or a leave copies one leaf and the branches above it, so both stay small.
const LEAF_SLOTS_MAX: usize = 256;
const BRANCH_CHILDREN_MAX: usize = 16;

/// A subscriber's place: its lane, and an index within that lane. Slots sort by lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(u32);

impl Slot {
    /// How many subscribers a lane can hold.
    pub const INDEXES: usize = 1 << INDEX_BITS;

    pub fn new(lane: usize, index: usize) -> Self {
        assert!(lane < LANES_MAX && index < Self::INDEXES);
        Self((lane << INDEX_BITS | index) as u32)
    }

    #[inline]
    pub fn lane(self) -> usize {
        (self.0 >> INDEX_BITS) as usize
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize % Self::INDEXES
    }
}

/// A set of lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u64);

impl LaneSet {
    pub fn of(lane: usize) -> Self {
        Self(1 << lane)
    }

    /// The lanes `0..count`.
    pub fn first(count: usize) -> Self {
        Self(u64::MAX >> (LANES_MAX - count))
    }

    pub fn contains(self, lane: usize) -> bool {
        self.0 & 1 << lane != 0
    }

    pub fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let lane = (self.0 != 0).then_some(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(lane)
        })
    }
}

/// A set of slots that is never empty. A clone is a snapshot: later changes do not show in it.
#[derive(Clone, Debug)]
pub enum Subscribers {
    One(Slot),
    Many(Arc<Tree>),
}

/// Tells the versions of one list from those of any other, for as long as it has several slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListId(u64);

impl ListId {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// Lists that are made one after another have consecutive numbers.
    #[inline]
    pub fn number(self) -> u64 {
        self.0
    }
}

/// A B-tree of slots. Nodes go away when they are empty and are never merged: slots are reused, so
/// the tree's size is bounded by the number of connections.
#[derive(Clone, Debug)]
pub struct Tree {
    id: ListId,
    len: usize,
    lanes: LaneSet,
    root: Node,
}

#[derive(Clone, Debug)]
enum Node {
    Leaf(Vec<Slot>),
    /// Each child with the least slot that it may hold. The first child also takes lesser ones.
    Branch(Vec<(Slot, Arc<Node>)>),
}

impl Subscribers {
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Many(tree) => tree.len,
        }
    }

    #[inline]
    pub fn lanes(&self) -> LaneSet {
        match self {
            Self::One(slot) => LaneSet::of(slot.lane()),
            Self::Many(tree) => tree.lanes,
        }
    }

    #[inline]
    pub fn id(&self) -> Option<ListId> {
        match self {
            Self::One(_) => None,
            Self::Many(tree) => Some(tree.id),
        }
    }

    /// Whether both are one snapshot. Equal sets that were built apart are not.
    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::One(a), Self::One(b)) => a == b,
            (Self::Many(a), Self::Many(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }

    pub fn contains(&self, slot: Slot) -> bool {
        match self {
            Self::One(only) => *only == slot,
            Self::Many(tree) => tree.root.first_from(slot) == Some(slot),
        }
    }

    /// Visits the slots of one lane, a sorted chunk at a time.
    #[inline]
    pub fn for_each_chunk(&self, lane: usize, mut visit: impl FnMut(&[Slot])) {
        match self {
            _ if !self.lanes().contains(lane) => {}
            Self::One(slot) => visit(std::slice::from_ref(slot)),
            Self::Many(tree) => tree.root.for_each_chunk(lane, &mut visit),
        }
    }

    /// Adds a slot that is not in the set.
    pub fn insert(&mut self, slot: Slot) {
        match self {
            Self::One(other) => {
                let root = Node::Leaf(vec![slot.min(*other), slot.max(*other)]);
                let mut lanes = LaneSet::of(slot.lane());
                lanes.add(LaneSet::of(other.lane()));
                *self = Self::Many(Arc::new(Tree { id: ListId::new(), len: 2, lanes, root }));
            }
            Self::Many(tree) => {
                let tree = Arc::make_mut(tree);
                tree.len += 1;
                tree.lanes.add(LaneSet::of(slot.lane()));
                if let Some(upper) = tree.root.insert(slot) {
                    let lower = std::mem::replace(&mut tree.root, Node::Leaf(Vec::new()));
                    tree.root = Node::Branch(vec![(Slot(0), Arc::new(lower)), upper]);
                }
            }
        }
    }

    /// Removes a slot that is in the set.
    #[must_use]
    pub fn remove(&mut self, slot: Slot) -> Remaining {
        let Self::Many(tree) = self else { return Remaining::Nobody };
        let tree = Arc::make_mut(tree);
        tree.root.remove(slot);
        tree.len -= 1;
        if tree.root.first_from(Slot::new(slot.lane(), 0)).is_none_or(|next| next.lane() != slot.lane()) {
            tree.lanes.0 &= !LaneSet::of(slot.lane()).0;
        }
        if let (1, Some(last)) = (tree.len, tree.root.first_from(Slot(0))) {
            *self = Self::One(last);
        }
        Remaining::Others
    }
}

/// Who is left after a removal. With `Nobody`, the set must be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remaining {
    Others,
    Nobody,
}

fn child_for(children: &[(Slot, Arc<Node>)], slot: Slot) -> usize {
    children[1..].partition_point(|(least, _)| *least <= slot)
}

impl Node {
    /// Returns the upper half if the node had to split.
    fn insert(&mut self, slot: Slot) -> Option<(Slot, Arc<Node>)> {
        match self {
            Self::Leaf(slots) => {
                slots.insert(slots.partition_point(|other| *other < slot), slot);
                let upper = (slots.len() > LEAF_SLOTS_MAX).then(|| slots.split_off(slots.len() / 2))?;
                Some((upper[0], Arc::new(Self::Leaf(upper))))
            }
            Self::Branch(children) => {
                let at = child_for(children, slot);
                let sibling = Arc::make_mut(&mut children[at].1).insert(slot)?;
                children.insert(at + 1, sibling);
                let upper =
                    (children.len() > BRANCH_CHILDREN_MAX).then(|| children.split_off(children.len() / 2))?;
                Some((upper[0].0, Arc::new(Self::Branch(upper))))
            }
        }
    }

    /// Returns whether the node is now empty.
    fn remove(&mut self, slot: Slot) -> bool {
        match self {
            Self::Leaf(slots) => {
                slots.remove(slots.partition_point(|other| *other < slot));
                slots.is_empty()
            }
            Self::Branch(children) => {
                let at = child_for(children, slot);
                if Arc::make_mut(&mut children[at].1).remove(slot) {
                    children.remove(at);
                }
                children.is_empty()
            }
        }
    }

    fn first_from(&self, least: Slot) -> Option<Slot> {
        match self {
            Self::Leaf(slots) => slots.get(slots.partition_point(|slot| *slot < least)).copied(),
            Self::Branch(children) => {
                children[child_for(children, least)..].iter().find_map(|(_, child)| child.first_from(least))
            }
        }
    }

    fn for_each_chunk(&self, lane: usize, visit: &mut impl FnMut(&[Slot])) {
        match self {
            Self::Leaf(slots) => {
                let slots = &slots[slots.partition_point(|slot| slot.lane() < lane)..];
                visit(&slots[..slots.partition_point(|slot| slot.lane() == lane)]);
            }
            Self::Branch(children) => {
                let first = child_for(children, Slot::new(lane, 0));
                let last = child_for(children, Slot::new(lane, Slot::INDEXES - 1));
                children[first..=last].iter().for_each(|(_, child)| child.for_each_chunk(lane, visit));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn assert_holds(subscribers: &Subscribers, expected: &BTreeSet<Slot>) {
        let mut found = Vec::new();
        for lane in subscribers.lanes().iter() {
            let before = found.len();
            subscribers.for_each_chunk(lane, |chunk| found.extend_from_slice(chunk));
            assert!(found.len() > before && found[before..].iter().all(|slot| slot.lane() == lane));
        }
        assert!(found.iter().eq(expected));
        assert_eq!(subscribers.count(), expected.len());
    }

    #[test]
    fn behaves_as_a_set_and_leaves_snapshots_alone() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut slots: Vec<_> = (0..12_000).map(|n| Slot::new([0, 1, 7, 63][n % 4], n / 4)).collect();
        random.shuffle(&mut slots);
        let (mut subscribers, mut model) = (Subscribers::One(slots[0]), BTreeSet::from([slots[0]]));
        let mut snapshots = Vec::new();
        let mut steps = slots[1..].to_vec();
        steps.extend((0..20_000).map(|_| slots[random.usize(1..slots.len())]));
        // Emptying the set in order removes whole nodes and lanes, and refilling reuses their ranges.
        let mut in_order = slots[1..].to_vec();
        in_order.sort();
        for (step, slot) in steps.into_iter().chain(in_order.repeat(3)).enumerate() {
            assert_eq!(subscribers.contains(slot), model.contains(&slot));
            if model.remove(&slot) {
                assert_eq!(subscribers.remove(slot), Remaining::Others);
            } else {
                model.insert(slot);
                subscribers.insert(slot);
            }
            if step % 2000 == 0 {
                snapshots.push((subscribers.clone(), model.clone()));
            }
        }
        while model.len() > 1 {
            assert_eq!(subscribers.remove(model.pop_first().unwrap()), Remaining::Others);
            if model.len() % 1000 == 1 {
                assert_holds(&subscribers, &model);
            }
        }
        assert_eq!(subscribers.remove(model.pop_first().unwrap()), Remaining::Nobody);
        snapshots.iter().for_each(|(snapshot, model)| assert_holds(snapshot, model));
    }
}
