//! Just enough of a RESP, NATS and web client to drive a server.

mod connection;
mod dialect;
mod endpoint;
mod session;
pub mod web;

pub use connection::{Connection, DISCARD_BYTES, READ_BYTES, Scratch, Tls};
pub use dialect::{Dialect, command};
pub use endpoint::{Endpoint, resolve};
pub use session::{Refusal, Session};
