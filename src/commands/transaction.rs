//! `MULTI`, `EXEC` and `DISCARD`.

use super::{Action, Error, Reply, publish};
use crate::broker::off_worker_if_many;
use crate::routing::Kind;
use crate::session::{Answers, Denial, Queue, Turn};

pub fn multi(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    if turn.session.queue.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    turn.session.queue = Some(Box::default());
    turn.replies().ok();
    Ok(())
}

pub fn discard(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    turn.session.queue.take().ok_or("ERR DISCARD without MULTI")?;
    turn.replies().ok();
    Ok(())
}

pub fn exec(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let queue = turn.session.queue.take().ok_or("ERR EXEC without MULTI")?;
    if queue.is_doomed() {
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    }
    if turn.hub.upstream().is_some() && queue.publishes() && queue.changes_subscriptions() {
        return Err(
            "EXECABORT Transaction discarded because a relay cannot subscribe and publish at one instant."
                .into(),
        );
    }
    off_worker_if_many(queue.len(), || {
        if !publish_all(turn, &queue) {
            run_all(turn, &queue);
        }
    });
    Ok(())
}

/// Runs a queue of nothing but permitted publishes, which needs no lock. Returns whether it was one.
fn publish_all(turn: &mut Turn<'_>, queue: &Queue) -> bool {
    let (mut messages, mut groups) = (Vec::with_capacity(queue.len()), Vec::with_capacity(queue.len()));
    for (row, args) in queue.commands() {
        let kind = match row.action {
            Action::Publish(kind) => kind,
            Action::PublishMany => Kind::Channel,
            _ => return false,
        };
        if turn.permit(row, &args).is_err() {
            return false;
        }
        messages.extend(publish::messages(kind, &args));
        groups.push(args.len() - 2);
    }
    if messages.is_empty() {
        return false;
    }
    turn.publish(&messages, Answers::Array(&groups));
    queue.commands().for_each(|(row, _)| turn.hub.stats().local_command(row.index).calls.add(1));
    true
}

fn run_all(turn: &mut Turn<'_>, queue: &Queue) {
    turn.atomically(|turn| {
        turn.replies().array(queue.len());
        for (row, args) in queue.commands() {
            turn.refresh_config();
            match turn.permit(row, &args) {
                Ok(()) => turn.call(row, &args),
                Err(denial) => turn.reject(Some(row), &changed_rules(denial)),
            }
            if turn.close_if_replies_overflow() {
                return;
            }
        }
    });
}

fn changed_rules(denial: Denial) -> Error {
    let reason = match denial {
        Denial::Command => "no permission to execute the command or subcommand",
        Denial::Channel => "no permission to access one of the channels used as arguments",
        Denial::Name(error) => return error,
    };
    format!(
        "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC call. This \
         command is no longer allowed for the following reason: {reason}"
    )
    .into()
}
