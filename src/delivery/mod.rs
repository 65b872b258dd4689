//! Lanes: each follows the log and owns the output of a share of the subscribers.
//!
//! A lane is run by whoever holds its [`Claim`]. That is first the publisher which found it idle,
//! so that a lone message goes out with no task switch, and the lane's own task for any work beyond
//! one slice.

mod backlog;
mod gather;
mod intake;
mod lane;
mod limits;
mod outbox;
mod picks;
mod store;
mod writing;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use crate::budget::Meter;
use crate::client::Gauge;
use crate::log::{Cursor, Log};
use crate::protocol::frame::{Frame, Via};
use crate::routing::LaneSet;
use crate::settings::Settings;
use crate::stats::Stats;
use crate::sync::{Claim, Held};
use lane::{Lane, Progress, SLICE_WRITES_MAX};

/// Where a subscriber is told of messages that it lost.
pub const LOST_CHANNEL: &[u8] = b"__fanwire__:lost";

/// The payload on [`LOST_CHANNEL`] when the number is not known.
pub const UNKNOWN_LOSS: &str = "unknown";

/// How many sockets a publisher writes itself, before its reply and the lanes' tasks.
const PUBLISHER_WRITES_MAX: usize = 4;

fn loss_notice(payload: &str) -> Frame<'_> {
    Frame { via: Via::Channel, channel: LOST_CHANNEL, payload: payload.as_bytes() }
}

/// What a lane needs from the rest of the server while it runs.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub log: &'a Log,
    pub settings: &'a Settings,
    pub stats: &'a Stats,
}

/// Work for a lane that does not come from the log.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Chore {
    /// Hold the backlogs against the limits, which time or `CONFIG SET` may have changed.
    CheckLimits = 1,
    /// Give back memory that was kept for reuse.
    Shrink = 2,
}

/// The part of a lane that others reach without its claim.
#[derive(Debug, Default)]
pub struct Mailbox {
    /// Outboxes whose sockets have room again.
    writable: SegQueue<u32>,
    chores: AtomicU8,
    /// Slot indexes that the lane has let go of, for the control plane to reuse.
    pub free_indexes: SegQueue<u32>,
    /// Subscribers whose sockets do not keep up. Written by the lane.
    pub lagging: Gauge,
}

struct Port {
    claim: CachePadded<Claim<Lane>>,
    mailbox: Mailbox,
}

/// All lanes of a server.
pub struct Lanes(Box<[Arc<Port>]>);

impl Lanes {
    pub fn new(cursors: Vec<Cursor>, meter: &Arc<Meter>) -> Self {
        let port = |(number, cursor)| {
            Arc::new_cyclic(|port| Port {
                claim: CachePadded::new(Claim::new(Lane::new(number, cursor, port.clone(), meter))),
                mailbox: Mailbox::default(),
            })
        };
        Self(cursors.into_iter().enumerate().map(port).collect())
    }

    pub fn mailbox(&self, lane: usize) -> &Mailbox {
        &self.0[lane].mailbox
    }

    pub fn lagging_subscribers(&self) -> usize {
        self.0.iter().map(|port| port.mailbox.lagging.get()).sum()
    }

    /// Runs one slice, in all, of those of `lanes` that are idle, and leaves the rest to their
    /// tasks. Never waits.
    #[inline]
    pub fn deliver(&self, lanes: LaneSet, around: Surroundings<'_>) {
        let mut writes_left = PUBLISHER_WRITES_MAX;
        for port in lanes.iter().map(|lane| &*self.0[lane]) {
            if let Some(unfinished) =
                port.claim.notify().and_then(|held| port.run(held, around, &mut writes_left))
            {
                unfinished.hand_over();
            }
        }
    }

    /// Leaves the work to the lanes' tasks.
    pub fn wake(&self, lanes: LaneSet) {
        lanes.iter().for_each(|lane| self.0[lane].wake());
    }

    pub fn request(&self, chore: Chore) {
        for port in &self.0 {
            // The claim's own ordering publishes this.
            port.mailbox.chores.fetch_or(chore as u8, Ordering::Relaxed);
            port.wake();
        }
    }

    /// The task of one lane. `with_surroundings` lends it the current settings for each slice.
    pub async fn serve(&self, lane: usize, with_surroundings: impl Fn(&mut dyn FnMut(Surroundings<'_>))) {
        let port = &*self.0[lane];
        loop {
            let mut unfinished = Some(poll_fn(|context| port.claim.poll_handed(context)).await);
            loop {
                with_surroundings(&mut |around| {
                    unfinished =
                        unfinished.take().and_then(|held| port.run(held, around, &mut { SLICE_WRITES_MAX }));
                });
                if unfinished.is_none() {
                    break;
                }
                // Tokio polls for input before it comes back to a task that yielded.
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Port {
    /// Works until the lane is idle and released, or the slice is used up and the claim is returned.
    #[inline]
    fn run<'a>(
        &self,
        mut held: Held<'a, Lane>,
        around: Surroundings<'_>,
        writes_left: &mut usize,
    ) -> Option<Held<'a, Lane>> {
        while *writes_left > 0 {
            if held.with(|lane| lane.run_slice(&self.mailbox, around, writes_left)) == Progress::MoreToDo {
                break;
            }
            held = held.release().err()?;
            // Looking again counts as work, or a stream of notifications could keep this thread here.
            *writes_left = writes_left.saturating_sub(1);
        }
        Some(held)
    }

    fn wake(&self) {
        if let Some(held) = self.claim.notify() {
            held.hand_over();
        }
    }
}
