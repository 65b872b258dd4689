//! The connection that carries subscriptions and brings messages.
//!
//! The `redis` crate's `PubSub` does not fit here. It reads into a queue without a bound, where this must stop
//! reading while the lanes are behind, and it allocates for each message, where this hands over a whole read's
//! worth as slices of one buffer.

use std::collections::VecDeque;
use std::convert::Infallible;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::dial::Stream;
use super::echoes::Echoes;
use super::frame::{self, Frame, NoFrame};
use super::profile::Profile;
use crate::relay::heartbeat;
use crate::relay::link::{Change, DOWN, Done, Inlet, Verb, refused};
use crate::routing::Kind;

/// The most that one read takes, unless a message is larger.
const BUFFER_BYTES: usize = 256 * 1024;

/// The commands that await replies, oldest first.
type Unanswered = Mutex<VecDeque<Awaited>>;

enum Awaited {
    Pong {
        _room: Option<OwnedSemaphorePermit>,
    },
    /// One confirmation for each name, or a single error.
    Confirmations {
        verb: Verb,
        left: usize,
        done: Done,
    },
}

/// Never subscribes to `__fanwire__:lost`, so a fanwire upstream closes the connection rather than drop a
/// message or survive a gap of its own. That is how a gap travels down a tree.
pub async fn serve(
    stream: Stream,
    profile: &Profile,
    changes: mpsc::Receiver<Change>,
    echoes: &Echoes,
    inlet: &Inlet,
) -> String {
    let (reader, writer) = tokio::io::split(stream);
    let unanswered = Unanswered::default();
    let Err(reason) = tokio::select! {
        biased;
        end = write(writer, profile, changes, echoes, &unanswered) => end,
        end = read(reader, &unanswered, inlet) => end,
    };
    reason
}

async fn write(
    mut writer: WriteHalf<Stream>,
    profile: &Profile,
    mut changes: mpsc::Receiver<Change>,
    echoes: &Echoes,
    unanswered: &Unanswered,
) -> Result<Infallible, String> {
    let mut ticks = heartbeat::ticks();
    let ping = || (redis::cmd("PING"), Awaited::Pong { _room: echoes.take() });
    loop {
        let (command, awaited) = tokio::select! {
            _ = ticks.tick() => ping(),
            () = echoes.ping_is_due.notified() => ping(),
            Some(Change { verb, kind, names, done }) = changes.recv() => {
                if let Err(refusal) = names.iter().try_for_each(|name| profile.check_name(kind, name)) {
                    _ = done.send(Err(refusal));
                    continue;
                }
                let mut command = redis::cmd(command_name(verb, kind));
                names.iter().for_each(|name| _ = command.arg(&name[..]));
                (command, Awaited::Confirmations { verb, left: names.len(), done })
            }
        };
        unanswered.lock().push_back(awaited);
        writer.write_all(&command.get_packed_command()).await.map_err(|error| error.to_string())?;
        writer.flush().await.map_err(|error| error.to_string())?;
    }
}

fn command_name(verb: Verb, kind: Kind) -> &'static str {
    match (verb, kind) {
        (Verb::Subscribe, Kind::Channel) => "SUBSCRIBE",
        (Verb::Subscribe, Kind::Pattern) => "PSUBSCRIBE",
        (Verb::Subscribe, Kind::Shard) => "SSUBSCRIBE",
        (Verb::Unsubscribe, Kind::Channel) => "UNSUBSCRIBE",
        (Verb::Unsubscribe, Kind::Pattern) => "PUNSUBSCRIBE",
        (Verb::Unsubscribe, Kind::Shard) => "SUNSUBSCRIBE",
    }
}

async fn read(
    mut reader: ReadHalf<Stream>,
    unanswered: &Unanswered,
    inlet: &Inlet,
) -> Result<Infallible, String> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    loop {
        if reader.read_buf(&mut buffer).await.map_err(|error| error.to_string())? == 0 {
            return Err("the server closed the connection".into());
        }
        // TLS gives one record for each read, and the speed of fan-out comes from the size of a batch.
        while buffer.len() < buffer.capacity()
            && let Some(Ok(1..)) = reader.read_buf(&mut buffer).now_or_never()
        {}
        inlet.heartbeat.inbound.beat();
        let used = take_frames(&buffer, unanswered, inlet).await?;
        if used > 0 {
            buffer.drain(..used);
            buffer.shrink_to(BUFFER_BYTES.max(2 * buffer.len()));
            inlet.wait_for_room().await;
        }
    }
}

/// Handles all the whole frames in `input`, and returns their length. An answer is passed on only after the
/// messages before it are in the log.
async fn take_frames(input: &[u8], unanswered: &Unanswered, inlet: &Inlet) -> Result<usize, String> {
    let mut messages = Vec::new();
    let mut rest = input;
    let outcome = loop {
        match frame::parse(rest) {
            Ok((Frame::Message(message), after)) => {
                messages.push(message);
                rest = after;
            }
            Ok((reply, after)) => {
                inlet.deliver(&std::mem::take(&mut messages)).await;
                match answer(&reply, &mut unanswered.lock()) {
                    Ok(()) => rest = after,
                    Err(reason) => break Err(reason),
                }
            }
            Err(NoFrame::Incomplete) => break Ok(input.len() - rest.len()),
            Err(NoFrame::Malformed) => {
                break Err("the server sent something other than pub/sub frames".into());
            }
        }
    };
    inlet.deliver(&messages).await;
    outcome
}

fn answer(reply: &Frame<'_>, unanswered: &mut VecDeque<Awaited>) -> Result<(), String> {
    match (unanswered.pop_front(), reply) {
        (Some(Awaited::Pong { .. }), Frame::Pong | Frame::Error(_)) => {}
        (Some(Awaited::Confirmations { verb: verb @ Verb::Subscribe, left, done }), Frame::Subscribed)
        | (
            Some(Awaited::Confirmations { verb: verb @ Verb::Unsubscribe, left, done }),
            Frame::Unsubscribed,
        ) => match left - 1 {
            0 => _ = done.send(Ok(())),
            left => unanswered.push_front(Awaited::Confirmations { verb, left, done }),
        },
        (Some(Awaited::Confirmations { done, .. }), Frame::Error(error)) => {
            let error = String::from_utf8_lossy(error);
            // A script that runs for long says nothing about the name, which must not count as forbidden.
            let passing = if error.starts_with("BUSY") { format!("{DOWN} ") } else { String::new() };
            _ = done.send(Err(refused(&format!("{passing}{error}"))));
        }
        // Such as an unsubscription of the server's own accord, after which messages would be missed.
        _ => return Err("the server sent a reply that this node had not asked for".into()),
    }
    Ok(())
}
