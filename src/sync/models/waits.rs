//! The waits for the control plane, which is a line with one permit, and for room in the log.
//!
//! A lost wake-up leaves a thread waiting, which loom reports as a deadlock.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::thread;

use super::model;
use crate::gate::Gate;
use crate::line::{Arrival, Line};
use crate::queue::Queue;

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn the_control_plane_has_one_holder_at_a_time_and_serves_every_waiter() {
    model(3, || {
        // loom fails the model if two threads reach the cell with no order between them.
        let shared = std::rc::Rc::new((Line::new(1), UnsafeCell::new(())));
        let holders = [Arrival::New, Arrival::Returning].map(|arrival| {
            let shared = std::rc::Rc::clone(&shared);
            thread::spawn(move || {
                let _permit = block_on(shared.0.enter(arrival));
                shared.1.with_mut(|_| {});
            })
        });
        if let Some(_permit) = shared.0.try_enter() {
            shared.1.with_mut(|_| {});
        }
        holders.into_iter().for_each(|holder| holder.join().unwrap());

        let only = shared.0.try_enter();
        assert!(only.is_some() && shared.0.try_enter().is_none());
    });
}

#[test]
fn a_waiter_that_is_cancelled_as_its_turn_comes_passes_the_control_plane_on() {
    model(3, || {
        let line = Arc::new(Line::new(1));
        let held = line.try_enter().unwrap();
        let (killed, patient) = (Arc::clone(&line), Arc::clone(&line));
        let killed = thread::spawn(move || drop(poll_once(pin!(killed.enter(Arrival::New)))));
        let patient = thread::spawn(move || drop(block_on(patient.enter(Arrival::New))));
        drop(held);
        killed.join().unwrap();
        patient.join().unwrap();

        let only = line.try_enter();
        assert!(only.is_some() && line.try_enter().is_none());
    });
}

#[test]
fn newcomers_and_those_who_return_are_served_alternately_and_each_in_order() {
    model(1, || {
        let line = Line::new(1);
        let mut held = line.try_enter();
        let arrivals =
            [Arrival::Returning, Arrival::Returning, Arrival::Returning, Arrival::New, Arrival::New];
        let mut waiters: Vec<_> =
            arrivals.map(|arrival| Box::pin(line.enter(arrival))).into_iter().enumerate().collect();
        waiters.iter_mut().for_each(|(_, waiter)| assert!(poll_once(waiter.as_mut()).is_pending()));

        let mut served = Vec::new();
        while held.take().is_some() {
            waiters.retain_mut(|(number, waiter)| {
                let Poll::Ready(permit) = poll_once(waiter.as_mut()) else { return true };
                held = Some(permit);
                served.push(*number);
                false
            });
        }
        assert_eq!(served, [3, 0, 4, 1, 2]);
    });
}

#[test]
fn room_that_a_lane_makes_reaches_a_publisher_behind_one_that_gives_up() {
    model(2, || {
        let (queue, mut cursors) = Queue::new((), 1);
        queue.append_if((), (), 1, |_, _| true).unwrap();
        let gate = Arc::new(Gate::default());
        let publisher = |is_patient: bool| {
            let (queue, gate) = (Arc::clone(&queue), Arc::clone(&gate));
            thread::spawn(move || {
                let passing = gate.pass(Arrival::New, || queue.backlog() == 0);
                if is_patient {
                    drop(block_on(passing));
                    assert_eq!(queue.backlog(), 0);
                } else {
                    let _ = poll_once(pin!(passing));
                }
            })
        };
        let publishers = [false, true].map(publisher);
        cursors[0].read(|()| true);
        queue.reclaim();
        gate.look_again();
        publishers.into_iter().for_each(|publisher| publisher.join().unwrap());

        assert!(!gate.has_waiters());
    });
}
