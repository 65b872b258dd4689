//! The connection that carries publishes: all that are waiting go in one pipeline, and pipelines overlap.

use std::mem;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{Pipeline, Value};
use tokio::sync::mpsc;

use super::dial::{Commands, error_text, send};
use super::echoes::Echoes;
use super::profile::{Profile, own_link_is_up};
use crate::broker::upstream::{Forwarded, Refusal};
use crate::relay::heartbeat::{self, Pulse};
use crate::relay::link::{Publish, Receipt, refused};
use crate::routing::Kind;

const PUBLISHES_PER_PIPELINE_MAX: usize = 256;

/// A publish whose commands are in a pipeline.
struct Sent {
    /// `Ok` for each message that was sent.
    results: Vec<Result<(), Refusal>>,
    in_transaction: bool,
    receipt: Receipt,
}

pub async fn serve(
    commands: Commands,
    profile: &Profile,
    mut publishes: mpsc::Receiver<Publish>,
    echoes: &Echoes,
    pulse: &Pulse,
) -> String {
    let Commands { connection, mut driver } = commands;
    let mut ticks = heartbeat::ticks();
    let mut unanswered = FuturesUnordered::new();
    let mut waiting = Vec::new();
    loop {
        tokio::select! {
            1.. = publishes.recv_many(&mut waiting, PUBLISHES_PER_PIPELINE_MAX) => {
                let mut pipeline = redis::pipe();
                let encode = |publish| encode(publish, profile, &mut pipeline);
                let sent: Vec<_> = mem::take(&mut waiting).into_iter().filter_map(encode).collect();
                if !sent.is_empty() {
                    unanswered.push(forward(connection.clone(), pipeline, sent, echoes).left_future());
                }
            }
            _ = ticks.tick() => unanswered.push(probe(connection.clone(), profile).right_future()),
            Some(outcome) = unanswered.next() => match outcome {
                Ok(()) => pulse.beat(),
                Err(reason) => return reason,
            },
            _ = &mut driver => return "the server closed the connection".into(),
        }
    }
}

/// Adds the commands of a publish to `pipeline`, or answers it if there are none to send.
fn encode(publish: Publish, profile: &Profile, pipeline: &mut Pipeline) -> Option<Sent> {
    let Publish { messages, atomic, receipt } = publish;
    let in_transaction = atomic && messages.len() > 1;
    let results = if in_transaction {
        vec![profile.check_transaction(&messages); messages.len()]
    } else {
        messages.iter().map(|message| profile.check_message(message)).collect()
    };
    if results.iter().all(Result::is_err) {
        drop(receipt.answer(results));
        return None;
    }
    if in_transaction {
        pipeline.cmd("MULTI");
    }
    for (Forwarded { kind, channel, payload, .. }, _) in
        messages.iter().zip(&results).filter(|(_, ok)| ok.is_ok())
    {
        pipeline
            .cmd(if *kind == Kind::Shard { "SPUBLISH" } else { "PUBLISH" })
            .arg(&channel[..])
            .arg(&payload[..]);
    }
    if in_transaction {
        pipeline.cmd("EXEC");
    }
    Some(Sent { results, in_transaction, receipt })
}

async fn forward(
    mut connection: MultiplexedConnection,
    pipeline: Pipeline,
    sent: Vec<Sent>,
    echoes: &Echoes,
) -> Result<(), String> {
    let mut replies = send(&mut connection, &pipeline).await?.into_iter();
    for Sent { mut results, in_transaction, receipt } in sent {
        if in_transaction {
            let queued_and_exec: Vec<_> = replies.by_ref().take(results.len() + 2).collect();
            match queued_and_exec.last() {
                Some(Value::Array(each)) if each.len() == results.len() => {
                    results = each.iter().map(result).collect()
                }
                // The first error is the cause, and EXEC's only says that there was one.
                _ => {
                    let cause = queued_and_exec.iter().find_map(error_text);
                    results.fill(Err(refused(cause.as_deref().unwrap_or("the transaction was not run"))));
                }
            }
        } else {
            for (slot, reply) in results.iter_mut().filter(|slot| slot.is_ok()).zip(replies.by_ref()) {
                *slot = result(&reply);
            }
        }
        echoes.expect(receipt.answer(results));
    }
    Ok(())
}

fn result(reply: &Value) -> Result<(), Refusal> {
    error_text(reply).map_or(Ok(()), |error| Err(refused(&error)))
}

/// Any reply shows life, even an ACL's refusal. A relay is of use only while its own link is up.
async fn probe(mut connection: MultiplexedConnection, profile: &Profile) -> Result<(), String> {
    let mut question = redis::pipe();
    match profile.own_link_is_up {
        Some(_) => question.cmd("INFO").arg("upstream"),
        None => question.cmd("PING"),
    };
    match send(&mut connection, &question).await?.first().and_then(own_link_is_up) {
        Some(false) => Err(super::RELAY_IS_DOWN.into()),
        _ => Ok(()),
    }
}
