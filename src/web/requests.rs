//! A connection's HTTP requests, one after the other, until one of them subscribes.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::connection::{Connection, Wait, Wake};
use super::http::{Body, CONTINUE, Head, Persistence, Response, Terms};
use super::problem::Problem;
use super::pubsub;
use super::route::{Action, route};
use super::subscriber::{SIGNATURE_STEPS, Subscriber};
use crate::client::CloseReason;
use crate::system::clock::Moment;

/// For the first request, this includes the TLS handshake.
const HEAD_TIME_MAX: Duration = Duration::from_secs(10);
const BODY_TIME_MAX: Duration = Duration::from_secs(30);

/// Longer than the minute for which proxies keep a connection, so that they are the ones to close it.
const IDLE_TIME_MAX: Duration = Duration::from_secs(75);

struct Request {
    terms: Terms,
    action: Result<Action, Problem>,
    body: Vec<u8>,
    head_len: usize,
}

/// Why there is no request to act on.
enum Failure {
    /// The rest of the input cannot be told apart from this request.
    Unreadable(Terms, Problem),
    Ended(CloseReason),
}

impl From<CloseReason> for Failure {
    fn from(reason: CloseReason) -> Self {
        Self::Ended(reason)
    }
}

pub async fn serve(connection: &mut Connection) -> Result<Box<Subscriber>, CloseReason> {
    loop {
        let Request { mut terms, action, body, head_len } = match read_request(connection).await {
            Ok(request) => request,
            Err(Failure::Ended(reason)) => return Err(reason),
            Err(Failure::Unreadable(terms, problem)) => {
                connection.port.note_refusal(connection.client(), &problem);
                let terms = Terms { persistence: Persistence::Close, ..terms };
                connection.queue(&Response::refusal(&problem).encode(&terms));
                return Err(CloseReason::ProtocolError);
            }
        };
        connection.client().activity.touch(Moment::now());
        connection.client().activity.commands.add(1);
        if !matches!(action, Ok(Action::Publish { .. })) {
            connection.rate.count(Instant::now(), head_len + body.len(), 0);
        }
        let outcome = match action {
            Ok(Action::Respond(response)) => Ok(response),
            Ok(Action::Publish { channel }) => {
                pubsub::publish(connection, &channel, &body).await.map(Response::published)
            }
            Ok(Action::Subscribe { transport, subscribe, token }) => {
                match Subscriber::start(connection, &transport, &terms, subscribe, token).await {
                    Ok(subscriber) => return Ok(subscriber),
                    Err(problem) => {
                        connection.port.note_refusal(connection.client(), &problem);
                        terms.persistence = Persistence::Close;
                        Ok(transport.refusal(&problem))
                    }
                }
            }
            Err(problem) => Err(problem),
        };
        drop(body);
        connection.report_memory(0);
        let response = outcome.unwrap_or_else(|problem| {
            connection.port.note_refusal(connection.client(), &problem);
            Response::refusal(&problem)
        });
        connection.send(&response.encode(&terms)).await?;
        if terms.persistence == Persistence::Close {
            return Err(CloseReason::Left);
        }
        await_next_request(connection).await?;
    }
}

async fn await_next_request(connection: &mut Connection) -> Result<(), CloseReason> {
    connection.check_open()?;
    connection.pay(SIGNATURE_STEPS).await;
    if let Some(deadline) = connection.rate.pause_until(Instant::now()) {
        connection.hub().stats().local().http_pauses.add(1);
        connection.wait(Wait { deadline, reads: false, policy_version: None }).await?;
    }
    let deadline = Instant::now() + IDLE_TIME_MAX;
    while connection.input.unhandled().is_empty() {
        read_more(connection, deadline, CloseReason::IdleTimeout).await?;
    }
    Ok(())
}

/// The body is read whatever the answer, so that the connection can go on after a refusal.
async fn read_request(connection: &mut Connection) -> Result<Request, Failure> {
    let port = Arc::clone(&connection.port);
    let deadline_after = |time_max: Duration| {
        let limit = port.hub.config().settings.handshake_timeout;
        Instant::now() + if limit.is_zero() { time_max } else { time_max.min(limit) }
    };
    let deadline = deadline_after(HEAD_TIME_MAX);
    let head = loop {
        match Head::parse(connection.input.unhandled()) {
            Ok(Some(head)) => break head,
            Ok(None) => connection.report_memory(0),
            Err(problem) => return Err(Failure::Unreadable(Terms::default(), problem)),
        }
        read_more(connection, deadline, CloseReason::HandshakeTimeout).await?;
    };
    let policy = port.policy();
    let (terms, action) = route(&head, port.scheme, &policy, SystemTime::now());
    let unreadable = |problem| Failure::Unreadable(terms.clone(), problem);
    let mut body = Body::new(head.body, policy.message_bytes_max).map_err(unreadable)?;
    let (head_len, expects_continue) = (head.len, head.expects_continue);
    connection.input.consume(head_len);
    if expects_continue && !body.is_complete() {
        connection.send(CONTINUE).await?;
    }
    let deadline = deadline_after(BODY_TIME_MAX);
    loop {
        let len = body.feed(connection.input.unhandled()).map_err(unreadable)?;
        connection.input.consume(len);
        connection.report_memory(body.bytes.capacity());
        if body.is_complete() {
            return Ok(Request { terms, action, body: body.bytes, head_len });
        }
        // Chunks may be as small as one byte, so each byte is paid for as a step.
        connection.pay(len).await;
        read_more(connection, deadline, CloseReason::HandshakeTimeout).await?;
    }
}

async fn read_more(
    connection: &mut Connection,
    deadline: Instant,
    if_late: CloseReason,
) -> Result<(), CloseReason> {
    match connection.wait(Wait { deadline, reads: true, policy_version: None }).await? {
        Wake::Deadline => Err(if_late),
        Wake::Input | Wake::NewPolicy => Ok(()),
    }
}
