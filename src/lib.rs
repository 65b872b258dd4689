//! A pub/sub broker that speaks the Redis protocol and is built for fan-out.

#![deny(unsafe_code)]

mod access;
mod protocol;
mod routing;
mod settings;
