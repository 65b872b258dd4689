//! Just enough of a RESP and NATS client to drive a server.

mod connection;
mod dialect;
mod session;

pub use connection::{Connection, Scratch, Tls};
pub use dialect::{Dialect, command};
pub use session::{Endpoint, Session, resolve};
