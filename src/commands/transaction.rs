//! `MULTI`, `EXEC` and `DISCARD`.

use super::checks::{Denial, permit};
use super::dispatch::{COMMAND_STEPS, call, reject};
use super::{Action, Error, Flags, Reply, Row, publish, script, subscribe};
use crate::access::Categories;
use crate::broker::{CONTROL_STEPS_MAX, Change, Lack, Message, Pace, Rejection, is_reserved};
use crate::budget::Budget;
use crate::client::CloseReason;
use crate::protocol::Args;
use crate::routing::{Kind, Name};
use crate::session::{Answers, Transaction, Turn};

/// Taking one word out of the transaction.
const WORD_STEPS: usize = 8;

/// A fast command with no more than this costs about a step for each byte, and a login this much more.
const SHORT_COMMAND_BYTES_MAX: usize = 1024;
const LOGIN_STEPS: usize = 1000;

/// As much as one read of small requests is answered with.
const UNCHARGED_REPLY_BYTES_MAX: usize = 64 * 1024;

pub fn multi(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    if turn.session.transaction.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    turn.session.transaction = Some(Box::default());
    turn.replies().ok();
    Ok(())
}

pub fn discard(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    turn.session.transaction.take().ok_or("ERR DISCARD without MULTI")?;
    turn.replies().ok();
    Ok(())
}

/// The reply to an `EXEC` that does not run because of `error`.
pub fn discarded_for(error: &[u8]) -> Vec<u8> {
    [b"EXECABORT Transaction discarded because of: ", error.strip_prefix(b"ERR ").unwrap_or(error)].concat()
}

/// Adds a command that has passed the checks to the open transaction.
pub fn enqueue(turn: &mut Turn<'_>, row: Row, args: &[&[u8]]) -> Reply {
    let commands_max = turn.settings().max_multi_commands;
    let word_bytes: usize = args.iter().map(|arg| arg.len()).sum();
    let transaction = turn.session.transaction.as_deref().expect("a transaction is open");
    if transaction.len() >= commands_max {
        return Err(format!("ERR too many queued commands: max-multi-commands is {commands_max}").into());
    }
    if transaction.bytes() + word_bytes > turn.settings().client_query_buffer_limit {
        return Err("ERR the queued commands are larger than client-query-buffer-limit".into());
    }
    turn.reserve_reply(transaction.bytes_moved_by(args.len(), word_bytes) + word_bytes + size_of_val(args))?;
    let transaction = turn.session.transaction.as_deref_mut().expect("a transaction is open");
    transaction.push(row.index, args);

    let contents = &mut transaction.contents;
    contents.steps += COMMAND_STEPS + args.len() * WORD_STEPS + Budget::steps_for_bytes(word_bytes);
    match row.action {
        Action::Publish(_) | Action::PublishMany => contents.publishes = true,
        Action::Broadcast => {
            contents.publishes = true;
            // Its reply is not a count, so the transaction cannot be answered as one batch.
            contents.has_other_commands = true;
        }
        Action::Subscribe(_) | Action::Unsubscribe(_) => {
            contents.has_other_commands = true;
            contents.changes_subscriptions = true;
            contents.leaves_all |= args.len() == 1;
            // A new pattern changes what the publishes after it cost.
            contents.has_unknown_cost |= matches!(row.action, Action::Subscribe(Kind::Pattern));
            contents.steps += subscribe::steps_for(&args[1..]);
        }
        _ => {
            contents.has_other_commands = true;
            contents.reads_routes |= row.categories.intersects(Categories::PUBSUB);
            contents.has_unknown_cost |=
                !row.categories.intersects(Categories::FAST) || word_bytes > SHORT_COMMAND_BYTES_MAX;
            contents.steps += word_bytes.min(SHORT_COMMAND_BYTES_MAX)
                + if row.flags.has(Flags::NO_AUTH) { LOGIN_STEPS } else { 0 };
        }
    }
    turn.replies().simple("QUEUED");
    Ok(())
}

fn commands(transaction: &Transaction) -> impl Iterator<Item = (Row, Args<'_>)> {
    transaction.commands().map(|(index, args)| (Row::all()[index], args))
}

pub fn exec(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let transaction = turn.session.transaction.take().ok_or("ERR EXEC without MULTI")?;
    if transaction.is_doomed() {
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    }
    let contents = transaction.contents;
    if turn.hub.upstream().is_some() && contents.publishes && contents.changes_subscriptions {
        return Err(
            "EXECABORT Transaction discarded because a relay cannot subscribe and publish at one instant."
                .into(),
        );
    }
    match run(turn, &transaction) {
        Ok(()) => Ok(()),
        Err(Error::Reply(text)) => Err(Error::Reply(discarded_for(&text))),
        Err(again) => {
            turn.session.transaction = Some(transaction);
            Err(again)
        }
    }
}

/// After an error, none of the commands has run.
fn run(turn: &mut Turn<'_>, transaction: &Transaction) -> Reply {
    let contents = transaction.contents;
    if contents.publishes
        && !contents.has_other_commands
        && let Some((messages, groups)) = permitted_messages(turn, transaction)?
    {
        turn.publish(&messages, Answers::Array(&groups))?;
        transaction.commands().for_each(|(index, _)| turn.hub.stats().local_command(index).calls.add(1));
        return Ok(());
    }
    prepare(turn, transaction)?;
    turn.run_transaction(|turn| run_each(turn, transaction));
    Ok(())
}

