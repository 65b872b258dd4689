//! fanwire against other people's programs: real clients, and Redis itself as the reference.

#[allow(dead_code)]
#[path = "../support/peers.rs"]
mod peers;

mod installed;
