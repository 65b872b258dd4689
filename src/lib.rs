//! A pub/sub broker that speaks the Redis protocol and is built for fan-out.

#![deny(unsafe_code)]

mod access;
mod broker;
pub mod cli;
mod client;
mod clock;
mod commands;
mod delivery;
mod log;
mod memory;
mod os;
mod protocol;
mod relay;
mod routing;
mod server;
mod session;
mod settings;
mod stats;
mod sync;
mod throttle;
mod tls;
