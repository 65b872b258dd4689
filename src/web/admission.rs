//! Accepts connections, and answers those for which there is no room.

use std::future::poll_fn;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;

use super::http::{BodyLength, Head, Persistence, Response};
use super::problem::Status;
use super::route::{Action, route};
use super::{Port, connection};
use crate::client::{Origin, Sink};
use crate::server::{Listener, PATIENCE, PATIENT_REFUSALS, Socket};
use crate::stats::Throttle;

const READ_BYTES: usize = 4096;

/// Browsers open connections ahead and send nothing. Such a one makes way after this long, if others wait.
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(50);
static CROWDED: Notify = Notify::const_new();

/// Newcomers are let in one at a time, between the lanes' writes. The rest of a crowd waits in the
/// kernel's queue, where it delays nobody.
pub async fn accept_for_ever(port: Arc<Port>, listener: Listener) {
    let (hub, failures) = (&port.hub, Throttle::default());
    loop {
        let (socket, origin) = listener.accept(hub, &failures).await;
        match hub.clients().admit(origin.clone()) {
            Some(client) => connection::spawn(&port, socket, client),
            None => turn_away(&port, socket, origin).await,
        }
        tokio::task::yield_now().await;
    }
}

/// Waits until the connection can be given a proper answer. A proxy would turn a bare close into an
/// error status, and that stops an `EventSource` for good.
async fn turn_away(port: &Arc<Port>, socket: Socket, origin: Origin) {
    port.hub.stats().local().connections_refused.add(1);
    if PATIENT_REFUSALS.available_permits() == 0 {
        CROWDED.notify_one();
    }
    let (permit, own_port) = (PATIENT_REFUSALS.acquire().await, Arc::clone(port));
    port.hub.spawn(move |_| async move {
        tokio::select! {
            _ = tokio::time::timeout(PATIENCE, answer_one_request(&own_port, &socket, &origin)) => {}
            () = async { tokio::time::sleep(PATIENCE_IN_A_CROWD).await; CROWDED.notified().await } => {}
        }
        drop((socket, permit));
    });
}

async fn answer_one_request(port: &Port, socket: &Socket, origin: &Origin) -> Option<()> {
    let mut input = Vec::new();
    while Head::parse(&input).ok()?.is_none() {
        input.reserve(READ_BYTES);
        poll_fn(|context| socket.poll_read(context, &mut input)).await.ok().filter(|&goes_on| goes_on)?;
    }
    let head = Head::parse(&input).ok()??;
    let (mut terms, action) = route(&head, port.scheme, &port.policy(), SystemTime::now());
    terms.persistence = Persistence::Close;
    let full = Status::Unavailable.because("the server is full");
    port.note_refusal(&origin.address(), &full);
    let response = match action {
        Ok(Action::Respond(response)) => response,
        Ok(Action::Subscribe { transport, .. }) => transport.refusal(&full),
        Ok(Action::Publish { .. }) => Response::refusal(&full),
        Err(problem) => Response::refusal(&problem),
    };
    socket.try_write(&[IoSlice::new(&response.encode(&terms))]).ok()?;
    socket.finish_writing();
    // A body that met a closed socket would reset it, and the answer could be lost.
    if head.body != BodyLength::Bytes(0) {
        socket.discard_input().await;
    }
    Some(())
}
