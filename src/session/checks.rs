//! Whether a connection may run a command now. The checks come in Redis's order.

use super::turn::Turn;
use crate::broker::is_reserved;
use crate::client::CloseReason;
use crate::commands::{Action, Error, Flags, Row};
use crate::routing::Kind;

/// Why a user may not run a command.
pub enum Denial {
    Command,
    Channel,
    /// A name that nobody may use.
    Name(Error),
}

impl Turn<'_> {
    #[inline]
    pub(super) fn check(&self, row: Row, args: &[&[u8]]) -> Result<(), Error> {
        if !row.takes(args.len()) {
            return Err(Error::arity(row.name));
        }
        if !row.flags.has(Flags::NO_AUTH) {
            self.check_login()?;
        }
        self.permit(row, args).map_err(|denial| self.describe(denial, row))?;
        if row.flags.has(Flags::WHILE_SUBSCRIBED) { Ok(()) } else { self.check_unsubscribed(row.name) }
    }

    #[inline]
    pub(super) fn check_login(&self) -> Result<(), Error> {
        if self.session.may_proceed(&self.config) {
            Ok(())
        } else {
            Err("NOAUTH Authentication required.".into())
        }
    }

    #[inline]
    pub(super) fn check_unsubscribed(&self, command: &str) -> Result<(), Error> {
        if self.session.is_in_subscribed_mode() {
            let allowed =
                "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
            return Err(format!("ERR Can't execute '{command}': {allowed}").into());
        }
        Ok(())
    }

    /// Whether the user may run the command on these names.
    #[inline]
    pub fn permit(&self, row: Row, args: &[&[u8]]) -> Result<(), Denial> {
        let (kind, names) = row.guarded_names(args);
        let may_run = row.flags.has(Flags::NO_AUTH) || self.session.user.may_run(row.name, row.categories);
        if !may_run || !names.iter().all(|name| self.may_use(kind, name)) {
            self.permit_by_any_grant(row, args)?;
        }
        for name in names {
            if name.len() > self.settings().max_name_length {
                return Err(Denial::Name(
                    "ERR channel name or pattern is longer than max-name-length".into(),
                ));
            }
            if is_reserved(name) && !matches!(row.action, Action::Subscribe(_)) {
                return Err(Denial::Name(
                    "ERR names that start with '__fanwire__:' are reserved for the server".into(),
                ));
            }
        }
        Ok(())
    }

    /// One grant, such as a selector, must allow both the command and all of its names.
    #[inline(never)]
    fn permit_by_any_grant(&self, row: Row, args: &[&[u8]]) -> Result<(), Denial> {
        let (kind, names) = row.guarded_names(args);
        let mut denial = Denial::Command;
        for grant in self.session.user.grants() {
            if grant.may_run(row.name, row.categories, args.get(1).copied()) {
                if names.iter().all(|name| grant.may_use(kind, name)) {
                    return Ok(());
                }
                denial = Denial::Channel;
            }
        }
        Err(denial)
    }

    #[inline]
    fn may_use(&self, kind: Kind, name: &[u8]) -> bool {
        let user = &self.session.user;
        if kind == Kind::Pattern { user.may_use_pattern(name) } else { user.may_use_channel(name) }
    }

    /// Does what a revocation would have done, had the client held these names already.
    pub fn close_unless_permitted(&mut self, kind: Kind, names: &[&[u8]]) {
        if !names.iter().all(|name| self.session.user.may_keep(kind, name)) {
            let (change, output) = self.change_and_output();
            change.close(&output.client, CloseReason::Revoked);
        }
    }

    #[cold]
    fn describe(&self, denial: Denial, row: Row) -> Error {
        match denial {
            Denial::Command => {
                let after = format!(" has no permissions to run the '{}' command", row.name);
                Error::quoting("NOPERM User ", self.session.user.name(), &after)
            }
            Denial::Channel => "NOPERM No permissions to access a channel".into(),
            Denial::Name(error) => error,
        }
    }

    #[cold]
    pub(super) fn count_denial(&self, row: Row, args: &[&[u8]], error: &Error) {
        let counters = self.hub.stats().local();
        match error.0.starts_with(b"NOPERM").then(|| self.permit(row, args)) {
            Some(Err(Denial::Command)) => counters.commands_denied.add(1),
            Some(Err(Denial::Channel)) => counters.channels_denied.add(1),
            _ => {}
        }
    }
}
