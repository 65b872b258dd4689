//! The two accounts that keep clients from harming each other: one of work, and one of memory.

mod memory;
mod work;

pub use memory::{Block, Charge, Meter, OverCeiling};
pub use work::{Budget, Exhausted};
