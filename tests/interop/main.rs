//! fanwire against other people's programs: real clients, and Redis itself as the reference.

#[path = "../support/mod.rs"]
mod support;

mod differential;
mod installed;
mod redis_cli;
mod redis_rs;
mod scripted;
mod secured;
