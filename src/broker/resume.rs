//! Subscriptions that start in the past, and the history's other needs of the log.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Batch, Change, Edge, Hub, Output, Rejection};
use crate::history::{Closing, History, Plan, Start};
use crate::log::{Entry, Instruction};
use crate::protocol::Id;
use crate::routing::{Kind, Name, Slot};
use crate::system::clock::Moment;

/// What a replay counts for in the log. The recorder spends about as long on it as on this many bytes of messages.
const REPLAY_WEIGHT_BYTES: usize = 8 * 1024;

const TIDY_PERIOD: Duration = Duration::from_secs(1);

impl Hub {
    /// There is none if no rule keeps anything.
    #[inline]
    pub fn history(&self) -> Option<&Arc<History>> {
        self.history.as_ref()
    }

    pub(super) fn start_history(self: &Arc<Self>) {
        let Some(history) = &self.history else { return };
        if let Some(position) = history.recorded_position() {
            self.resume_history(position);
        }
        let (recording, tidying) = (Arc::clone(history), Arc::clone(history));
        self.spawn(|hub| async move { recording.follow(&hub.data.log).await });
        self.spawn(|hub| async move {
            let mut place = None;
            loop {
                tokio::time::sleep(TIDY_PERIOD).await;
                place = tidying.tidy(place, hub.settings().history.bytes_max()).await;
            }
        });
    }

    /// Tells every reader of the log that the ids go on from `position`. After the seal it does nothing,
    /// since the history file would not know of it.
    pub fn resume_history(&self, position: Id) {
        let (snapshot, mut entry) = (self.data.log.snapshot(), Entry::new(Moment::now()));
        if snapshot.is_sealed {
            return;
        }
        entry.kept.resume_at(position);
        if let Some(lanes) = self.data.log.append_under(snapshot, entry, |_, later| !later.is_sealed) {
            self.data.deliver(lanes);
        }
    }

    /// Writes the history file, if there is one. The shutdown must have begun.
    pub async fn save_history(&self) {
        if let Some(history) = self.history.clone() {
            _ = tokio::task::spawn_blocking(move || history.save()).await;
        }
    }

    /// Subscribes to all of `names` at one instant. The output then has a loss notice if one is due, what
    /// `start` asks for, the closing, and the live messages.
    pub async fn subscribe_from(
        &self,
        output: &mut Output,
        names: Vec<(Kind, Name)>,
        start: Start,
        mut closing: Option<Closing>,
    ) -> Result<(), Rejection> {
        if let (Some(history), Some(since)) = (&self.history, start.since) {
            // Otherwise the live messages would include some that the subscriber has had.
            history.wait_to_reach(since, self.settings().link.timeout).await;
        }
        let mut plan = Some(Plan::replay(&names, start));
        let at_edge = |edge: Edge<'_>, change: &mut Change<'_>, output: &mut Output| {
            if let Edge::End = edge {
                change.add_replay(output, plan.take().expect("there is one end"), closing.take());
            }
        };
        self.subscribe(output, names, Batch::Atomic, at_edge).await
    }

    /// Sends `closing` with the position of its own place in the output.
    pub async fn send_position(&self, output: &mut Output, closing: Closing) {
        let (Some(history), Some(slot)) = (&self.history, output.client.slot()) else {
            let position = match &self.history {
                Some(history) => history.position().await,
                None => None,
            };
            output.replies.bytes.extend(closing(position));
            return self.data.send_replies(output);
        };
        let mut entry = Entry::new(Moment::now());
        if let Some((slot, replies)) = output.take_instruction() {
            entry.instruct(slot, replies);
        }
        add_join(&mut entry, history, slot, Plan::replay(&[], Start::default()), Some(closing));
        output.pacing.note_appended(entry.bytes());
        self.data.deliver(self.data.log.append_anywhere(entry));
    }
}

impl Change<'_> {
    /// Puts `plan` and `closing` behind the connection's replies so far, and before the messages that follow this change.
    pub fn add_replay(&mut self, output: &mut Output, plan: Plan, closing: Option<Closing>) {
        match (self.hub().history(), output.client.slot()) {
            (Some(history), Some(slot)) if closing.is_some() || !plan.is_blank() => {
                self.add_replies(output);
                add_join(self.entry(), history, slot, plan, closing);
            }
            // With no slot it has no names, and no messages for a position to be exact among.
            (history, _) => {
                if history.is_none() && plan.is_resuming() {
                    output.encoding().encode_loss(None, &mut output.replies.bytes);
                }
                let position = history.and_then(|history| history.recorded_position());
                output.replies.bytes.extend(closing.map(|closing| closing(position)).unwrap_or_default());
            }
        }
    }
}

fn add_join(entry: &mut Entry, history: &Arc<History>, slot: Slot, plan: Plan, closing: Option<Closing>) {
    entry.add_bytes(if plan.is_blank() { 0 } else { REPLAY_WEIGHT_BYTES });
    let (join, source) = history.join(plan, closing);
    entry.kept.add_join(join);
    entry.instruct(slot, Instruction::Replay(Mutex::new(Some(Box::new(source)))));
}
