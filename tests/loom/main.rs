//! loom models of the log's queue and of lane claiming. The code under test is the real source,
//! compiled here against loom's atomics.

#[path = "../../src/sync/claim.rs"]
mod claim;
mod primitives;
#[path = "../../src/sync/queue.rs"]
mod queue;

use std::future::poll_fn;
use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::thread;

use claim::{Claim, Held};
use queue::{Cursor, Queue};

fn model(preemptions: usize, check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(check);
}

fn read_all<S, B: Copy>(cursor: &mut Cursor<S, B>) -> Vec<B> {
    let mut bodies = Vec::new();
    while cursor
        .read(|body| {
            bodies.push(*body);
            true
        })
        .is_some()
    {}
    bodies
}

#[test]
fn cursors_agree_on_one_order_of_racing_appends() {
    model(3, || {
        let (queue, mut cursors) = Queue::new((), 2);
        let appenders = ['a', 'b'].map(|body| {
            let queue = Arc::clone(&queue);
            thread::spawn(move || queue.append_if((), body, 1, |_, _| true).unwrap())
        });
        let mut early = read_all(&mut cursors[0]);
        let covered = appenders.map(|appender| appender.join().unwrap());
        early.extend(read_all(&mut cursors[0]));

        let expected = if covered == [0..1, 1..2] { ['a', 'b'] } else { ['b', 'a'] };
        assert_eq!((early, read_all(&mut cursors[1])), (expected.to_vec(), expected.to_vec()));
        assert_eq!((queue.position(), cursors[0].position()), (2, 2));
    });
}

#[test]
fn a_publish_lands_under_the_routes_that_it_used() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Body {
        Change,
        RoutedBy(u8),
    }
    model(4, || {
        let (queue, mut cursors) = Queue::new(0, 1);
        let control = Arc::clone(&queue);
        let change = thread::spawn(move || control.append_if(1, Body::Change, 1, |_, _| true).unwrap());
        loop {
            let routes = queue.state();
            if queue.append_if(routes, Body::RoutedBy(routes), 1, |last, new| last == new).is_some() {
                break;
            }
        }
        change.join().unwrap();

        let order = read_all(&mut cursors[0]);
        assert!(
            order == [Body::RoutedBy(0), Body::Change] || order == [Body::Change, Body::RoutedBy(1)],
            "{order:?}"
        );
        assert_eq!(queue.state(), 1);
    });
}

#[test]
fn reclaiming_frees_nothing_in_use_and_in_the_end_everything() {
    model(2, || {
        let body = Arc::new(());
        let (queue, cursors) = Queue::new((), 2);
        queue.append_if((), Arc::clone(&body), 1, |_, _| true).unwrap();
        let readers: Vec<_> = cursors
            .into_iter()
            .map(|mut cursor| {
                let queue = Arc::clone(&queue);
                thread::spawn(move || {
                    while cursor.read(|_| true).is_some() {}
                    queue.reclaim();
                    cursor
                })
            })
            .collect();
        queue.append_if((), Arc::clone(&body), 1, |_, _| true).unwrap();
        let cursors: Vec<_> = readers.into_iter().map(|reader| reader.join().unwrap()).collect();

        // No reclaim was lost: what both had read is gone, although they may have met in it.
        let unread = 2 - cursors.iter().map(Cursor::position).min().unwrap();
        assert_eq!((queue.backlog(), Arc::strong_count(&body) as u64), (unread, 1 + unread));
        assert!(cursors.iter().any(|cursor| cursor.unreclaimed() == 0));
        drop((queue, cursors));
        assert_eq!(Arc::strong_count(&body), 1);
    });
}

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
