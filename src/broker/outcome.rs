//! Why a piece of work did not happen.

use super::upstream::Refusal;
use crate::log::Writer;

/// What a turn has run out of. The work goes on in a later turn, which is given more of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    Budget,
    /// Room in the log.
    Room(Writer),
    ControlPlane,
    Memory,
    /// The client's user has changed since the request was checked.
    CurrentUser,
}

/// Why a request is refused for good.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the messages and their matches are larger than client-query-buffer-limit")]
    TooLarge,
    #[error(
        "the request needs more work than the server does in one step: split it, or use simpler patterns"
    )]
    TooCostly,
    #[error("the request needs more memory than maxmemory-clients has left")]
    OutOfMemory,
    #[error("the request needs more memory than all of maxmemory-clients")]
    LargerThanMemory,
    #[error("too many subscriptions: max-subscriptions is {0}")]
    TooManySubscriptions(usize),
    #[error("the roll call's channel is reserved for relay nodes")]
    ReservedForNodes,
    #[error("the client was closed")]
    Closed,
    #[error("{}", .0.0)]
    Upstream(Refusal),
}

impl Rejection {
    /// The text of an error reply, with its code.
    pub fn reply(&self) -> String {
        match self {
            Self::Upstream(Refusal(reply)) => reply.clone(),
            Self::OutOfMemory => format!("OOM {self}"),
            _ => format!("ERR {self}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Lacks(Lack),
    Rejected(Rejection),
}

impl From<Lack> for Stop {
    fn from(lack: Lack) -> Self {
        Self::Lacks(lack)
    }
}

impl From<Rejection> for Stop {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}
