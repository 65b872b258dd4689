//! What takes the place of a module whose Cargo feature is off. Each has that module's interface, and
//! refuses the setting that would need it. So no other code asks which features there are.

#[cfg(not(feature = "relay"))]
pub mod relay;
#[cfg(not(feature = "tls"))]
pub mod tls;
#[cfg(not(feature = "web"))]
pub mod web;
#[cfg(not(feature = "web"))]
pub mod web_keys;
