//! Keeps the upstream's subscriptions in step with the interest table.
//!
//! One batch is on its way at a time. Names that are wanted meanwhile share the next one, and a subscribe and
//! an unsubscribe for the same name can never cross.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::interest::{Key, TICK};
use super::link::{Change, Verb};
use super::session::Session;
use crate::broker::Hub;
use crate::broker::upstream::Refusal;
use crate::routing::{Kind, Name};

pub struct Keeper<'a> {
    pub hub: &'a Hub,
    pub session: &'a Session,
    pub changes: mpsc::Sender<Change>,
}

impl Keeper<'_> {
    pub async fn run(&self) -> std::convert::Infallible {
        let interest = &self.session.interest;
        loop {
            let wanted = interest.lock().take_wanted();
            let due = interest.lock().take_due(Instant::now());
            if wanted.is_empty() && due.is_empty() {
                interest.lock().shrink();
                _ = tokio::time::timeout(TICK, self.session.wanted.notified()).await;
                continue;
            }
            self.subscribe(wanted).await;
            self.let_go(due).await;
            // The link shares this task.
            tokio::task::yield_now().await;
        }
    }

    async fn subscribe(&self, keys: Vec<Key>) {
        let mut answers = Vec::with_capacity(keys.len());
        for (kind, names) in by_kind(&keys) {
            let together = self.change(Verb::Subscribe, kind, names.clone()).await;
            let results = if together.is_ok() || names.len() == 1 {
                vec![together; names.len()]
            } else {
                // The batch mixes clients, and one's forbidden name must not fail the others.
                let alone = |name: &Name| self.change(Verb::Subscribe, kind, vec![name.clone()]);
                join_all(names.iter().map(alone)).await
            };
            answers.extend(names.into_iter().map(|name| (kind, name)).zip(results));
        }
        self.session.interest.lock().settle(answers, Instant::now());
    }

    async fn let_go(&self, mut keys: Vec<Key>) {
        // The routes are read outside the table's lock, which the control plane takes inside its own.
        keys.retain(|(kind, name)| !self.hub.has_subscribers(*kind, name));
        {
            let mut interest = self.session.interest.lock();
            keys.retain(|key| interest.forget(key));
        }
        for (kind, names) in by_kind(&keys) {
            if let Err(Refusal(reason)) = self.change(Verb::Unsubscribe, kind, names).await {
                tracing::debug!(reason, "the upstream keeps subscriptions that this node no longer needs");
            }
        }
    }

    /// Never resolves on a broken link: the keeper is then about to be dropped.
    async fn change(&self, verb: Verb, kind: Kind, names: Vec<Name>) -> Result<(), Refusal> {
        let (done, answer) = oneshot::channel();
        _ = self.changes.send(Change { verb, kind, names, done }).await;
        match answer.await {
            Ok(result) => result,
            Err(_) => std::future::pending().await,
        }
    }
}

fn by_kind(keys: &[Key]) -> Vec<(Kind, Vec<Name>)> {
    let names = |kind| keys.iter().filter(|key| key.0 == kind).map(|key| key.1.clone()).collect::<Vec<_>>();
    let groups = Kind::ALL.map(|kind| (kind, names(kind)));
    groups.into_iter().filter(|(_, names)| !names.is_empty()).collect()
}
