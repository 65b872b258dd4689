//! The servers that this program can drive.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Fanwire,
    Redis,
    Valkey,
    Nats,
    Bun,
    Nchan,
}

impl Kind {
    pub const RESP: &[Self] = &[Self::Fanwire, Self::Redis, Self::Valkey];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fanwire => "fanwire",
            Self::Redis => "redis",
            Self::Valkey => "valkey",
            Self::Nats => "nats",
            Self::Bun => "bun",
            Self::Nchan => "nchan",
        }
    }

    /// Such a peer is published to over a WebSocket, has one channel, and passes each payload on bare.
    pub fn is_web_peer(self) -> bool {
        matches!(self, Self::Bun | Self::Nchan)
    }
}
