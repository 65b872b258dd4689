//! What fanwire asks of the machine: the clock, files, the processor and the operating system.

pub mod clock;
pub mod os;
pub mod prefetch;
pub mod text;
