//! The six commands that change subscriptions.

use super::{Error, Reply};
use crate::broker::{Output, off_worker_if_many};
use crate::routing::Kind;
use crate::session::Turn;

/// Channels and patterns share the count in a confirmation, and shard channels have their own.
fn confirm(output: &mut Output, command: &str, kind: Kind, name: Option<&[u8]>) {
    let held = |kind| output.client.subscriptions_of(kind);
    let count =
        if kind == Kind::Shard { held(Kind::Shard) } else { held(Kind::Channel) + held(Kind::Pattern) };
    output.replies.confirmation(command, name, count);
}

pub fn subscribe(turn: &mut Turn<'_>, command: &str, kind: Kind, names: &[&[u8]]) -> Reply {
    if kind == Kind::Shard && turn.is_in_exec() {
        return Err("ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client".into());
    }
    off_worker_if_many(names.len(), || {
        check_room(turn, kind, names)?;
        for name in names {
            let version = turn.config_version();
            let (change, output) = turn.change_and_output();
            change.join(output, kind, name);
            confirm(output, command, kind, Some(name));
            change.pace(output);
            // The lock may have been let go just now, and the user's channels changed meanwhile.
            if turn.refresh_config() != version {
                turn.close_unless_permitted(kind, names);
            }
        }
        Ok(())
    })
}

/// Refuses the whole command if its new names would pass `max-subscriptions`.
fn check_room(turn: &mut Turn<'_>, kind: Kind, names: &[&[u8]]) -> Reply {
    let limit = turn.settings().max_subscriptions;
    let (change, output) = turn.change_and_output();
    let room = limit.saturating_sub(output.client.subscription_count());
    if names.len() > room {
        let new: ahash::HashSet<_> =
            names.iter().filter(|name| !change.is_subscribed(&output.client, kind, name)).collect();
        if new.len() > room {
            return Err(Error::too_many_subscriptions(limit));
        }
    }
    Ok(())
}

pub fn unsubscribe(turn: &mut Turn<'_>, command: &str, kind: Kind, names: &[&[u8]]) -> Reply {
    let (change, output) = turn.change_and_output();
    let held = output.client.subscriptions_of(kind);
    if !names.is_empty() {
        off_worker_if_many(names.len(), || {
            for name in names {
                change.leave(output, kind, name);
                confirm(output, command, kind, Some(name));
                change.pace(output);
            }
        });
    } else if held == 0 {
        confirm(output, command, kind, None);
    } else {
        off_worker_if_many(held, || {
            while let Some(name) = change.leave_any(output, kind) {
                confirm(output, command, kind, Some(&name));
                change.pace(output);
            }
        });
    }
    Ok(())
}

/// Ends all of the connection's subscriptions without confirming them.
pub fn leave_all(turn: &mut Turn<'_>) {
    let (change, output) = turn.change_and_output();
    off_worker_if_many(output.client.subscription_count(), || {
        for kind in Kind::ALL {
            while change.leave_any(output, kind).is_some() {
                change.pace(output);
            }
        }
    });
}
