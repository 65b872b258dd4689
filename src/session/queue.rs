//! The commands between `MULTI` and `EXEC`.

use crate::commands::{Action, Row};
use crate::protocol::Args;

#[derive(Default)]
pub struct Queue {
    /// Each command with the number of its words.
    commands: Vec<(Row, usize)>,
    word_lens: Vec<usize>,
    words: Vec<u8>,
    is_doomed: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn bytes(&self) -> usize {
        self.words.len() + size_of_val(&*self.word_lens) + size_of_val(&*self.commands)
    }

    pub fn push(&mut self, row: Row, args: &[&[u8]]) {
        if self.is_doomed {
            return;
        }
        self.commands.push((row, args.len()));
        for arg in args {
            self.word_lens.push(arg.len());
            self.words.extend_from_slice(arg);
        }
    }

    /// A command was refused, so `EXEC` will be. Nothing needs to be kept.
    pub fn doom(&mut self) {
        *self = Self { is_doomed: true, ..Self::default() };
    }

    pub fn is_doomed(&self) -> bool {
        self.is_doomed
    }

    pub fn commands(&self) -> impl Iterator<Item = (Row, Args<'_>)> {
        let mut rest = &self.words[..];
        let mut words = self.word_lens.iter().map(move |&len| {
            let word;
            (word, rest) = rest.split_at(len);
            word
        });
        self.commands.iter().map(move |&(row, count)| (row, words.by_ref().take(count).collect()))
    }

    pub fn publishes(&self) -> bool {
        self.commands.iter().any(|(row, _)| matches!(row.action, Action::Publish(_) | Action::PublishMany))
    }

    pub fn changes_subscriptions(&self) -> bool {
        self.commands
            .iter()
            .any(|(row, _)| matches!(row.action, Action::Subscribe(_) | Action::Unsubscribe(_)))
    }
}
