//! A lane's state, and the order in which it does its work.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use indexmap::IndexSet;

use super::intake::OpenRun;
use super::outbox::{Connection, Outbox, Turn};
use super::picks::Menu;
use super::store::{Span, Store};
use super::{Chore, Mailbox, Port, Surroundings};
use crate::budget::{Charge, Meter};
use crate::log::Cursor;

/// The lane looks for wasteful segments when its store has doubled and grown by this much.
const COMPACTION_STEP_BYTES: usize = 4 * 1024 * 1024;

/// How many sockets are written before publishers are let in again. A write costs as much as a
/// thousand queued deliveries, so frequent reads are what makes the writes large.
const SLICE_WRITES_MIN: usize = 2;
pub const SLICE_WRITES_MAX: usize = 32;

/// An entry has cost its publisher about as much as a write, so this leaves a third of the time for writes.
const ENTRIES_PER_WRITE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Idle,
    MoreToDo,
}

pub struct Lane {
    pub(super) cursor: Cursor,
    pub(super) outputs: Outputs,
    slice_writes: usize,
}

/// Everything but the cursor, which is borrowed while an entry is read.
pub struct Outputs {
    pub(super) number: usize,
    pub(super) port: Weak<Port>,
    pub(super) store: Store,
    /// Both by slot index.
    pub(super) outboxes: Vec<Outbox>,
    pub(super) connections: Vec<Option<Connection>>,
    /// Outboxes to write. One that is no longer [`Turn::Queued`] is skipped.
    pub(super) queue: VecDeque<Queued>,
    pub(super) menu: Menu,
    pub(super) position: u64,
    /// How far the entry at the cursor has been taken up.
    pub(super) runs_taken: usize,
    pub(super) open_run: Option<OpenRun>,
    pub(super) heavy_outboxes: usize,
    pub(super) lagging: IndexSet<u32, ahash::RandomState>,
    pub(super) bookkeeping: Charge,
    pub(super) bookkeeping_bytes: usize,
    pub(super) gather_buffer: Vec<u8>,
    pub(super) picked_spans: Vec<Span>,
    compact_at_bytes: usize,
}

/// An outbox, and where the log and the menu stood when it joined the queue.
pub struct Queued {
    pub index: u32,
    pub position: u64,
    menu_number: u64,
}

/// [`Outputs`] with what it needs to work.
pub struct Shift<'a> {
    pub lane: &'a mut Outputs,
    pub mailbox: &'a Mailbox,
    pub around: Surroundings<'a>,
}

impl Lane {
    pub(super) fn new(number: usize, cursor: Cursor, port: Weak<Port>, meter: &Arc<Meter>) -> Self {
        let outputs = Outputs {
            number,
            port,
            store: Store::new(Arc::clone(meter)),
            outboxes: Vec::new(),
            connections: Vec::new(),
            queue: VecDeque::new(),
            menu: Menu::default(),
            position: 0,
            runs_taken: 0,
            open_run: None,
            heavy_outboxes: 0,
            lagging: IndexSet::default(),
            bookkeeping: meter.charge(0),
            bookkeeping_bytes: 0,
            gather_buffer: Vec::new(),
            picked_spans: Vec::new(),
            compact_at_bytes: COMPACTION_STEP_BYTES,
        };
        Self { cursor, outputs, slice_writes: SLICE_WRITES_MIN }
    }

    /// Takes up new entries, and then writes to the next few subscribers in the round.
    pub fn run_slice(
        &mut self,
        mailbox: &Mailbox,
        around: Surroundings<'_>,
        writes_left: &mut usize,
    ) -> Progress {
        let mut shift = Shift { lane: &mut self.outputs, mailbox, around };
        while let Some(index) = mailbox.writable.pop() {
            if shift.lane.outboxes[index as usize].turn == Turn::Blocked {
                shift.lane.enqueue(index as usize);
            }
        }
        let (log_progress, entries) = shift.take_up(&mut self.cursor);
        // While messages keep coming, each look at the input makes the later writes larger. When
        // they do not, looking only costs time.
        let wanted = if entries == 0 { self.slice_writes * 2 } else { entries / ENTRIES_PER_WRITE };
        self.slice_writes = wanted.clamp(SLICE_WRITES_MIN, SLICE_WRITES_MAX);
        *writes_left = self.slice_writes.min(*writes_left);
        if let Some(open) = &mut shift.lane.open_run {
            open.age_in_writes += *writes_left;
        }
        shift.write_slice(writes_left);
        shift.lane.trim_menu();
        around.log.reclaim_behind(&self.cursor);
        shift.do_chores();
        if shift.lane.queue.is_empty() && shift.lane.open_run.is_none() {
            log_progress
        } else {
            Progress::MoreToDo
        }
    }
}

impl Outputs {
    #[inline]
    pub(super) fn enqueue(&mut self, index: usize) {
        self.outboxes[index].turn = Turn::Queued;
        self.queue.push_back(Queued {
            index: index as u32,
            position: self.position,
            menu_number: self.menu.next_number(),
        });
    }

    /// An outbox picks only while it is in the queue, so the first one there has the oldest picks.
    #[inline]
    fn trim_menu(&mut self) {
        let oldest = self.queue.front().map_or(self.menu.next_number(), |first| first.menu_number);
        self.menu.remove_before(oldest, &mut self.store);
    }

    /// Only a lagging subscriber holds a segment for long.
    fn compact(&mut self) {
        for &index in &self.lagging {
            self.outboxes[index as usize].backlog.compact(&mut self.store);
        }
        self.compact_at_bytes = self.store.held_bytes() * 2 + COMPACTION_STEP_BYTES;
    }

    fn shrink(&mut self) {
        self.store.shrink();
        self.compact();
        for outbox in &mut self.outboxes {
            outbox.backlog.shrink();
            outbox.picks.shrink();
        }
        self.menu.shrink();
        self.queue.shrink_to_fit();
        self.lagging.shrink_to_fit();
        (self.gather_buffer, self.picked_spans) = Default::default();
    }
}

impl Shift<'_> {
    fn do_chores(&mut self) {
        let lane = &mut *self.lane;
        lane.compact_at_bytes =
            lane.compact_at_bytes.min(lane.store.held_bytes() * 2 + COMPACTION_STEP_BYTES);
        if lane.store.held_bytes() > lane.compact_at_bytes {
            lane.compact();
        }
        if self.mailbox.chores.load(Ordering::Relaxed) != 0 {
            let chores = self.mailbox.chores.swap(0, Ordering::Relaxed);
            if chores & Chore::Shrink as u8 != 0 {
                self.lane.shrink();
            }
            if chores & Chore::CheckLimits as u8 != 0 {
                self.check_all_limits();
            }
        }
        self.lane.bookkeeping.set(self.lane.bookkeeping_bytes);
    }
}
