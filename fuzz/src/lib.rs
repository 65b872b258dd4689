//! The broker's modules that read untrusted text. They are private there, so they are compiled here too.
#![allow(
    dead_code,
    clippy::len_without_is_empty,
    clippy::should_implement_trait,
    reason = "not a public interface"
)]

#[path = "../../src/access/mod.rs"]
pub mod access;
#[path = "../../src/prefetch.rs"]
mod prefetch;
#[path = "../../src/protocol/mod.rs"]
pub mod protocol;
#[path = "../../src/routing/mod.rs"]
pub mod routing;
#[path = "../../src/settings/mod.rs"]
pub mod settings;
