//! The root of the test target `loom`, which is this folder alone, built on loom's primitives.
//!
//! It takes the place of `mod.rs`. So the models check the real source in a plain `cargo test`, with
//! no flag and no second build of the library. In return, a module that is listed here may import
//! only other crates and its siblings, by `super`.

mod claim;
mod gate;
mod line;
mod models;
mod queue;

use models::primitives;
