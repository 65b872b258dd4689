//! One stretch of work for one connection, and what a command's handler can reach.

use std::sync::Arc;

use arc_swap::Guard;

use super::relaying::Forwarding;
use super::{Next, Session};
use crate::access::Users;
use crate::broker::upstream::Hold;
use crate::broker::{Batch, Change, Config, Hub, Message, Output, PublishError};
use crate::client::{Client, CloseReason};
use crate::protocol::Replies;
use crate::routing::{LaneSet, Routes};
use crate::settings::Settings;
use crate::system::clock::Moment;

pub struct Turn<'a> {
    pub hub: &'a Hub,
    pub session: &'a mut Session,
    pub(super) config: Guard<Arc<Config>>,
    /// The control lock. It is kept from one command to the next if both need it.
    pub(super) change: Option<Change<'a>>,
    /// Kept until the change that relies on them is in the log.
    pub(super) holds: Vec<Hold>,
    pub(super) forwarding: Option<Forwarding>,
    pub(super) lanes: LaneSet,
    pub(super) used_log: bool,
    /// Replies that earlier turns left unsent.
    pub(super) unsent_before: usize,
    pub(super) started: Moment,
    /// When the latest command ended.
    pub(super) now: Moment,
    /// Set when the turn must end.
    pub(super) next: Option<Next>,
}

/// How a batch of messages is answered.
#[derive(Clone, Copy, Debug)]
pub enum Answers<'a> {
    /// A reply for each message.
    Each,
    /// One reply for all.
    Total,
    /// An array with a total for each group of this many messages.
    Array(&'a [usize]),
}

impl Answers<'_> {
    #[inline]
    pub(super) fn write(self, replies: &mut Replies, counts: &[usize]) {
        match self {
            Self::Each => counts.iter().for_each(|&count| replies.integer(count)),
            Self::Total => replies.integer(counts.iter().sum::<usize>()),
            Self::Array(groups) => {
                replies.array(groups.len());
                let mut counts = counts.iter();
                groups.iter().for_each(|&group| replies.integer(counts.by_ref().take(group).sum::<usize>()));
            }
        }
    }

    #[inline]
    fn write_outcome(self, replies: &mut Replies, messages: usize, outcome: Result<&[usize], PublishError>) {
        match (outcome, self) {
            (Ok(counts), _) => self.write(replies, counts),
            (Err(error), Self::Each) => (0..messages).for_each(|_| replies.error(format!("ERR {error}"))),
            (Err(error), Self::Total) => replies.error(format!("ERR {error}")),
            (Err(error), Self::Array(_)) => {
                replies.error(format!("EXECABORT Transaction discarded because of: {error}"))
            }
        }
    }
}

impl<'a> Turn<'a> {
    pub(super) fn new(hub: &'a Hub, session: &'a mut Session) -> Self {
        let now = Moment::now();
        let mut turn = Self {
            hub,
            unsent_before: session.output.unsent().len(),
            session,
            config: hub.config(),
            change: None,
            holds: Vec::new(),
            forwarding: None,
            lanes: LaneSet::default(),
            used_log: false,
            started: now,
            now,
            next: None,
        };
        turn.follow_config();
        turn
    }

    #[inline]
    pub fn replies(&mut self) -> &mut Replies {
        &mut self.session.output.replies
    }

    #[inline]
    pub fn client(&self) -> &Arc<Client> {
        &self.session.output.client
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.config.settings
    }

    pub fn users(&self) -> &Users {
        &self.config.users
    }

    pub fn config_version(&self) -> u64 {
        self.config.version
    }

    /// Takes up the latest settings and users. Returns their version.
    pub fn refresh_config(&mut self) -> u64 {
        self.config = self.hub.config();
        self.follow_config();
        self.config.version
    }

    #[inline]
    fn follow_config(&mut self) {
        if self.session.config_version != self.config.version {
            self.session.config_version = self.config.version;
            match self.config.users.get(self.session.user.name()) {
                Some(user) => self.session.user = Arc::clone(user),
                None => self.client().close(CloseReason::Revoked),
            }
        }
    }

    /// The routes as this connection's commands have left them.
    pub fn routes(&self) -> Routes {
        self.change.as_ref().map_or_else(|| self.hub.routes(), |change| change.routes().clone())
    }

    /// The routes for a reply that describes them. A subscriber's reply takes its place among its
    /// messages, and must be true there, so the routes are kept from changing until it is in the log.
    pub fn steady_routes(&mut self) -> Routes {
        if self.client().subscription_count() > 0 {
            self.change();
        }
        self.routes()
    }

    /// Lets others change the routes again, before a reply that takes long.
    pub fn release_routes(&mut self) {
        if !self.is_in_exec() {
            self.finish_change();
        }
    }

    /// The control lock, taken now if need be.
    pub fn change(&mut self) -> &mut Change<'a> {
        self.change_and_output().0
    }

    pub fn change_and_output(&mut self) -> (&mut Change<'a>, &mut Output) {
        (self.change.get_or_insert_with(|| self.hub.begin_change()), &mut self.session.output)
    }

    /// Appends the open change with the replies so far, and lets go of the control lock.
    #[inline]
    pub(super) fn finish_change(&mut self) {
        if let Some(mut change) = self.change.take() {
            change.add_replies(&mut self.session.output);
            self.lanes.add(change.finish());
            self.used_log = true;
            self.holds.clear();
        }
    }

    pub fn is_in_exec(&self) -> bool {
        self.change.as_ref().is_some_and(|change| change.is_atomic)
    }

    /// Runs `commands` under the control lock, and makes one entry of all that they do.
    pub fn atomically(&mut self, commands: impl FnOnce(&mut Self)) {
        let replies_before = self.replies().bytes.len();
        self.change().is_atomic = true;
        commands(self);
        self.answer_forwarded_with_one_reply(replies_before);
        self.finish_change();
    }

    /// Publishes messages that are permitted, and answers them. With [`Answers::Each`], some at the
    /// end may be left for a later turn. Returns how many.
    #[inline]
    pub fn publish(&mut self, messages: &[Message<'_>], answers: Answers<'_>) -> usize {
        let answer = |replies: &mut Replies, messages, outcome: Result<&[usize], _>| {
            answers.write_outcome(replies, messages, outcome)
        };
        let batch = if matches!(answers, Answers::Each) { Batch::Divisible } else { Batch::Atomic };
        if self.hub.upstream().is_some() {
            self.forward(messages, answers, batch);
        } else if let Some(change) = &mut self.change {
            let outcome = change.publish(messages);
            answer(self.replies(), messages.len(), outcome.as_deref().map_err(|error| *error));
        } else {
            let (lanes, left) =
                self.hub.publish(messages, batch, self.started, &mut self.session.output, answer);
            self.lanes.add(lanes);
            self.used_log = true;
            return left;
        }
        0
    }

    /// Handles no more requests, and closes the connection once its replies are written.
    pub fn end_after_reply(&mut self, reason: CloseReason) {
        self.next = Some(Next::End(reason));
    }

    /// `EXEC` cannot pause for the client to read, so its replies need a bound of their own.
    pub fn close_if_replies_overflow(&mut self) -> bool {
        let bytes_max =
            self.settings().client_query_buffer_limit.max(self.settings().client_reply_buffer_limit);
        let overflows = self.session.output.unsent().len() > bytes_max;
        if overflows {
            self.client().close(CloseReason::OutputHardLimit);
        }
        overflows
    }
}
