//! `ACL`.

use super::Action::Run;
use super::{Command, Error, Flags, Reply, Row};
use crate::access::{Categories as In, Grant, Users};
use crate::broker::{off_worker, off_worker_if_many};
use crate::protocol::{Replies, parse_integer};
use crate::session::Turn;

const ADMIN: &[In] = &[In::ADMIN, In::SLOW, In::DANGEROUS];

pub const SUBCOMMANDS: &[Command] = &[
    Command::new("acl|setuser", -3, Run(set_user), ADMIN)
        .flags(Flags::CONTROL)
        .doc("username [rule [rule ...]]", "Creates or changes a user, by all of these rules or none."),
    Command::new("acl|deluser", -3, Run(delete_users), ADMIN)
        .flags(Flags::CONTROL)
        .doc("username [username ...]", "Removes users, and closes their connections."),
    Command::new("acl|load", 2, Run(load), ADMIN)
        .flags(Flags::CONTROL)
        .doc("", "Replaces all users with those of the aclfile."),
    Command::new("acl|getuser", 3, Run(get_user), ADMIN).doc("username", "Describes a user."),
    Command::new("acl|list", 2, Run(list), ADMIN).doc("", "Gives every user as a line of an aclfile."),
    Command::new("acl|users", 2, Run(names), ADMIN).doc("", "Lists the names of the users."),
    Command::new("acl|whoami", 2, Run(who_am_i), &[In::SLOW]).doc("", "Gives the connection's user."),
    Command::new("acl|cat", -2, Run(categories), &[In::SLOW])
        .doc("[category]", "Lists the categories, or the commands of one."),
    Command::new("acl|genpass", -2, Run(generate_password), &[In::SLOW])
        .doc("[bits]", "Makes a random password, of 256 bits by default."),
    Command::help("acl|help", &[In::SLOW]),
];

const PASSWORD_BITS_DEFAULT: i64 = 256;
const PASSWORD_BITS_MAX: i64 = 4096;

fn refusal(cause: impl std::fmt::Display) -> Error {
    format!("ERR {cause}").into()
}

fn enforce(turn: &mut Turn<'_>, users: Users) {
    let hub = turn.hub;
    hub.replace_users(turn.change(), users);
}

fn set_user(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let (users, channels) = (turn.users(), turn.settings().acl_pubsub_default);
    let users = off_worker(|| users.with_rules(args[2], &args[3..], channels)).map_err(refusal)?;
    enforce(turn, users);
    turn.replies().ok();
    Ok(())
}

fn delete_users(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let users = turn.users();
    let (users, removed) = off_worker(|| users.without(&args[2..])).map_err(refusal)?;
    enforce(turn, users);
    turn.replies().integer(removed);
    Ok(())
}

fn load(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let settings = turn.settings();
    if settings.aclfile.is_none() {
        return Err(
            "ERR This Redis instance is not configured to use an ACL file. Set aclfile at the start.".into(),
        );
    }
    let users = off_worker(|| settings.load_users());
    enforce(turn, users.map_err(|error| refusal(format_args!("{error}. The users are unchanged.")))?);
    turn.replies().ok();
    Ok(())
}

fn get_user(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let (user, replies) = (turn.users().get(args[2]).cloned(), turn.replies());
    let Some(user) = user else {
        replies.null();
        return Ok(());
    };
    let flags = user.flags();
    replies.map(6);
    replies.bulk("flags");
    replies.set(flags.len());
    flags.iter().for_each(|flag| replies.bulk(flag));
    replies.bulk("passwords");
    write_array(replies, user.password_hashes());
    write_fields(replies, user.own_grant());
    replies.bulk("selectors");
    replies.array(user.selectors().len());
    for selector in user.selectors() {
        replies.map(3);
        write_fields(replies, selector);
    }
    Ok(())
}

fn write_fields(replies: &mut Replies, grant: &Grant) {
    for (name, value) in grant.fields() {
        replies.bulk(name);
        replies.bulk(value);
    }
}

fn write_array(
    replies: &mut Replies,
    items: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
) {
    let items = items.into_iter();
    replies.array(items.len());
    items.for_each(|item| replies.bulk(item));
}

fn list(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let (config, replies) = (turn.hub.config(), turn.replies());
    off_worker(|| write_array(replies, config.users.iter().map(|user| user.describe())));
    Ok(())
}

fn names(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let (config, replies) = (turn.hub.config(), turn.replies());
    let users = config.users.iter();
    off_worker_if_many(users.len(), || write_array(replies, users.map(|user| user.name())));
    Ok(())
}

fn who_am_i(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    let user = turn.session.user().clone();
    turn.replies().bulk(user.name());
    Ok(())
}

fn categories(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let names: Vec<_> = match &args[2..] {
        [] => In::ALL.names().collect(),
        [name] => {
            let category =
                In::from_name(name).ok_or_else(|| Error::quoting("ERR Unknown category '", name, "'"))?;
            Row::all().iter().filter(|row| row.categories.intersects(category)).map(|row| row.name).collect()
        }
        _ => return Err(Error::subcommand_syntax(args)),
    };
    write_array(turn.replies(), names);
    Ok(())
}

fn generate_password(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let bits = match &args[2..] {
        [] => PASSWORD_BITS_DEFAULT,
        [bits] => parse_integer(bits).ok_or_else(Error::not_an_integer)?,
        _ => return Err(Error::subcommand_syntax(args)),
    };
    if !(1..=PASSWORD_BITS_MAX).contains(&bits) {
        return Err(refusal(format_args!(
            "ACL GENPASS argument must be the number of bits for the output password, a positive number up to \
             {PASSWORD_BITS_MAX}"
        )));
    }
    let mut digits = vec![0; (bits as usize).div_ceil(4)];
    getrandom::fill(&mut digits).map_err(|_| refusal("the system gave no random bytes"))?;
    digits.iter_mut().for_each(|digit| *digit = b"0123456789abcdef"[usize::from(*digit % 16)]);
    turn.replies().bulk(digits);
    Ok(())
}
