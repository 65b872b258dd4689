//! HTTP/1.1 as bytes in and bytes out, with no I/O.

mod body;
mod head;
mod query;
mod response;

pub use body::Body;
pub use head::{BodyLength, Head, Persistence};
pub use query::Query;
pub use response::{CONTINUE, Response, Terms};

#[cfg(test)]
mod tests;
