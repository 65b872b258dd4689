//! Relay nodes on every kind of upstream, as real processes.

mod backbone;
mod nats_client;
mod node;
mod scenarios;

mod on_fanwire;
mod on_nats;
mod on_nats_with_access;
mod on_redis;
mod on_redis_with_failover;
mod starting;

use fanwire_test_support as support;
