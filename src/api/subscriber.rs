//! The broker's side of a subscription: a task that does for it what a connection's task does for a
//! client on the network. It makes the changes that the host asks for, in order, and then departs.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{mpsc, oneshot};

use super::Error;
use super::instance::Instance;
use super::pipe::Pipe;
use crate::broker::{Batch, Hub, Output, Rejection};
use crate::client::{Client, CloseReason, Sink};
use crate::delivery::LOST_CHANNEL;
use crate::routing::{Kind, Name};
use crate::settings::SlowPolicy;

pub enum Request {
    Subscribe(Vec<(Kind, Name)>),
    Unsubscribe(Vec<(Kind, Name)>),
}

/// A request, and where its outcome goes. It is boxed because a channel allocates room for dozens.
pub type Call = Box<(Request, oneshot::Sender<Result<(), Rejection>>)>;

/// Starts the task for a client that has been admitted.
pub fn spawn(instance: &Arc<Instance>, client: &Arc<Client>, pipe: &Arc<Pipe>) -> mpsc::Sender<Call> {
    let mut output = Output::new(Arc::clone(client), Arc::clone(pipe) as Arc<dyn Sink>, instance.hub.meter());
    output.slow_policy = Some(SlowPolicy::DropOldest);
    instance.unfinished.fetch_add(1, SeqCst);
    let subscriber =
        Subscriber { instance: Arc::clone(instance), output, pipe: Arc::clone(pipe), has_departed: false };
    let (sender, calls) = mpsc::channel(1);
    instance.runtime.spawn(subscriber.run(calls));
    sender
}

/// Fails if the subscription has been cut short, with the reason.
pub fn check_open(instance: &Instance, client: &Client) -> Result<(), Error> {
    instance.check_not_failed()?;
    client.closure().map_or(Ok(()), |closure| Err(Error::Closed(closure.reason.label().to_owned())))
}

struct Subscriber {
    instance: Arc<Instance>,
    output: Output,
    pipe: Arc<Pipe>,
    has_departed: bool,
}

impl Subscriber {
    async fn run(mut self, mut calls: mpsc::Receiver<Call>) {
        let (hub, client) = (Arc::clone(&self.instance.hub), Arc::clone(&self.output.client));
        let _alarm = hub.lifecycle().panic_alarm();
        let serving = async {
            while let Some(call) = calls.recv().await {
                let (request, outcome) = *call;
                // Boxed, so that a subscription that is not being changed stays small.
                let _ = outcome.send(Box::pin(carry_out(&hub, &mut self.output, request)).await);
            }
        };
        let _ = hub.lifecycle().unless_stopped(&client, serving).await;
        drop(calls);
        if client.closure().is_none() {
            self.pipe.begin_draining();
        }
        Box::pin(hub.depart(&mut self.output)).await;
        hub.clients().forget(&client, CloseReason::Shutdown);
        self.has_departed = true;
    }
}

async fn carry_out(hub: &Hub, output: &mut Output, request: Request) -> Result<(), Rejection> {
    match request {
        Request::Subscribe(mut names) => {
            if !output.is_attached() {
                // It comes first, so that no loss goes untold.
                names.insert(0, (Kind::Channel, LOST_CHANNEL.into()));
            }
            hub.subscribe(output, names, Batch::Divisible, |_, _, _| {}).await
        }
        Request::Unsubscribe(names) => hub.unsubscribe(output, names, |_, _, _| {}).await,
    }
}

/// It also runs if the runtime stops first, so the stream always ends.
impl Drop for Subscriber {
    fn drop(&mut self) {
        let client = &self.output.client;
        let is_cut_off = !self.has_departed && self.output.is_attached() && client.closure().is_none();
        self.instance.has_cut_off.fetch_or(is_cut_off, SeqCst);
        self.instance.unfinished.fetch_sub(1, SeqCst);
        let delivered = if is_cut_off { Err(Error::Stopped) } else { Ok(()) };
        self.pipe.end(check_open(&self.instance, client).and(delivered));
    }
}
