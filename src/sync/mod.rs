//! The structures by which threads and tasks meet. They know nothing of the broker, so that loom can
//! check the queue, the claim and the lines as they are.

mod answer;
#[allow(unsafe_code)]
mod claim;
mod gate;
mod line;
mod primitives;
#[allow(unsafe_code)]
mod queue;

pub use answer::answer_unless_closed;
pub use claim::{Claim, Held};
pub use gate::Gate;
pub use line::{Arrival, Line, Permit};
pub use primitives::collect_garbage;
pub use queue::{Cursor, Queue};
