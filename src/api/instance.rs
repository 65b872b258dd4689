//! What a broker shares with its subscriptions and with the thread that owns its runtime.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce};
use tokio::task::AbortHandle;

use super::Error;
use crate::broker::{Hub, is_reserved};
use crate::client::Client;

/// How often the two rare waits look again: that for the link, and that at the end of a shutdown.
pub const POLL_PAUSE: Duration = Duration::from_millis(5);

/// Holding it does not keep the broker running.
pub struct Instance {
    pub hub: Arc<Hub>,
    pub runtime: Handle,
    /// Asks for a shutdown.
    pub stop: Notify,
    /// Set once the runtime is gone.
    pub ended: SetOnce<()>,
    /// The subscriptions that may still have output in a lane.
    pub unfinished: AtomicUsize,
    /// Whether one of them still had when the runtime went.
    pub has_cut_off: AtomicBool,
    /// Subscriptions that were dropped, and may not have left the routes yet.
    dropped: Mutex<VecDeque<Arc<Client>>>,
    /// Spares a publish that lock. It is written under it.
    has_dropped: AtomicBool,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Instance {
    pub fn new(hub: Arc<Hub>, runtime: Handle) -> Self {
        Self {
            hub,
            runtime,
            stop: Notify::new(),
            ended: SetOnce::new(),
            unfinished: AtomicUsize::new(0),
            has_cut_off: AtomicBool::new(false),
            dropped: Mutex::default(),
            has_dropped: AtomicBool::new(false),
        }
    }

    pub fn check_not_failed(&self) -> Result<(), Error> {
        self.hub.lifecycle().failure().map_or(Ok(()), |reason| Err(Error::Failed(reason.to_owned())))
    }

    pub fn check_running(&self) -> Result<(), Error> {
        self.check_not_failed()?;
        if self.hub.lifecycle().is_stopping() || self.ended.initialized() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }

    pub fn check_names<'a>(&self, names: impl IntoIterator<Item = &'a [u8]>) -> Result<(), Error> {
        let length_max = self.hub.config().settings.max_name_length;
        for name in names {
            if name.len() > length_max {
                return Err(Error::Refused("the name is longer than max-name-length".to_owned()));
            }
            if is_reserved(name) {
                return Err(Error::Refused("names that start with '__fanwire__:' are reserved".to_owned()));
            }
        }
        Ok(())
    }

    /// Runs `work` on the broker's runtime, for as long as the caller waits for it.
    pub async fn on_runtime<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Error> {
        let hub = Arc::clone(&self.hub);
        let task = self.runtime.spawn(async move {
            let _alarm = hub.lifecycle().panic_alarm();
            work.await
        });
        let _abort = AbortOnDrop(task.abort_handle());
        task.await.map_err(|_| self.check_not_failed().err().unwrap_or(Error::Stopped))
    }

    /// A drop cannot wait for the control plane, so the host's next publish or count waits in its place.
    pub fn note_dropped(&self, client: Arc<Client>) {
        let mut dropped = self.dropped.lock();
        while dropped.front().is_some_and(|oldest| !oldest.is_in_routes()) {
            dropped.pop_front();
        }
        dropped.push_back(client);
        self.has_dropped.store(true, SeqCst);
    }

    /// Resolves once no subscription that was dropped before this call is in the routes.
    pub async fn wait_for_dropped(&self) {
        if !self.has_dropped.load(SeqCst) {
            return;
        }
        let leaving = {
            let mut dropped = self.dropped.lock();
            dropped.retain(|client| client.is_in_routes());
            self.has_dropped.store(!dropped.is_empty(), SeqCst);
            dropped.iter().cloned().collect()
        };
        tokio::select! {
            () = self.hub.clients().wait_until_gone(leaving) => {}
            _ = self.ended.wait() => {}
        }
    }
}
