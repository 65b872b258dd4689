//! Decides whether a one-thread broker could have produced what concurrent clients saw.

use std::collections::HashSet;

use super::broker::Broker;

/// A command, with the times on one shared clock at which it was sent and answered.
#[derive(Debug)]
pub struct Call {
    pub command: String,
    pub sent: u64,
    pub answered: u64,
}

/// What one client sent, and every frame it received, in order.
#[derive(Debug, Default)]
pub struct History {
    pub calls: Vec<Call>,
    pub frames: Vec<String>,
}

/// How much of one client's history has been explained.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Progress {
    calls: usize,
    frames: usize,
}

/// Searches for an order of all calls that respects the clock and makes `broker` send exactly the frames
/// that were seen. Returns the broker after them, or `None` if there is no such order.
pub fn explain(broker: &Broker, histories: &[History]) -> Option<Broker> {
    // A client's subscriptions depend on its own calls alone, so progress determines the broker's state.
    let mut visited = HashSet::new();
    let mut stack = vec![(broker.clone(), vec![Progress::default(); histories.len()])];
    while let Some((broker, progress)) = stack.pop() {
        let next_calls = (0..histories.len())
            .filter_map(|client| Some((client, histories[client].calls.get(progress[client].calls)?)));
        let Some(first_answer) = next_calls.clone().map(|(_, call)| call.answered).min() else {
            if histories.iter().zip(&progress).all(|(history, done)| done.frames == history.frames.len()) {
                return Some(broker);
            }
            continue;
        };
        for (client, call) in next_calls.filter(|(_, call)| call.sent < first_answer) {
            let (mut broker, mut progress) = (broker.clone(), progress.clone());
            progress[client].calls += 1;
            let was_seen = broker.run(client, &call.command).into_iter().all(|(to, frame)| {
                progress[to].frames += 1;
                histories[to].frames.get(progress[to].frames - 1) == Some(&frame)
            });
            if was_seen && visited.insert(progress.clone()) {
                stack.push((broker, progress));
            }
        }
    }
    None
}

/// A history in brief: calls as command, sent and answered, then frames.
type Sketch<'a> = (&'a [(&'a str, u64, u64)], &'a [&'a str]);

fn is_explained(clients: &[Sketch]) -> bool {
    let history = |&(calls, frames): &Sketch| History {
        calls: calls
            .iter()
            .map(|&(command, sent, answered)| Call { command: command.into(), sent, answered })
            .collect(),
        frames: frames.iter().map(|&frame| frame.into()).collect(),
    };
    explain(&Broker::new(clients.len()), &clients.iter().map(history).collect::<Vec<_>>()).is_some()
}

#[test]
fn a_publish_may_miss_only_a_subscription_that_it_overlaps() {
    let missed_at = |sent| {
        is_explained(&[(&[("subscribe a", 0, 2)], &["subscribe a 1"]), (&[("publish a x", sent, 4)], &["0"])])
    };
    assert!(missed_at(1));
    assert!(!missed_at(3));
}

#[test]
fn loss_duplication_and_disagreement_have_no_explanation() {
    let seen_as = |frames: &[&str]| {
        is_explained(&[
            (&[("subscribe a", 0, 1)], &["subscribe a 1", "message a x", "message a y"]),
            (&[("subscribe a", 0, 1)], &[&["subscribe a 1"], frames].concat()),
            (&[("publish a x", 2, 3)], &["2"]),
            (&[("publish a y", 2, 3)], &["2"]),
        ])
    };
    assert!(seen_as(&["message a x", "message a y"]));
    assert!(!seen_as(&["message a y", "message a x"]));
    assert!(!seen_as(&["message a x"]));
    assert!(!seen_as(&["message a x", "message a y", "message a y"]));
}
