//! The nodes that this one knows of, and the answers to its open questions. No I/O, and no clock.

use ahash::{AHashMap, AHashSet};
use tokio::sync::watch;

use super::note::NodeId;

/// Nodes that crashed stay listed until the next question, so a node that never asks needs a bound.
const NODES_MAX: usize = 10_000;

#[derive(Default)]
pub struct Roster {
    /// Without this node.
    others: AHashSet<NodeId>,
    questions: AHashMap<u64, Answers>,
    next_number: u64,
}

struct Answers {
    sums: Vec<usize>,
    answered: AHashSet<NodeId>,
    progress: watch::Sender<()>,
}

impl Roster {
    pub fn add(&mut self, node: NodeId) {
        if self.others.len() < NODES_MAX {
            self.others.insert(node);
        }
    }

    pub fn remove(&mut self, node: NodeId) {
        if self.others.remove(&node) {
            self.questions.values().for_each(|answers| answers.progress.send_replace(()));
        }
    }

    /// Gives the number of a new question, and a signal that it may have become complete.
    pub fn open(&mut self, names: usize) -> (u64, watch::Receiver<()>) {
        let (progress, receiver) = watch::channel(());
        self.next_number += 1;
        self.questions
            .insert(self.next_number, Answers { sums: vec![0; names], answered: AHashSet::new(), progress });
        (self.next_number, receiver)
    }

    pub fn record(&mut self, number: u64, node: NodeId, counts: &[u32]) {
        if let Some(answers) = self.questions.get_mut(&number)
            && answers.sums.len() == counts.len()
            && answers.answered.len() <= NODES_MAX
            && answers.answered.insert(node)
        {
            answers.sums.iter_mut().zip(counts).for_each(|(sum, &count)| *sum += count as usize);
            answers.progress.send_replace(());
        }
    }

    pub fn has_answered(&self, number: u64, node: NodeId) -> bool {
        self.questions[&number].answered.contains(&node)
    }

    /// The other nodes that have not answered.
    pub fn missing(&self, number: u64) -> impl Iterator<Item = NodeId> {
        self.others.difference(&self.questions[&number].answered).copied()
    }

    pub fn sums(&self, number: u64) -> Vec<usize> {
        self.questions[&number].sums.clone()
    }

    pub fn close(&mut self, number: u64) {
        self.questions.remove(&number);
    }
}
