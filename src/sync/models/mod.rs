//! Small programs that loom runs in every interleaving of their threads.

mod claim;
pub mod primitives;
mod queue;
mod waits;

fn model(preemptions: usize, check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(check);
}
