//! The log's queue.

use std::sync::Arc;

use loom::thread;

use super::model;
use crate::queue::{Cursor, Queue};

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
        assert_eq!((cursors[0].end(), cursors[0].position()), (2, 2));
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
