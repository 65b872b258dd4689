//! Takes each request through the checks to its handler, and joins consecutive publishes.

use std::time::Duration;

use smallvec::SmallVec;

use super::turn::{Answers, Turn};
use super::{Next, Progress, ReplyMode};
use crate::broker::Message;
use crate::client::CloseReason;
use crate::commands::{self, Action, Error, Flags, Found, Row};
use crate::protocol::{Args, Parsed, RequestLimits};
use crate::system::clock::Moment;

/// A turn ends after this long, or with this many bytes of replies, so that others get the worker
/// and the replies get written.
const TURN_TIME_MAX: Duration = Duration::from_millis(1);
const TURN_REPLY_BYTES_MAX: usize = 256 * 1024;

/// Frames are addressed with 32 bits, whatever the settings allow.
const BULK_BYTES_MAX: usize = 1 << 30;

/// How much of a command's name an error repeats.
const NAME_BYTES_MAX: usize = 128;

/// Consecutive publishes, which wait to be routed and appended together.
#[derive(Default)]
struct Pipeline<'a> {
    messages: SmallVec<[Message<'a>; 4]>,
    row: Option<Row>,
    /// Where each message's request starts in the input, and where the one being handled does.
    starts: SmallVec<[usize; 4]>,
    current_start: usize,
    /// Set if the turn could not take them all: where the first that is left starts.
    resume_at: Option<usize>,
}

impl<'a> Pipeline<'a> {
    /// A pipeline that outgrows its room is likely to be long, so it grows by at least this.
    const GROWTH_MIN: usize = 64;

    #[inline]
    fn push(&mut self, row: Row, message: Message<'a>) {
        if self.messages.len() == self.messages.capacity() {
            self.messages.reserve(Self::GROWTH_MIN);
            self.starts.reserve(Self::GROWTH_MIN);
        }
        self.row = Some(row);
        self.starts.push(self.current_start);
        self.messages.push(message);
    }
}

/// Whether a request was dealt with, or must be offered again in a later turn.
#[derive(PartialEq, Eq)]
enum Handled {
    Yes,
    NotYet,
}

