//! A client's socket, TCP or Unix, with or without TLS. Its connection's task reads it, and one
//! writer at a time writes it: that task, or a lane.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::net::RecvFlags;
use rustls::{ServerConfig, ServerConnection};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::input::Input;
use crate::client::{Sink, Written};
use crate::system::os;

/// A host program may not ignore `SIGPIPE`. Elsewhere the standard library sets a socket option.
#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

pub struct Socket {
    fd: AsyncFd<socket2::Socket>,
    /// Reading and writing share this state, so only this connection's reader and writer meet here.
    tls: Option<Box<Mutex<ServerConnection>>>,
}

/// The socket without TLS.
struct Wire<'a>(&'a socket2::Socket);

impl Write for Wire<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, SEND_FLAGS)
    }

    #[inline]
    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match parts {
            [] => Ok(0),
            [only] => self.write(only),
            _ => self.0.send_vectored_with_flags(parts, SEND_FLAGS),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket {
    /// `socket` must not block.
    pub fn new(socket: socket2::Socket, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        let tls = tls.map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        Ok(Self {
            fd: os::watch(socket, Interest::READABLE | Interest::WRITABLE)?,
            tls: tls.map(|tls| Box::new(Mutex::new(tls))),
        })
    }

    pub fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.lock().is_handshaking())
    }

    pub fn needs_flush(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.lock().wants_write())
    }

    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.fd.poll_read_ready(context).map_ok(drop)
    }

    /// Appends what has arrived to `buffer`, up to about its capacity. Returns whether the input
    /// goes on. With TLS it may go on and have added nothing.
    #[inline]
    pub fn poll_read(&self, context: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<io::Result<bool>> {
        loop {
            let mut readiness = ready!(self.fd.poll_read_ready(context))?;
            let result = match &self.tls {
                None => {
                    let received =
                        rustix::net::recv(self.fd.get_ref(), spare_capacity(buffer), RecvFlags::empty());
                    // A short read has emptied the socket, which saves the call that would say so.
                    if received.is_ok() && buffer.len() < buffer.capacity() {
                        readiness.clear_ready();
                    }
                    received.map(|(len, _)| len > 0).map_err(io::Error::from)
                }
                Some(tls) => self.read_tls(&mut tls.lock(), buffer),
            };
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => readiness.clear_ready(),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return Poll::Ready(result),
            }
        }
    }

    /// Returns whether the input goes on.
    pub async fn discard_one_read(&self) -> bool {
        let read = |context: &mut Context<'_>| {
            let mut input = Input::default();
            let result = self.poll_read(context, input.buffer());
            input.consume(input.unhandled().len());
            result
        };
        poll_fn(read).await.unwrap_or(false)
    }

    /// Resolves when the input has ended.
    pub async fn discard_input(&self) {
        while self.discard_one_read().await {}
    }

    /// Leaves no plain text behind in `tls`, so the socket's readiness says all there is to say.
    fn read_tls(&self, tls: &mut ServerConnection, buffer: &mut Vec<u8>) -> io::Result<bool> {
        let (start, room) = (buffer.len(), buffer.capacity() - buffer.len());
        let mut received = 0;
        // Bounded by what was received, since records may carry no data.
        while received < room / 2 {
            match tls.read_tls(&mut self.fd.get_ref()) {
                Ok(0) => return Ok(buffer.len() > start),
                Ok(len) => received += len,
                Err(_) if received > 0 => break,
                Err(error) => return Err(error),
            }
            let state = tls.process_new_packets();
            // Handshake messages and alerts.
            let _ = self.flush_tls(tls);
            let (len, before) = (state.map_err(io::Error::other)?.plaintext_bytes_to_read(), buffer.len());
            buffer.resize(before + len, 0);
            tls.reader().read_exact(&mut buffer[before..])?;
        }
        Ok(true)
    }

    fn flush_tls(&self, tls: &mut ServerConnection) -> io::Result<()> {
        while tls.wants_write() {
            tls.write_tls(&mut Wire(self.fd.get_ref()))?;
        }
        Ok(())
    }

    /// Encrypts no further ahead than rustls's own buffer, so that the rest can still be dropped.
    fn write_tls(&self, tls: &mut ServerConnection, parts: &[IoSlice<'_>]) -> io::Result<Written> {
        self.flush_tls(tls)?;
        let mut parts = parts.to_vec();
        let (mut rest, mut bytes) = (&mut parts[..], 0);
        while !rest.is_empty() {
            let taken = tls.writer().write_vectored(rest)?;
            bytes += taken;
            match self.flush_tls(tls) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Written { bytes, needs_flush: true });
                }
                Err(error) => return Err(error),
                Ok(()) if taken == 0 => return Err(ErrorKind::WriteZero.into()),
                Ok(()) => IoSlice::advance_slices(&mut rest, taken),
            }
        }
        Ok(Written { bytes, needs_flush: false })
    }

    /// Tells the peer that nothing more will come.
    pub fn finish_writing(&self) {
        if let Some(tls) = &self.tls {
            let mut tls = tls.lock();
            tls.send_close_notify();
            let _ = self.flush_tls(&mut tls);
        }
        let _ = self.fd.get_ref().shutdown(Shutdown::Write);
    }

    /// Ends the connection although others still hold the socket.
    pub fn sever(&self) {
        let _ = self.fd.get_ref().shutdown(Shutdown::Both);
    }

    /// Whether closing now could still lose output: a closed socket answers input with a reset.
    pub fn has_output_in_flight(&self) -> bool {
        let socket = self.fd.get_ref();
        socket.local_addr().is_ok_and(|address| !address.is_unix())
            && os::unacknowledged_bytes(socket.as_fd()).is_none_or(|bytes| bytes > 1)
    }
}

impl Sink for Socket {
    #[inline]
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<Written> {
        match &self.tls {
            None => Wire(self.fd.get_ref())
                .write_vectored(parts)
                .map(|bytes| Written { bytes, needs_flush: false }),
            Some(tls) => self.write_tls(&mut tls.lock(), parts),
        }
    }

    fn poll_write(&self, context: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<Written>> {
        loop {
            let mut readiness = ready!(self.fd.poll_write_ready(context))?;
            match self.try_write(parts) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => readiness.clear_ready(),
                result => return Poll::Ready(result),
            }
        }
    }
}
