//! Merges all subscriptions into one queue, in the order of the wire.
//!
//! async-nats gives each subscription a queue of its own. Read in any ordinary way, they would reorder one
//! publisher's messages on different channels, and a full one drops messages. So each subscription gets a waker
//! that empties it on the spot: the client wakes it for every message, before it reads the next.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::unconstrained;

/// A message, with the subject of the subscription that it came for.
pub type Arrival = (Arc<str>, Message);

#[derive(Default)]
pub struct Funnel {
    arrivals: Mutex<Vec<Arrival>>,
    /// Also signalled for the client's events.
    pub news: Notify,
}

/// Unsubscribes when it is dropped, which must be inside the client's runtime.
pub struct Tap(Arc<Pump>);

struct Pump {
    subject: Arc<str>,
    subscriber: Mutex<Option<Subscriber>>,
    funnel: Arc<Funnel>,
}

impl Funnel {
    /// Must be called on the one thread that runs the client.
    pub fn tap(self: &Arc<Self>, subject: Arc<str>, subscriber: Subscriber) -> Tap {
        let pump = Arc::new(Pump { subject, subscriber: Mutex::new(Some(subscriber)), funnel: self.clone() });
        pump.clone().wake();
        Tap(pump)
    }

    pub fn take(&self) -> Vec<Arrival> {
        mem::take(&mut self.arrivals.lock())
    }
}

impl Wake for Pump {
    fn wake(self: Arc<Self>) {
        // With one thread, the lock can only be held further up this stack, by a call that will poll again.
        let Some(mut subscriber) = self.subscriber.try_lock() else { return };
        let Some(subscriber) = subscriber.as_mut() else { return };
        let waker = Waker::from(self.clone());
        let mut context = Context::from_waker(&waker);
        // Unconstrained, or the client's spent budget would put this off until after later messages.
        while let Poll::Ready(Some(message)) = pin!(unconstrained(subscriber.next())).poll(&mut context) {
            let mut arrivals = self.funnel.arrivals.lock();
            arrivals.push((self.subject.clone(), message));
            if arrivals.len() == 1 {
                self.funnel.news.notify_one();
            }
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // The subscriber holds the waker, which holds the subscriber.
        self.0.subscriber.lock().take();
    }
}
