//! Black-box tests: the real binary, over real sockets. They share one executable to link only once.

#[path = "../support/mod.rs"]
mod support;

mod model;
mod promises;
mod reported_faults;
mod traffic;
mod wire;
