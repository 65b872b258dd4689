//! `CONFIG`.

use super::Action::Run;
use super::{Command, Error, Flags, Reply};
use crate::access::Categories as In;
use crate::broker::{off_worker, off_worker_if_many};
use crate::session::Turn;
use crate::settings::RESERVED_FILES;
use crate::system::os;

const ADMIN: &[In] = &[In::ADMIN, In::SLOW, In::DANGEROUS];

pub const SUBCOMMANDS: &[Command] = &[
    Command::new("config|get", -3, Run(get), ADMIN)
        .doc("parameter [parameter ...]", "Gives the settings whose names match these patterns."),
    Command::new("config|set", -4, Run(set), ADMIN)
        .flags(Flags::CONTROL)
        .doc("parameter value [parameter value ...]", "Changes all of these settings, or none."),
    Command::new("config|resetstat", 2, Run(reset_counters), ADMIN).doc("", "Sets the counters to zero."),
    Command::new("config|rewrite", 2, Run(rewrite), ADMIN)
        .doc("", "Refuses, since fanwire writes no settings."),
    Command::help("config|help", &[In::SLOW]),
];

/// Each pattern is tried on about this many names.
const NAMES_PER_PATTERN: usize = 50;

fn get(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let (settings, patterns) = (turn.settings(), &args[2..]);
    let found = off_worker_if_many(patterns.len() * NAMES_PER_PATTERN, || settings.get(patterns));
    let replies = turn.replies();
    replies.map(found.len());
    for (name, value) in found {
        replies.bulk(name);
        replies.bulk(value);
    }
    Ok(())
}

fn set(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let (pairs, []) = args[2..].as_chunks::<2>() else { return Err(Error::syntax()) };
    let pairs: Vec<_> = pairs.iter().map(|&[name, value]| (name, value)).collect();
    let settings = turn.settings().with_changes(&pairs).map_err(|error| format!("ERR {error}"))?;
    let named = |prefix: &str| {
        pairs
            .iter()
            .map(|(name, _)| *name)
            .find(|name| name.to_ascii_lowercase().starts_with(prefix.as_bytes()))
    };
    let failure = |name: &[u8], cause: &str| {
        Error::quoting(
            "ERR CONFIG SET failed (possibly related to argument '",
            name,
            &format!("') - {cause}"),
        )
    };
    let allowed = os::open_file_limit().saturating_sub(RESERVED_FILES).max(1);
    if let Some(name) = named("maxclients").filter(|_| settings.maxclients > allowed) {
        let cause = "The operating system is not able to handle the specified number of clients";
        return Err(failure(name, &format!("{cause}, try with {allowed}")));
    }

    // Setting a TLS file to the path that it already has is how Redis is told of a renewed certificate.
    let (hub, tls_name) = (turn.hub, named("tls-"));
    let change = turn.change();
    off_worker(|| hub.replace_settings(change, settings, tls_name.is_some()))
        .map_err(|cause| failure(tls_name.unwrap_or(args[2]), &cause))?;
    turn.replies().ok();
    Ok(())
}

fn reset_counters(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    turn.hub.stats().reset();
    turn.replies().ok();
    Ok(())
}

fn rewrite(turn: &mut Turn<'_>, _: &[&[u8]]) -> Reply {
    Err(match turn.settings().config_file {
        None => "ERR The server is running without a config file".into(),
        Some(_) => "ERR fanwire does not rewrite its config file; edit the file to keep a change".into(),
    })
}
