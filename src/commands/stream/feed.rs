//! `HISTORYFEED`, by which a node takes its history and its ids from the fanwire above it.

use std::ops::Range;

use crate::broker::{Batch, Edge};
use crate::commands::subscribe::{Recheck, report};
use crate::commands::{Error, Reply};
use crate::history::Plan;
use crate::protocol::{Encoding, Id};
use crate::routing::Kind;
use crate::session::Turn;

pub fn patterns(args: &[&[u8]]) -> (Kind, Range<usize>) {
    (Kind::Pattern, 3..args.len())
}

pub fn feed(turn: &mut Turn<'_>, args: &[&[u8]]) -> Reply {
    let since = Id::parse(args[1]).ok_or_else(Error::syntax)?;
    if turn.is_in_exec() || turn.session.output.is_attached() {
        return Err(
            "ERR HISTORYFEED must be a connection's first subscription, outside any transaction".into()
        );
    }
    if turn.hub.history().is_none_or(|history| history.rules().feed_words() != args[2..]) {
        return Err("OTHERRULES this server has other 'history' settings".into());
    }
    let names = args[3..].iter().map(|&pattern| (Kind::Pattern, pattern.into())).collect();
    let mut recheck = Recheck::new(turn);
    turn.then(move |hub, session| {
        Box::pin(async move {
            let subscribing =
                hub.subscribe(&mut session.output, names, Batch::Atomic, |edge, change, output| match edge {
                    Edge::Name(kind, name) => recheck.after_join(hub, output, kind, name),
                    Edge::End => {
                        output.encoding = Some(Encoding::Numbered);
                        output.takes_history = true;
                        output.replies.ok();
                        change.add_replay(output, Plan::feed(since), None);
                    }
                });
            report(subscribing.await, hub, session);
        })
    });
    Ok(())
}
