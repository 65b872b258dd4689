//! Stands where a socket would, between a lane and a subscriber in this process. Because it fills
//! like one, the same limits and the same `drop-oldest` apply.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::Error;
use crate::budget::{Charge, Meter};
use crate::client::{Sink, Written};

/// A pipe may always hold this much, so that its reader makes progress however full the meter is.
const CAPACITY_MIN: usize = 16 * 1024;

/// Enough that a reader which keeps up seldom makes its lane wait.
const CAPACITY_MAX: usize = 256 * 1024;

/// A backlog shares its bytes and a pipe does not. So pipes grow only while the meter shows less than
/// its limit divided by this.
const METER_DIVISOR: usize = 4;

pub struct Pipe {
    meter: Arc<Meter>,
    state: Mutex<State>,
    /// The ids in the stream do not simply rise until this many replays have been read to their ends.
    pub unordered_replays: AtomicUsize,
}

struct State {
    phase: Phase,
    bytes: Vec<u8>,
    /// The size of the buffer that the reader took last, and holds until it asks again.
    taken_bytes: usize,
    charge: Charge,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

enum Phase {
    Open,
    /// The broker is shutting down and its lanes will go, so the pipe takes all that the meter allows.
    Draining,
    /// The reader has yet to be told why nothing more will come.
    CutShort(Error),
    Ended,
}

pub enum Read {
    Bytes(Vec<u8>),
    /// It is given once, and then the end.
    CutShort(Error),
    End,
}

impl Pipe {
    pub fn new(meter: &Arc<Meter>) -> Self {
        let state = State {
            phase: Phase::Open,
            bytes: Vec::new(),
            taken_bytes: 0,
            charge: meter.charge(0),
            reader: None,
            writer: None,
        };
        Self { meter: Arc::clone(meter), state: Mutex::new(state), unordered_replays: AtomicUsize::new(0) }
    }

    /// Takes all that is there.
    pub fn poll_read(&self, context: &mut Context<'_>) -> Poll<Read> {
        let mut state = self.state.lock();
        let bytes = std::mem::take(&mut state.bytes);
        state.taken_bytes = bytes.capacity();
        state.charge.set(bytes.capacity());
        if !bytes.is_empty() {
            let writer = state.writer.take();
            drop(state);
            writer.into_iter().for_each(Waker::wake);
            return Poll::Ready(Read::Bytes(bytes));
        }
        if matches!(state.phase, Phase::Open | Phase::Draining) {
            state.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        match std::mem::replace(&mut state.phase, Phase::Ended) {
            Phase::CutShort(error) => Poll::Ready(Read::CutShort(error)),
            _ => Poll::Ready(Read::End),
        }
    }

    pub fn begin_draining(&self) {
        self.enter(Phase::Draining);
    }

    pub fn end(&self, outcome: Result<(), Error>) {
        self.enter(outcome.map_or_else(Phase::CutShort, |()| Phase::Ended));
    }

    fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = phase;
        let waiting = [state.reader.take(), state.writer.take()];
        drop(state);
        waiting.into_iter().flatten().for_each(Waker::wake);
    }

    /// Makes room for `wanted` more bytes, or for as many as the pipe may have.
    fn grow(&self, state: &mut State, wanted: usize) {
        let (len, capacity) = (state.bytes.len(), state.bytes.capacity());
        if len + wanted <= capacity {
            return;
        }
        let (capacity_max, meter_max) = match state.phase {
            Phase::Draining => (usize::MAX, self.meter.limit_bytes()),
            _ => (CAPACITY_MAX, self.meter.limit_bytes() / METER_DIVISOR),
        };
        let affordable = capacity.saturating_add(meter_max.saturating_sub(self.meter.used_bytes()));
        let grown = (len + wanted).max(2 * capacity).min(affordable.clamp(CAPACITY_MIN, capacity_max));
        if grown > capacity {
            state.charge.set(state.taken_bytes + grown);
            state.bytes.reserve_exact(grown - len);
        }
    }

    /// Returns `None` if the pipe is full.
    fn write(&self, parts: &[IoSlice<'_>], writer: Option<&Waker>) -> Option<Written> {
        let mut state = self.state.lock();
        let (before, wanted) = (state.bytes.len(), parts.iter().map(|part| part.len()).sum());
        self.grow(&mut state, wanted);
        if wanted > 0 && before == state.bytes.capacity() {
            // A try without a waker must not displace that of the lane's task.
            if let Some(writer) = writer {
                state.writer = Some(writer.clone());
            }
            return None;
        }
        for part in parts {
            let room = state.bytes.capacity() - state.bytes.len();
            state.bytes.extend_from_slice(&part[..part.len().min(room)]);
        }
        let (bytes, reader) = (state.bytes.len() - before, state.reader.take());
        drop(state);
        reader.into_iter().for_each(Waker::wake);
        Some(Written { bytes, needs_flush: false })
    }
}

impl Sink for Pipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<Written> {
        self.write(parts, None).ok_or(ErrorKind::WouldBlock.into())
    }

    fn poll_write(&self, context: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<Written>> {
        self.write(parts, Some(context.waker())).map_or(Poll::Pending, |written| Poll::Ready(Ok(written)))
    }
}
