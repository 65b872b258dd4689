//! The claim on a lane.

use std::future::poll_fn;
use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::thread;

use super::model;
use crate::claim::{Claim, Held};

/// A lane whose work is to copy the count of appends. That is relaxed, so only the claim orders it.
struct Lane {
    appended: AtomicUsize,
    taken_up: Claim<usize>,
}

impl Lane {
    fn new() -> Arc<Self> {
        Arc::new(Self { appended: AtomicUsize::new(0), taken_up: Claim::new(0) })
    }

    fn append(&self) -> Option<Held<'_, usize>> {
        self.appended.fetch_add(1, Relaxed);
        self.taken_up.notify()
    }

    /// Works until the claim can be released, and returns what was taken up.
    fn run(&self, mut held: Held<'_, usize>) -> usize {
        loop {
            let seen = held.with(|taken_up| {
                *taken_up = self.appended.load(Relaxed);
                *taken_up
            });
            match held.release() {
                Ok(()) => return seen,
                Err(kept) => held = kept,
            }
        }
    }
}

#[test]
fn no_work_is_left_behind_when_publishers_race_for_a_lane() {
    model(3, || {
        let lane = Lane::new();
        let publish = |lane: Arc<Lane>| move || lane.append().map(|held| lane.run(held));
        let others = [(); 2].map(|()| thread::spawn(publish(Arc::clone(&lane))));
        publish(Arc::clone(&lane))();
        others.into_iter().for_each(|other| _ = other.join().unwrap());

        assert_eq!(lane.taken_up.notify().expect("the lane is idle").with(|taken_up| *taken_up), 3);
    });
}

#[test]
fn a_lane_that_is_handed_over_wakes_its_task() {
    model(3, || {
        let lane = Lane::new();
        let publishers = [(); 2].map(|()| {
            let lane = Arc::clone(&lane);
            thread::spawn(move || lane.append().map(Held::hand_over))
        });
        // A lost wake-up leaves this waiting, which loom reports as a deadlock.
        while lane.run(loom::future::block_on(poll_fn(|context| lane.taken_up.poll_handed(context)))) < 2 {}
        publishers.into_iter().for_each(|publisher| _ = publisher.join().unwrap());
    });
}
