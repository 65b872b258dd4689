//! A lock-free linked queue that many threads append to and a fixed set of cursors read in full.
//!
//! A node holds a body for the cursors, and the state in force after it. An append is one
//! compare-and-swap on the last node's link, and can depend on that node's state, so a reader of
//! the state and a writer of it agree on which came first. `tail` is only a hint, as in the queue
//! of Michael and Scott.
//!
//! Each node has a weight, and its position is the sum of the weights up to it. Invariants:
//!
//! - A cursor reads only bodies past the position it has published, and only nodes from that
//!   position on. So everything before the least published position is the reclaimer's.
//! - Appenders never read a body, and reach nodes only from `tail`, while pinned. A node is retired
//!   after `tail` has passed it, and freed by the epoch once those appenders have unpinned.
//!
//! Bodies therefore go at once, and only the small nodes wait for the epoch.

use std::ops::Range;
use std::ptr;

use crossbeam_utils::CachePadded;

use super::claim::Claim;
use super::primitives::{Arc, AtomicPtr, AtomicU64, Ordering, UnsafeCell, pin};

struct Node<S, B> {
    next: AtomicPtr<Self>,
    position: u64,
    state: S,
    body: UnsafeCell<Option<B>>,
}

/// A pointer to a node that its holder keeps alive by one of the invariants above.
struct NodeRef<S, B>(*mut Node<S, B>);

// SAFETY: a node is read from many threads and dropped on any, which these bounds allow.
unsafe impl<S: Send + Sync, B: Send + Sync> Send for NodeRef<S, B> {}

pub struct Queue<S, B> {
    tail: CachePadded<AtomicPtr<Node<S, B>>>,
    /// How far each cursor has read. Only that cursor writes it.
    read: Box<[CachePadded<AtomicU64>]>,
    /// The oldest node that is not retired. Its body is gone.
    head: Claim<NodeRef<S, B>>,
    /// The position of `head`. Only the reclaimer writes it.
    reclaimed: CachePadded<AtomicU64>,
}

/// One reader's place in the queue.
pub struct Cursor<S, B> {
    queue: Arc<Queue<S, B>>,
    index: usize,
    last_read: NodeRef<S, B>,
}

fn new_node<S, B>(state: S, body: Option<B>) -> *mut Node<S, B> {
    Box::into_raw(Box::new(Node {
        next: AtomicPtr::new(ptr::null_mut()),
        position: 0,
        state,
        body: UnsafeCell::new(body),
    }))
}

impl<S: Send + Sync + 'static, B: Send + Sync + 'static> Queue<S, B> {
    pub fn new(state: S, cursors: usize) -> (Arc<Self>, Vec<Cursor<S, B>>) {
        assert!(cursors > 0);
        let first = new_node(state, None);
        let queue = Arc::new(Self {
            tail: CachePadded::new(AtomicPtr::new(first)),
            read: (0..cursors).map(|_| CachePadded::new(AtomicU64::new(0))).collect(),
            head: Claim::new(NodeRef(first)),
            reclaimed: CachePadded::new(AtomicU64::new(0)),
        });
        let cursor = |index| Cursor { queue: Arc::clone(&queue), index, last_read: NodeRef(first) };
        let cursors = (0..cursors).map(cursor).collect();
        (queue, cursors)
    }

    /// Calls `visit` on the last node, with the thread pinned.
    #[inline]
    fn with_last<R>(&self, visit: impl FnOnce(&Node<S, B>, *mut Node<S, B>) -> R) -> R {
        let _pinned = pin();
        loop {
            // Each Acquire here pairs with the Release that stored the pointer.
            let tail = self.tail.load(Ordering::Acquire);
            // SAFETY: `tail` was not retired when it was loaded, and the thread is pinned.
            let node = unsafe { &*tail };
            let next = node.next.load(Ordering::Acquire);
            if next.is_null() {
                return visit(node, tail);
            }
            self.advance_tail(tail, next);
        }
    }

