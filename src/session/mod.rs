//! One connection's conversation: requests in, replies and log entries out. It does no I/O.

mod checks;
mod dispatch;
mod queue;
mod relaying;
mod reply_mode;
mod turn;

use std::sync::Arc;

pub use checks::Denial;
pub use queue::Queue;
pub use relaying::Waiting;
pub use reply_mode::ReplyMode;
pub use turn::{Answers, Turn};

use crate::access::User;
use crate::broker::upstream::{Hold, Refusal};
use crate::broker::{Config, Hub, Output};
use crate::client::CloseReason;
use crate::protocol::{Parser, Protocol};
use crate::routing::Name;

/// What the connection does after a turn.
pub enum Next {
    /// Every whole request was handled.
    Read,
    /// The turn was long enough. Requests may be left.
    Yield,
    /// The upstream must answer first. Requests may be left.
    Wait(Box<Waiting>),
    /// Write the replies, and close.
    End(CloseReason),
}

pub struct Progress {
    /// How much of the input was handled.
    pub consumed: usize,
    pub next: Next,
    /// Whether the turn added to the log, so that the next must wait if that is full.
    pub used_log: bool,
}

pub struct Session {
    pub output: Output,
    pub is_authenticated: bool,
    reply_mode: ReplyMode,
    /// Present between `MULTI` and `EXEC`.
    pub queue: Option<Box<Queue>>,
    user: Arc<User>,
    /// Of the [`Config`] that `user` is from.
    config_version: u64,
    parser: Parser,
    /// The upstream's answer for the request that stands first in the input.
    hold: Option<Box<Result<Hold, Refusal>>>,
}

fn is_open_to_all(user: &User) -> bool {
    user.is_enabled() && user.needs_no_password()
}

impl Session {
    pub fn new(output: Output, config: &Config) -> Self {
        let user = Arc::clone(config.users.default_user());
        Self {
            output,
            is_authenticated: is_open_to_all(&user),
            reply_mode: ReplyMode::default(),
            queue: None,
            user,
            config_version: config.version,
            parser: Parser::default(),
            hold: None,
        }
    }

    /// Handles the requests at the start of `input`, and delivers the first of what they publish.
    pub fn take_turn(&mut self, hub: &Hub, input: &[u8]) -> Progress {
        Turn::new(hub, self).run(input)
    }

    /// Whether it is past authentication. As in Redis, that is also so once the password is removed.
    #[inline]
    pub fn may_proceed(&self, config: &Config) -> bool {
        self.is_authenticated || is_open_to_all(config.users.default_user())
    }

    pub fn user(&self) -> &Arc<User> {
        &self.user
    }

    /// Call it under the control lock, so that a revocation sees the right user.
    pub fn set_user(&mut self, user: Arc<User>, is_authenticated: bool) {
        self.output.client.identity.lock().user = user.name().into();
        (self.user, self.is_authenticated) = (user, is_authenticated);
    }

    pub fn change_reply_mode(&mut self, change: fn(&mut ReplyMode)) {
        change(&mut self.reply_mode);
        self.output.replies.muted = self.reply_mode.is_muted();
    }

    pub fn set_protocol(&mut self, protocol: Protocol) {
        self.output.replies.protocol = protocol;
        self.output.client.identity.lock().protocol = protocol;
    }

    /// RESP2 cannot tell replies from messages, so it allows few commands in this state.
    #[inline]
    pub fn is_in_subscribed_mode(&self) -> bool {
        self.output.is_attached()
            && self.output.replies.protocol == Protocol::Resp2
            && self.output.client.subscription_count() > 0
    }

    /// Everything that `RESET` does but for ending the subscriptions.
    pub fn reset(&mut self, default_user: Arc<User>) {
        let is_authenticated = is_open_to_all(&default_user);
        self.set_user(default_user, is_authenticated);
        self.set_protocol(Protocol::Resp2);
        self.change_reply_mode(ReplyMode::reset);
        (self.queue, self.output.slow_policy) = (None, None);
        let mut identity = self.output.client.identity.lock();
        (identity.name, identity.database) = (Name::default(), 0);
        (identity.no_evict, identity.no_touch) = (false, false);
    }
}
