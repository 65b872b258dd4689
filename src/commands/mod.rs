//! The commands: one table, and a handler for each row.

mod acl;
mod client;
mod client_list;
mod command;
mod config;
mod connection;
mod info;
mod keyless;
mod publish;
mod pubsub;
mod row;
mod subscribe;
mod table;
mod transaction;

pub use row::{Action, Command, Error, Flags, Reply};
pub use subscribe::leave_all;
pub use table::{Found, Row, find};
