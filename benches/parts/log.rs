//! Publishers that do nothing but append. Their rate is the ceiling that one log puts on entries.

use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use criterion::{BenchmarkId, Criterion, Throughput};
use fanwire::internals::Queue;

/// A reader catches up after this many appends of one publisher, as a lane would.
const READ_EVERY: u64 = 64;

/// The time that `publishers` threads take for `appends` in all.
fn race(publishers: u64, appends: u64, append: impl Fn() + Sync, read: impl Fn() + Sync) -> Duration {
    let start_line = Barrier::new(publishers as usize + 1);
    let start = std::thread::scope(|scope| {
        for _ in 0..publishers {
            scope.spawn(|| {
                start_line.wait();
                for number in 0..appends.div_ceil(publishers) {
                    append();
                    if number % READ_EVERY == 0 {
                        read();
                    }
                }
            });
        }
        let start = Instant::now();
        start_line.wait();
        start
    });
    start.elapsed()
}

fn on_the_log(publishers: u64, appends: u64) -> Duration {
    let (queue, mut cursors) = Queue::new(Arc::new(()), 1);
    let cursor = Mutex::new(cursors.remove(0));
    let append =
        || assert!(queue.append_if(queue.state(), (), 1, |last, new| Arc::ptr_eq(last, new)).is_some());
    race(publishers, appends, append, || {
        if let Ok(mut cursor) = cursor.try_lock() {
            while cursor.read(|()| true).is_some() {}
            queue.reclaim();
        }
    })
}

/// The same queue in safe Rust, with arc-swap for its links. It shows what the epoch buys.
fn on_arc_swap_links(publishers: u64, appends: u64) -> Duration {
    struct Node {
        next: ArcSwapOption<Node>,
        state: Arc<()>,
    }
    impl Drop for Node {
        /// A publisher that was preempted can hold the start of a chain too long to free by recursion.
        fn drop(&mut self) {
            let mut next = std::mem::take(&mut self.next).into_inner();
            while let Some(mut node) = next.and_then(Arc::into_inner) {
                next = std::mem::take(&mut node.next).into_inner();
            }
        }
    }
    let first = Arc::new(Node { next: ArcSwapOption::empty(), state: Arc::new(()) });
    let (tail, cursor) = (ArcSwap::new(Arc::clone(&first)), Mutex::new(first));
    let append = || {
        let new = Arc::new(Node { next: ArcSwapOption::empty(), state: Arc::clone(&tail.load().state) });
        loop {
            let last = tail.load();
            let winner = last.next.compare_and_swap(&None::<Arc<Node>>, Some(Arc::clone(&new)));
            tail.compare_and_swap(&last, Arc::clone(winner.as_ref().unwrap_or(&new)));
            if winner.is_none() {
                return;
            }
        }
    };
    let read = || {
        if let Ok(mut cursor) = cursor.try_lock() {
            while let Some(next) = cursor.next.load_full() {
                *cursor = next;
            }
        }
    };
    let time = race(publishers, appends, append, read);
    read();
    time
}

pub fn appending(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("log_append");
    group.throughput(Throughput::Elements(1));
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    for publishers in [1, 2, 4, 8, 16].into_iter().filter(|&publishers| publishers <= cores.max(2)) {
        group.bench_function(BenchmarkId::new("epoch", publishers), |bencher| {
            bencher.iter_custom(|appends| on_the_log(publishers, appends))
        });
        group.bench_function(BenchmarkId::new("arc-swap", publishers), |bencher| {
            bencher.iter_custom(|appends| on_arc_swap_links(publishers, appends));
        });
    }
}
