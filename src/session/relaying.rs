//! What a turn does differently on a relay, where subscribing and publishing wait for the upstream.
//!
//! A turn cannot wait, so it ends with a [`Waiting`]. A subscribe request stays in the input and is
//! handled again once its names are held. Publishes are answered ahead, and the replies kept back
//! until the upstream has taken the messages.

use super::turn::{Answers, Turn};
use super::{Next, Session};
use crate::broker::upstream::{Forwarded, Hold, Pending, Refusal};
use crate::broker::{Batch, Message, is_reserved};
use crate::client::CloseReason;
use crate::commands::{Action, Error, Row};
use crate::protocol::Replies;
use crate::routing::{Kind, Name};

pub struct Waiting(Wait);

enum Wait {
    Hold(Pending<Result<Hold, Refusal>>),
    Forward { results: Pending<Vec<Result<(), Refusal>>>, answers: KeptAnswers, end: Option<CloseReason> },
}

pub(super) struct Forwarding {
    messages: Vec<Forwarded>,
    batch: Batch,
    answers: KeptAnswers,
}

#[derive(Default)]
struct KeptAnswers {
    replies: Replies,
    /// For each reply: how many messages it answers, and where it ends.
    marks: Vec<(usize, usize)>,
}

impl Waiting {
    /// Waits for the upstream, and gives the session its answer. Returns why the connection ends
    /// now, if it does.
    pub async fn resolve(self, session: &mut Session) -> Option<CloseReason> {
        match self.0 {
            Wait::Hold(hold) => {
                session.hold = Some(Box::new(hold.await));
                None
            }
            Wait::Forward { results, answers, end } => {
                answers.release(&results.await, &mut session.output.replies);
                end
            }
        }
    }
}

impl KeptAnswers {
    fn release(self, mut results: &[Result<(), Refusal>], replies: &mut Replies) {
        let mut start = 0;
        replies.muted = false;
        for (messages, end) in self.marks {
            let own;
            (own, results) = results.split_at(messages.min(results.len()));
            match own.iter().find_map(|result| result.as_ref().err()) {
                // An empty reply was muted, and so is its error.
                Some(Refusal(error)) if start < end => replies.error(error),
                _ => replies.bytes.extend_from_slice(&self.replies.bytes[start..end]),
            }
            start = end;
        }
    }
}

impl Turn<'_> {
    /// Sets messages aside for the upstream, and answers them with this server's counts.
    pub(super) fn forward(&mut self, messages: &[Message<'_>], answers: Answers<'_>, batch: Batch) {
        let outgoing = Forwarded::from_messages(&self.routes(), messages);
        let counts: Vec<_> = outgoing.iter().map(|message| message.reach.subscribers).collect();
        let is_in_exec = self.is_in_exec();
        let replies = &mut self.session.output.replies;
        let forwarding = self.forwarding.get_or_insert_with(|| Forwarding {
            messages: Vec::new(),
            batch,
            answers: KeptAnswers::default(),
        });
        forwarding.messages.extend(outgoing);
        if is_in_exec {
            return answers.write(replies, &counts);
        }
        let kept = &mut forwarding.answers;
        (kept.replies.protocol, kept.replies.muted) = (replies.protocol, replies.muted);
        for counts in counts.chunks(if batch == Batch::Divisible { 1 } else { counts.len() }) {
            answers.write(&mut kept.replies, counts);
            kept.marks.push((counts.len(), kept.replies.bytes.len()));
        }
    }

    /// Keeps back the replies from `start` on, which are an `EXEC`'s, if it forwarded anything.
    pub(super) fn answer_forwarded_with_one_reply(&mut self, start: usize) {
        if let Some(Forwarding { messages, answers, .. }) = &mut self.forwarding {
            answers.replies.bytes = self.session.output.replies.bytes.split_off(start);
            answers.marks = vec![(messages.len(), answers.replies.bytes.len())];
        }
    }

    /// Makes sure that the upstream sends what a command subscribes to. Returns `None`, and ends
    /// the turn, if it has yet to confirm that.
    pub(super) fn hold_upstream(&mut self, row: Row, args: &[&[u8]]) -> Option<Result<(), Error>> {
        let Some(upstream) = self.hub.upstream() else { return Some(Ok(())) };
        match self.session.hold.take().map(|hold| *hold) {
            Some(Err(Refusal(error))) => return Some(Err(error.into())),
            Some(Ok(hold)) => {
                // Gaps are announced under the control lock, so none can slip in after this check.
                self.change();
                if hold.gaps_before == self.hub.gaps() {
                    self.holds.push(hold);
                    return Some(Ok(()));
                }
            }
            None => {}
        }
        let names: Vec<_> = match &self.session.queue {
            Some(queue) if row.name == "exec" && !queue.publishes() => {
                queue.commands().flat_map(|(row, args)| upstream_names(row, &args)).collect()
            }
            _ => upstream_names(row, args),
        };
        if names.is_empty() {
            return Some(Ok(()));
        }
        self.finish_change();
        // The exact check comes later, when the upstream already holds the names.
        let limit = self.settings().max_subscriptions;
        if names.len() > limit && names.iter().collect::<ahash::HashSet<_>>().len() > limit {
            return Some(Err(Error::too_many_subscriptions(limit)));
        }
        self.next = Some(Next::Wait(Box::new(Waiting(Wait::Hold(upstream.hold(names))))));
        None
    }

    /// What the connection does now. Messages that were set aside go to the upstream.
    pub(super) fn take_next(&mut self) -> Next {
        let next = self.next.take().unwrap_or(Next::Read);
        let (Some(Forwarding { messages, batch, answers }), Some(upstream)) =
            (self.forwarding.take(), self.hub.upstream())
        else {
            return next;
        };
        let results = upstream.forward(messages, batch == Batch::Atomic);
        let end = if let Next::End(reason) = next { Some(reason) } else { None };
        Next::Wait(Box::new(Waiting(Wait::Forward { results, answers, end })))
    }
}

fn upstream_names(row: Row, args: &[&[u8]]) -> Vec<(Kind, Name)> {
    let Action::Subscribe(kind) = row.action else { return Vec::new() };
    args[1..].iter().filter(|name| !is_reserved(name)).map(|&name| (kind, name.into())).collect()
}
