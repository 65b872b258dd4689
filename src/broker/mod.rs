//! The broker itself: routes, log and lanes put together, with no knowledge of sockets or commands.

mod clients;
mod config;
mod control;
mod housekeeping;
mod off_worker;
mod output;
mod publish;
pub mod upstream;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tracing::level_filters::LevelFilter;

pub use config::Config;
pub use control::Change;
pub use off_worker::{adopt_thread, off_worker, off_worker_if_many};
pub use output::Output;
pub use publish::{Batch, Message, PublishError};

use crate::budget::Meter;
use crate::client::Gauge;
use crate::delivery::{Environment, Lanes};
use crate::log::Log;
use crate::routing::{Kind, LANES_MAX, LaneSet, Routes};
use crate::settings::Settings;
use crate::stats::Stats;
use crate::system::clock::Moment;
use clients::Clients;
use control::Control;
use upstream::Upstream;

/// Whether a channel is one of the server's own, which clients may listen to but not publish to.
#[inline]
pub fn is_reserved(name: &[u8]) -> bool {
    name.starts_with(b"__fanwire__:")
}

/// What belongs to the process, and so is left alone when the broker is a library.
#[derive(Default)]
pub struct Hooks {
    /// Returns freed memory to the system.
    pub release_memory: Option<fn()>,
    pub set_log_level: Option<Box<dyn Fn(LevelFilter) + Send + Sync>>,
}

/// All that the connections of one server share.
pub struct Hub {
    pub log: Log,
    pub lanes: Lanes,
    clients: Clients,
    stats: Stats,
    meter: Arc<Meter>,
    /// By [`Kind`]. Written under the control lock.
    subscriptions: [Gauge; 3],
    started: Moment,
    control: Mutex<Control>,
    control_waiters: AtomicUsize,
    config: ArcSwap<Config>,
    upstream: OnceLock<Arc<dyn Upstream>>,
    gaps: AtomicU64,
    is_stopping: AtomicBool,
    failure: SetOnce<String>,
    run_id: String,
    hooks: Hooks,
}

impl Hub {
    /// Makes a broker and starts its tasks on the current runtime.
    pub fn start(config: Config, hooks: Hooks) -> Arc<Self> {
        let settings = &config.settings;
        let lanes = settings.workers.min(LANES_MAX);
        let (log, cursors) = Log::new(lanes);
        let meter = Meter::new(settings.maxmemory_clients_bytes());
        let hub = Arc::new(Self {
            control: Mutex::new(Control::new(log.snapshot(), lanes)),
            control_waiters: AtomicUsize::new(0),
            log,
            lanes: Lanes::new(cursors, &meter),
            clients: Clients::default(),
            stats: Stats::new(settings.workers),
            meter,
            subscriptions: Default::default(),
            started: Moment::now(),
            config: ArcSwap::from_pointee(config),
            upstream: OnceLock::new(),
            gaps: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
            failure: SetOnce::new(),
            run_id: new_run_id(),
            hooks,
        });
        for lane in 0..lanes {
            hub.spawn(move |hub| async move { hub.lanes.serve(lane, |run| hub.with_environment(run)).await });
        }
        hub.spawn(|hub| async move { hub.keep_house().await });
        hub.spawn(|hub| async move { hub.evict_largest_clients().await });
        hub
    }

    /// Starts a task whose panic stops the server. It may have held a lane or the control lock, and
    /// nothing could be promised after that.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) {
        let hub = Arc::clone(self);
        tokio::spawn(async move {
            let _alarm = hub.panic_alarm();
            task(Arc::clone(&hub)).await;
        });
    }

    /// Stops the server if it is dropped by a panic.
    pub fn panic_alarm(&self) -> impl Sized {
        struct Alarm<'a>(&'a Hub);
        impl Drop for Alarm<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.fail("a task of the broker panicked".to_owned());
                }
            }
        }
        // A caller that is unwinding already has its own panic, which is not the broker's.
        (!std::thread::panicking()).then(|| Alarm(self))
    }

    /// Do not hold the result across an `await`.
    #[inline]
    pub fn config(&self) -> Guard<Arc<Config>> {
        self.config.load()
    }

    pub fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.config().settings)
    }

    #[inline]
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    #[inline]
    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    /// The routes in force.
    pub fn routes(&self) -> Routes {
        self.log.snapshot().routes.clone()
    }

    pub fn subscriptions(&self, kind: Kind) -> usize {
        self.subscriptions[kind as usize].get()
    }

    pub fn lagging_subscribers(&self) -> usize {
        self.lanes.lagging_subscribers()
    }

    pub fn log_bytes(&self) -> u64 {
        self.log.backlog_bytes()
    }

    pub fn uptime(&self) -> std::time::Duration {
        self.started.elapsed()
    }

    /// Forty hex digits that tell this run of this server from any other.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    #[inline]
    fn with_environment(&self, run: &mut dyn FnMut(Environment<'_>)) {
        run(Environment {
            log: &self.log,
            settings: &self.config().settings,
            stats: &self.stats,
            clock: &Moment::now,
        });
    }

    /// Notifies lanes of new entries, and does the first of their work. Never call it under the
    /// control lock.
    #[inline]
    pub fn deliver(&self, lanes: LaneSet) {
        if lanes != LaneSet::default() {
            let _alarm = self.panic_alarm();
            self.with_environment(&mut |environment| self.lanes.deliver(lanes, environment));
        }
    }

    /// Resolves when the log can take more.
    pub async fn wait_for_room(&self) {
        if !self.log.has_room() {
            self.stats.local().publisher_pauses.add(1);
            self.log.wait_for_room().await;
        }
    }

    /// Refuses all later publishes, and tells every connection to finish.
    pub fn begin_shutdown(&self) {
        let mut change = self.begin_change();
        change.seal();
        self.deliver(change.finish());
        self.is_stopping.store(true, Ordering::SeqCst);
        self.clients.all().iter().for_each(|client| client.wake());
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    /// Stops the server with an error. The first reason stands.
    pub fn fail(&self, reason: String) {
        let _ = self.failure.set(reason);
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub async fn failed(&self) -> &str {
        self.failure.wait().await
    }
}

fn new_run_id() -> String {
    // The standard hasher is keyed by the system's random source.
    let random = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
    format!("{:016x}{:016x}{:08x}", random(), random(), random() as u32)
}
