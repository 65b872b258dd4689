//! fanwire against other people's programs: real clients, and Redis itself as the reference.

mod differential;
mod installed;
mod redis_cli;
mod redis_rs;
mod scripted;
mod secured;

use fanwire_test_support as support;
