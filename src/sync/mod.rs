//! The two lock-free structures, and nothing else, so that loom can check them as they are.

#[allow(unsafe_code)]
mod claim;
mod primitives;
#[allow(unsafe_code)]
mod queue;

pub use claim::{Claim, Held};
pub use primitives::collect_garbage;
pub use queue::{Cursor, Queue};