/// The messages of a transaction of nothing but publishes, and how many each command has. They need
/// no control plane. Gives `None` if one is no longer permitted.
fn permitted_messages<'a>(
    turn: &mut Turn<'_>,
    transaction: &'a Transaction,
) -> Result<Option<(Vec<Message<'a>>, Vec<usize>)>, Error> {
    turn.spend(transaction.word_count() * WORD_STEPS)?;
    turn.reserve(transaction.word_count() * size_of::<Message<'_>>())?;
    let (mut messages, mut groups) =
        (Vec::with_capacity(transaction.len()), Vec::with_capacity(transaction.len()));
    for (row, args) in commands(transaction) {
        match permit(turn, row, &args) {
            Ok(()) => {}
            Err(Denial::Other(Error::Lacks(lack))) => return Err(lack.into()),
            Err(_) => return Ok(None),
        }
        messages.extend(publish::messages(row.guarded_names(&args).0, &args));
        groups.push(args.len() - 2);
    }
    Ok(Some((messages, groups)))
}

/// Gets all that the commands will need, since none of them can wait or be started again.
fn prepare(turn: &mut Turn<'_>, transaction: &Transaction) -> Reply {
    let contents = transaction.contents;
    let needs_control_plane = contents.publishes || contents.changes_subscriptions || contents.reads_routes;
    let held = &turn.client().subscriptions;
    let steps =
        contents.steps + if contents.leaves_all { Change::steps_for(held.count(), held.bytes()) } else { 0 };
    if steps > if needs_control_plane { CONTROL_STEPS_MAX } else { Pace::Costly.steps() } {
        return Err(Rejection::TooCostly.into());
    }
    if contents.has_unknown_cost {
        turn.allowance.require_costly_pace()?;
    } else if turn.allowance.pace() != Pace::Costly {
        rehearse(turn, transaction, steps)?;
    }
    if contents.changes_subscriptions && turn.hub.upstream().is_some() {
        turn.hold_upstream(|| {
            commands(transaction).flat_map(|(row, args)| upstream_names(row, &args)).collect()
        })?;
        turn.change()?;
    } else if needs_control_plane {
        turn.begin_change_with_room()?;
    }
    Ok(())
}

/// Fails unless the turn's budget covers the transaction. It costs the budget nothing.
fn rehearse(turn: &mut Turn<'_>, transaction: &Transaction, steps: usize) -> Reply {
    let budget = turn.allowance.budget.clone();
    turn.spend(steps)?;
    for (row, args) in commands(transaction) {
        if let Err(Denial::Other(Error::Lacks(lack))) = permit(turn, row, &args) {
            return Err(lack.into());
        }
        if matches!(row.action, Action::Publish(_) | Action::PublishMany) {
            let messages: Vec<_> = publish::messages(row.guarded_names(&args).0, &args).collect();
            turn.hub.rehearse_publish(&messages, turn.allowance)?;
        } else if let Action::Broadcast = row.action {
            turn.hub.rehearse_publish(&script::messages(&args).unwrap_or_default(), turn.allowance)?;
        }
    }
    turn.allowance.budget = budget;
    Ok(())
}

fn upstream_names(row: Row, args: &[&[u8]]) -> Vec<(Kind, Name)> {
    let Action::Subscribe(kind) = row.action else { return Vec::new() };
    args[1..].iter().filter(|name| !is_reserved(name)).map(|&name| (kind, name.into())).collect()
}

fn run_each(turn: &mut Turn<'_>, transaction: &Transaction) {
    // `EXEC` cannot pause for the client to read, so its replies need a bound of their own.
    let bytes_max = turn.settings().client_query_buffer_limit.max(turn.settings().client_reply_buffer_limit);
    let mut replies_charge = turn.hub.meter().charge_for_work();
    turn.replies().array(transaction.len());
    for (row, args) in commands(transaction) {
        turn.refresh_config();
        let reserved_before = turn.allowance.reserved_bytes();
        turn.allowance.budget.charge(COMMAND_STEPS);
        let outcome = match permit(turn, row, &args) {
            Ok(()) => call(turn, row, &args),
            Err(Denial::Command(_)) => {
                Err(changed_rules("no permission to execute the command or subcommand"))
            }
            Err(Denial::Channel) => {
                Err(changed_rules("no permission to access one of the channels used as arguments"))
            }
            Err(Denial::Other(error)) => Err(error),
        };
        match outcome {
            Ok(()) => {}
            Err(Error::Reply(text)) => reject(turn, Some(row), &text),
            Err(Error::Lacks(Lack::CurrentUser)) => {
                reject(turn, Some(row), b"NOPERM the user was changed while the command ran")
            }
            Err(_) => reject(
                turn,
                Some(row),
                b"ERR this command would have to wait, which it cannot in a transaction",
            ),
        }
        if !matches!(row.action, Action::Publish(_) | Action::PublishMany | Action::Broadcast) {
            // What is left of the command's memory is its reply, which is charged below.
            turn.allowance.release_memory_above(reserved_before);
        }
        let unsent = turn.session.output.unsent().len();
        if unsent > bytes_max {
            return turn.client().close(CloseReason::OutputHardLimit);
        }
        if unsent > UNCHARGED_REPLY_BYTES_MAX && replies_charge.try_set(unsent).is_err() {
            return turn.client().close(CloseReason::MemoryLimit);
        }
    }
}

fn changed_rules(reason: &str) -> Error {
    format!(
        "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC call. This \
         command is no longer allowed for the following reason: {reason}"
    )
    .into()
}
