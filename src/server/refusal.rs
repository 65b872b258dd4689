//! Tells a client that is not admitted why.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::socket::Socket;
use crate::broker::Hub;
use crate::client::Sink;

/// Refused connections that are kept open until they have heard. Others get one write and a close.
pub const PATIENT_REFUSALS_MAX: usize = 8;
pub const PATIENCE: Duration = Duration::from_secs(1);

pub static PATIENT_REFUSALS: Semaphore = Semaphore::const_new(PATIENT_REFUSALS_MAX);

#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    TooManyClients,
    ProtectedMode,
}

impl Refusal {
    fn reply(self) -> &'static str {
        match self {
            Self::TooManyClients => "-ERR max number of clients reached\r\n",
            Self::ProtectedMode => {
                "-DENIED fanwire is running in protected mode, because the default user has no password. Only \
                 connections from loopback addresses and the Unix socket are accepted. To accept others, set \
                 'requirepass' or give the default user a password, or, on a network that you trust, set \
                 'protected-mode no'.\r\n"
            }
        }
    }
}

pub fn spawn(hub: &Arc<Hub>, socket: Socket, refusal: Refusal) {
    hub.stats().local().connections_refused.add(1);
    let tell = move |socket: &Socket| drop(socket.try_write(&[IoSlice::new(refusal.reply().as_bytes())]));
    let Ok(permit) = PATIENT_REFUSALS.try_acquire() else { return tell(&socket) };
    hub.spawn(move |_| async move {
        let _permit = permit;
        let _ = tokio::time::timeout(PATIENCE, async {
            while socket.is_handshaking() && socket.discard_one_read().await {}
            tell(&socket);
            socket.finish_writing();
            // A request that met a closed socket would reset it, and the reply could be lost.
            socket.discard_input().await;
        })
        .await;
    });
}