impl Turn<'_> {
    pub(super) fn run(mut self, input: &[u8]) -> Progress {
        let mut consumed = 0;
        let (mut args, mut pipeline) = (Args::new(), Pipeline::default());
        while self.next.is_none() && self.client().closure().is_none() {
            let limits = self.request_limits();
            pipeline.current_start = consumed;
            let (handled, len) = match self.session.parser.parse(&input[consumed..], &limits, &mut args) {
                Ok(Parsed::Incomplete) => break,
                Ok(Parsed::Array { len }) => (self.handle(&args, &mut pipeline), len),
                Ok(Parsed::Inline { words, len }) => (self.handle_inline(&words, &mut pipeline), len),
                Err(error) => {
                    self.session.parser = Default::default();
                    if self.flush(&mut pipeline) == Handled::Yes {
                        self.begin_request();
                        self.reject(None, &Error(error.reply_text()));
                        self.end_after_reply(CloseReason::ProtocolError);
                    }
                    break;
                }
            };
            if handled == Handled::Yes {
                consumed += len;
            }
        }
        self.flush(&mut pipeline);
        if let Some(start) = pipeline.resume_at {
            (consumed, self.session.parser) = (start, Default::default());
        }
        self.finish(consumed)
    }

    #[inline]
    fn request_limits(&self) -> RequestLimits {
        RequestLimits {
            bulk_bytes_max: self.settings().proto_max_bulk_len.min(BULK_BYTES_MAX),
            request_bytes_max: self.settings().client_query_buffer_limit,
            authenticated: self.session.may_proceed(&self.config),
        }
    }

    fn finish(mut self, consumed: usize) -> Progress {
        if matches!(self.next, Some(Next::End(_))) && self.client().subscription_count() > 0 {
            // No message may follow the last reply.
            commands::leave_all(&mut self);
        }
        self.finish_change();
        if self.session.output.is_attached() {
            self.used_log |= !self.session.output.unsent().is_empty();
            self.lanes.add(self.hub.send_replies(&mut self.session.output, self.started));
        }
        let (activity, queue) = (&self.session.output.client.activity, self.session.queue.as_ref());
        activity.touch(self.now);

        activity.multi_commands.set(queue.map_or(0, |queue| queue.len() + 1));
        activity.multi_bytes.set(queue.map_or(0, |queue| queue.bytes()));
        let next = self.take_next();
        self.hub.deliver(self.lanes);
        Progress { consumed, next, used_log: self.used_log }
    }

    /// The words of an inline request do not outlive it, so they cannot join the pipeline.
    fn handle_inline(&mut self, words: &[Vec<u8>], pipeline: &mut Pipeline<'_>) -> Handled {
        if self.flush(pipeline) == Handled::NotYet {
            return Handled::NotYet;
        }
        let (args, mut alone) = (words.iter().map(Vec::as_slice).collect::<Args<'_>>(), Pipeline::default());
        let handled = self.handle(&args, &mut alone);
        self.flush(&mut alone);
        handled
    }

    #[inline]
    fn handle<'input>(&mut self, args: &[&'input [u8]], pipeline: &mut Pipeline<'input>) -> Handled {
        let found = (!args.is_empty()).then(|| commands::find(args));
        if let Some(Found::Row(row)) = found
            && let Action::Publish(kind) = row.action
            && self.session.queue.is_none()
            && !self.session.reply_mode.skips_next()
            && self.check(row, args).is_ok()
        {
            if pipeline.row.is_some_and(|earlier| earlier.index != row.index)
                && self.flush(pipeline) == Handled::NotYet
            {
                return Handled::NotYet;
            }
            pipeline.push(row, Message { kind, channel: args[1], payload: args[2] });
            return Handled::Yes;
        }
        if self.flush(pipeline) == Handled::NotYet {
            return Handled::NotYet;
        }
        self.handle_alone(found, args)
    }

    /// Publishes the pipeline. Returns whether the request after it can be handled in this turn.
    #[inline]
    fn flush(&mut self, pipeline: &mut Pipeline<'_>) -> Handled {
        if let Some(row) = pipeline.row.take() {
            self.finish_change();
            self.replies().muted = self.session.reply_mode.is_off();
            let done = pipeline.messages.len() - self.publish(&pipeline.messages, Answers::Each);
            self.count_calls(row, done);
            pipeline.resume_at = pipeline.starts.get(done).copied();
            pipeline.messages.clear();
            pipeline.starts.clear();
        }
        if self.forwarding.is_some() || pipeline.resume_at.is_some() {
            self.next.get_or_insert(Next::Yield);
            return Handled::NotYet;
        }
        Handled::Yes
    }

    fn begin_request(&mut self) {
        self.session.change_reply_mode(ReplyMode::begin_request);
    }

    #[inline(never)]
    fn handle_alone(&mut self, found: Option<Found>, args: &[&[u8]]) -> Handled {
        let mode = self.session.reply_mode;
        self.begin_request();
        match found {
            None => {}
            Some(Found::Http) => self.client().close(CloseReason::ProtocolError),
            Some(Found::Unknown(error)) => self.refuse(None, &error),
            Some(Found::Impossible(error)) => {
                let name = String::from_utf8_lossy(&args[0][..args[0].len().min(NAME_BYTES_MAX)])
                    .to_ascii_lowercase();
                let state = self.check_login().and_then(|()| self.check_unsubscribed(&name));
                self.refuse(None, &state.err().unwrap_or(error));
            }
            Some(Found::Row(row)) => match self.admit(row, args) {
                Handled::Yes => {}
                Handled::NotYet => {
                    self.session.reply_mode = mode;
                    return Handled::NotYet;
                }
            },
        }
        self.session.hold = None;
        let is_long = self.now.since(self.started) > TURN_TIME_MAX;
        let has_many_replies = self.session.output.unsent().len() > self.unsent_before + TURN_REPLY_BYTES_MAX;
        // Later publishes must not join an atomic batch that is set aside for the upstream.
        if is_long || has_many_replies || self.forwarding.is_some() {
            self.next.get_or_insert(Next::Yield);
        }
        Handled::Yes
    }

    /// Refuses, queues or runs a known command.
    fn admit(&mut self, row: Row, args: &[&[u8]]) -> Handled {
        let is_queued = self.session.queue.is_some() && !row.flags.has(Flags::NOT_QUEUED);
        if row.flags.has(Flags::CONTROL) && !is_queued {
            let (change, output) = self.change_and_output();
            change.pace(output);
            if !matches!(row.action, Action::Subscribe(_) | Action::Unsubscribe(_)) {
                // Closing other clients can end the entry, which must hold the replies to its changes.
                change.add_replies(output);
            }
            self.refresh_config();
        } else {
            self.finish_change();
        }
        self.client().activity.last_command.set(row.index + 1);
        match self.check(row, args) {
            Err(error) => {
                self.count_denial(row, args, &error);
                self.refuse(Some(row), &error);
            }
            Ok(()) if is_queued => self.enqueue(row, args),
            Ok(()) => match self.hold_upstream(row, args) {
                None => return Handled::NotYet,
                Some(Err(error)) => self.refuse(Some(row), &error),
                Some(Ok(())) => self.call(row, args),
            },
        }
        // It may have changed the settings, or this very user.
        if self.change.is_some() || row.name == "exec" {
            self.refresh_config();
        }
        Handled::Yes
    }

    fn enqueue(&mut self, row: Row, args: &[&[u8]]) {
        let (commands_max, bytes_max) =
            (self.settings().max_multi_commands, self.settings().client_query_buffer_limit);
        let Some(queue) = &mut self.session.queue else { return };
        if queue.len() >= commands_max {
            self.refuse(
                Some(row),
                &format!("ERR too many queued commands: max-multi-commands is {commands_max}").into(),
            );
        } else if queue.bytes() + args.iter().map(|arg| arg.len()).sum::<usize>() > bytes_max {
            self.refuse(
                Some(row),
                &"ERR the queued commands are larger than client-query-buffer-limit".into(),
            );
        } else {
            queue.push(row, args);
            self.replies().simple("QUEUED");
        }
    }

    /// Answers a request that does not run, which also spoils an open transaction.
    fn refuse(&mut self, row: Option<Row>, error: &Error) {
        if row.is_some_and(|row| row.name == "exec") {
            self.session.queue = None;
            let reason = error.0.strip_prefix(b"ERR ").unwrap_or(&error.0);
            return self
                .reject(row, &Error([b"EXECABORT Transaction discarded because of: ", reason].concat()));
        }
        if let Some(queue) = &mut self.session.queue {
            queue.doom();
        }
        self.reject(row, error);
    }

    pub fn reject(&mut self, row: Option<Row>, error: &Error) {
        if let Some(row) = row {
            self.hub.stats().local_command(row.index).rejected.add(1);
        }
        self.hub.stats().local().error_replies.add(1);
        self.replies().error(&error.0);
    }

    /// Runs a command that has passed the checks.
    pub fn call(&mut self, row: Row, args: &[&[u8]]) {
        if let Err(error) = row.run(self, args) {
            self.hub.stats().local_command(row.index).failed.add(1);
            self.reject(None, &error);
        }
        self.count_calls(row, 1);
    }

    #[inline]
    fn count_calls(&mut self, row: Row, calls: usize) {
        let before = std::mem::replace(&mut self.now, Moment::now());
        let counters = self.hub.stats().local_command(row.index);
        counters.calls.add(calls);
        self.client().activity.commands.add(calls);
        counters.nanos.add_nanos(self.now.since(before));
        self.client().activity.last_command.set(row.index + 1);
    }
}
