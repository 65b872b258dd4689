//! A fair semaphore for tasks. A wait costs no thread, and dropping the future cancels it.
//!
//! Those who are back for more wait apart from newcomers, and the two queues are served alternately.
//! So a newcomer does not wait behind hundreds who each have a long job, and cannot starve them.
//!
//! Invariant: a permit is free only while nobody waits. One that is given back goes straight to the
//! next waiter, who learns of it by finding its number gone from the queue.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::primitives::{Arc, Mutex};

/// Which queue a task joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    New,
    /// It has just had a permit, and has more to do.
    Returning,
}

#[derive(Clone)]
pub struct Line(Arc<Mutex<State>>);

struct State {
    free_permits: usize,
    /// By [`Arrival`], and then by ticket number.
    queues: [BTreeMap<u64, Waker>; 2],
    next_number: u64,
    /// The queue that is served next, unless it is empty.
    due_queue: usize,
}

/// Goes to the next waiter when it is dropped.
#[must_use]
pub struct Permit(Line);

/// A place in a queue.
struct Ticket<'a> {
    line: &'a Line,
    queue: usize,
    /// Set from joining the queue until the permit is taken.
    number: Option<u64>,
}

impl Line {
    pub fn new(permits: usize) -> Self {
        let state = State { free_permits: permits, queues: Default::default(), next_number: 0, due_queue: 0 };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Never overtakes a waiter.
    pub fn try_enter(&self) -> Option<Permit> {
        let mut state = self.0.lock();
        state.free_permits = state.free_permits.checked_sub(1)?;
        Some(Permit(self.clone()))
    }

    pub async fn enter(&self, arrival: Arrival) -> Permit {
        let mut ticket = Ticket { line: self, queue: arrival as usize, number: None };
        poll_fn(|context| ticket.poll_admitted(context)).await;
        Permit(self.clone())
    }

    fn give_back(&self) {
        let mut state = self.0.lock();
        let order = [state.due_queue, 1 - state.due_queue];
        match order.into_iter().find_map(|queue| Some((queue, state.queues[queue].pop_first()?.1))) {
            Some((queue, waker)) => {
                state.due_queue = 1 - queue;
                drop(state);
                waker.wake();
            }
            None => state.free_permits += 1,
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.give_back();
    }
}

impl Ticket<'_> {
    fn poll_admitted(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = self.line.0.lock();
        match self.number {
            None if state.free_permits > 0 => {
                debug_assert!(state.queues.iter().all(BTreeMap::is_empty));
                state.free_permits -= 1;
                return Poll::Ready(());
            }
            None => {
                let number = state.next_number;
                state.next_number += 1;
                state.queues[self.queue].insert(number, context.waker().clone());
                self.number = Some(number);
            }
            Some(number) => match state.queues[self.queue].get_mut(&number) {
                Some(waker) => waker.clone_from(context.waker()),
                None => {
                    self.number = None;
                    return Poll::Ready(());
                }
            },
        }
        Poll::Pending
    }
}

impl Drop for Ticket<'_> {
    /// A waiter that gives up just as its turn has come must pass the permit on.
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let waker = self.line.0.lock().queues[self.queue].remove(&number);
        if waker.is_none() {
            self.line.give_back();
        }
    }
}