    #[inline]
    fn advance_tail(&self, from: *mut Node<S, B>, to: *mut Node<S, B>) {
        // Failing means that another thread did it. Acquire then puts that before a retirement.
        let _ = self.tail.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire);
    }

    /// The state after the last node.
    #[inline]
    pub fn state(&self) -> S
    where
        S: Clone,
    {
        self.with_last(|node, _| node.state.clone())
    }

    /// The weight of everything ever appended.
    pub fn position(&self) -> u64 {
        self.with_last(|node, _| node.position)
    }

    /// The position up to which the bodies have been dropped.
    pub fn reclaimed(&self) -> u64 {
        self.reclaimed.load(Ordering::Acquire)
    }

    /// The weight of the bodies that are still held.
    pub fn backlog(&self) -> u64 {
        let reclaimed = self.reclaimed();
        self.position().saturating_sub(reclaimed)
    }

    /// Appends `body`, and `state` with it, if `accepts` agrees. That is given the state of the node
    /// directly before, and may adjust the new one. Returns the positions covered, or `None`.
    pub fn append_if(
        &self,
        state: S,
        body: B,
        weight: u64,
        accepts: impl Fn(&S, &mut S) -> bool,
    ) -> Option<Range<u64>> {
        let weight = weight.max(1);
        let new = new_node(state, Some(body));
        loop {
            let attempt = self.with_last(|last, last_pointer| {
                // SAFETY: the new node is this thread's alone until the swap succeeds.
                let unlinked = unsafe { &mut *new };
                if !accepts(&last.state, &mut unlinked.state) {
                    return Attempt::Refused;
                }
                let end = last.position + weight;
                unlinked.position = end;
                // Release publishes the node to the Acquire loads of `next`.
                if last
                    .next
                    .compare_exchange(ptr::null_mut(), new, Ordering::Release, Ordering::Relaxed)
                    .is_err()
                {
                    return Attempt::Overtaken;
                }
                self.advance_tail(last_pointer, new);
                Attempt::Linked(last.position..end)
            });
            match attempt {
                Attempt::Linked(positions) => return Some(positions),
                Attempt::Overtaken => {}
                Attempt::Refused => {
                    // SAFETY: the node came from `new_node` and was never linked.
                    drop(unsafe { Box::from_raw(new) });
                    return None;
                }
            }
        }
    }

    /// Drops what every cursor has read. If another thread is at it, that one does it instead.
    pub fn reclaim(&self) {
        let Some(mut held) = self.head.notify() else { return };
        loop {
            held.with(|head| self.reclaim_from(head));
            match held.release() {
                Ok(()) => return,
                Err(kept) => held = kept,
            }
        }
    }

    fn reclaim_from(&self, head: &mut NodeRef<S, B>) {
        // Acquire pairs with the Release in `Cursor::read`: those reads are over.
        let read_by_all = self.read.iter().map(|read| read.load(Ordering::Acquire)).min().unwrap_or(0);
        let first = head.0;
        // SAFETY: only the reclaimer retires nodes, and it has not retired `head` or any after it.
        // A node before a position that was read has a successor, whose body no cursor needs now.
        unsafe {
            while (*head.0).position < read_by_all {
                let next = (*head.0).next.load(Ordering::Acquire);
                (*next).body.with_mut(|body| *body = None);
                if self.tail.load(Ordering::Acquire) == head.0 {
                    self.advance_tail(head.0, next);
                }
                head.0 = next;
            }
        }
        let end = head.0;
        if first == end {
            return;
        }
        self.reclaimed.store(read_by_all, Ordering::Release);
        let pinned = pin();
        // SAFETY: `tail` and every cursor have passed these nodes, so only appenders that are pinned
        // now can reach them. `S` and `B` are `Send` and `'static`, so any thread may drop them later.
        unsafe { pinned.defer_unchecked(move || free_nodes(first, end)) };
        // Old states can be large, so they must not wait for this thread's bag to fill.
        pinned.flush();
    }
}

enum Attempt {
    Linked(Range<u64>),
    Overtaken,
    Refused,
}

/// Frees the nodes from `node` up to but not including `end`.
///
/// # Safety
///
/// No thread may reach those nodes any more, and `end` must be null or follow `node`.
unsafe fn free_nodes<S, B>(mut node: *mut Node<S, B>, end: *mut Node<S, B>) {
    while node != end {
        // SAFETY: every node came from `new_node`, and the caller owns this one.
        node = unsafe { Box::from_raw(node) }.next.load(Ordering::Acquire);
    }
}

impl<S, B> Drop for Queue<S, B> {
    fn drop(&mut self) {
        if let Some(mut held) = self.head.notify() {
            // SAFETY: cursors and appenders keep the queue alive, so there are none left.
            held.with(|head| unsafe { free_nodes(head.0, ptr::null_mut()) });
        }
    }
}

impl<S, B> Cursor<S, B> {
    /// Passes the next body to `visit`, if there is one. The cursor moves past it if `visit` returns
    /// `true`, and otherwise offers it again.
    #[inline]
    pub fn read(&mut self, visit: impl FnOnce(&B) -> bool) -> Option<bool> {
        // SAFETY: the node at the published position is not retired, and nor is any after it.
        let next = unsafe { (*self.last_read.0).next.load(Ordering::Acquire) };
        // SAFETY: as above.
        let node = unsafe { next.as_ref() }?;
        // SAFETY: a body past the published position is not dropped, and cursors only read it.
        let is_done = node.body.with(|body| unsafe { &*body }.as_ref().is_none_or(visit));
        if is_done {
            self.last_read.0 = next;
            self.queue.read[self.index].store(node.position, Ordering::Release);
        }
        Some(is_done)
    }

    /// The weight of everything this cursor has read.
    #[inline]
    pub fn position(&self) -> u64 {
        self.queue.read[self.index].load(Ordering::Relaxed)
    }

    /// The weight that this cursor has read and that is still held.
    #[inline]
    pub fn unreclaimed(&self) -> u64 {
        self.position().saturating_sub(self.queue.reclaimed.load(Ordering::Relaxed))
    }
}

impl<S: Send + Sync + 'static, B: Send + Sync + 'static> Cursor<S, B> {
    /// The position that this cursor will have when it has read all that is there now.
    pub fn end(&self) -> u64 {
        self.queue.position()
    }
}
