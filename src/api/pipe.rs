//! Stands where a socket would, between a lane and a subscriber in this process. Because it fills
//! like one, the same limits and the same `drop-oldest` apply.

use std::io::{self, ErrorKind, IoSlice};
use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use parking_lot::Mutex;

use super::Error;
use crate::client::{Sink, Written};

const PIPE_BYTES_MAX: usize = 256 * 1024;

#[derive(Default)]
pub struct Pipe(Mutex<State>);

#[derive(Default)]
struct State {
    bytes: BytesMut,
    /// Set once nothing more will come, with the error that the reader has yet to be given.
    end: Option<Option<Error>>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Pipe {
    /// Moves all that is there to the end of `into`. At the end, fails with the reason once, if
    /// there is one.
    pub fn poll_read(
        &self,
        context: &mut Context<'_>,
        into: &mut BytesMut,
    ) -> Poll<Result<(), Option<Error>>> {
        let mut state = self.0.lock();
        if state.bytes.is_empty() {
            if let Some(error) = &mut state.end {
                return Poll::Ready(Err(error.take()));
            }
            state.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        into.unsplit(std::mem::take(&mut state.bytes));
        let writer = state.writer.take();
        drop(state);
        writer.into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }

    pub fn end(&self, error: Option<Error>) {
        let mut state = self.0.lock();
        state.end.get_or_insert(error);
        let reader = state.reader.take();
        drop(state);
        reader.into_iter().for_each(Waker::wake);
    }

    fn write(&self, parts: &[IoSlice<'_>], writer: Option<&Waker>) -> Option<Written> {
        let mut state = self.0.lock();
        let before = state.bytes.len();
        if before == PIPE_BYTES_MAX {
            state.writer = writer.cloned();
            return None;
        }
        for part in parts {
            let room = PIPE_BYTES_MAX - state.bytes.len();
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
