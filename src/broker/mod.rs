//! The broker itself: routes, log and lanes put together, with no knowledge of sockets or commands.
//!
//! A [`Hub`] owns the parts, each of which has one job. Its own methods are the tasks that need
//! several of them: publishing, subscribing, departing, and changing the configuration.

mod allowance;
mod batch;
mod clients;
mod config;
mod control;
mod data_plane;
mod eviction;
mod housekeeping;
mod lifecycle;
mod membership;
mod off_worker;
mod outcome;
mod output;
mod pacing;
mod publish;
mod readiness;
mod resume;
mod revocation;
pub mod roll_call;
mod scheduler;
mod shared_reply;
pub mod upstream;

use std::sync::Arc;

use arc_swap::Guard;
use tracing::level_filters::LevelFilter;

pub use allowance::{Allowance, CONTROL_STEPS_MAX, Pace};
pub use batch::{Batch, Counts, Message};
pub use clients::CLIENT_STEPS;
pub use config::Config;
pub use control::Change;
pub use membership::Edge;
pub use off_worker::{adopt_thread, off_worker_if_many};
pub use outcome::{Lack, Rejection, Stop};
pub use output::Output;
pub use publish::Publisher;
pub use readiness::readiness;
pub use revocation::ChangedUsers;

pub use crate::routing::is_reserved;

use crate::budget::Meter;
use crate::client::Client;
use crate::history::History;
use crate::log::Log;
use crate::routing::LANES_MAX;
use crate::settings::Settings;
use crate::stats::Stats;
use clients::Clients;
use config::ConfigStore;
use control::ControlPlane;
use data_plane::DataPlane;
use eviction::Evictor;
use lifecycle::Lifecycle;
use scheduler::Scheduler;
use upstream::UpstreamState;

/// What belongs to the process, and so is left alone when the broker is a library.
#[derive(Default)]
pub struct Hooks {
    pub allocator: Option<Allocator>,
    pub set_log_level: Option<Box<dyn Fn(LevelFilter) + Send + Sync>>,
}

/// How the process's allocator is made to give freed memory back to the system.
#[derive(Clone, Copy)]
pub struct Allocator {
    /// Gives back what the calling thread has freed.
    pub release: fn(),
    /// Says whether memory must go back as soon as it is freed. Using it again then costs more.
    pub set_frugal: fn(bool),
}

/// All that the connections of one server share.
pub struct Hub {
    data: DataPlane,
    control: ControlPlane,
    scheduler: Scheduler,
    clients: Clients,
    evictor: Evictor,
    upstream: UpstreamState,
    history: Option<Arc<History>>,
    config: Arc<ConfigStore>,
    lifecycle: Arc<Lifecycle>,
    stats: Arc<Stats>,
    meter: Arc<Meter>,
}

impl Hub {
    /// Makes a broker and starts its tasks on the current runtime.
    pub fn start(config: Config, hooks: Hooks) -> Arc<Self> {
        let workers = config.settings.workers;
        let lanes = workers.min(LANES_MAX);
        let meter = Meter::new(config.settings.maxmemory_clients_bytes());
        let (log, cursors, history) = if config.settings.history.rules.is_empty() {
            let (log, cursors) = Log::new(lanes);
            (log, cursors, None)
        } else {
            let (log, cursors, recorder) = Log::with_recorder(lanes);
            (log, cursors, Some(Arc::new(History::open(&config.settings, recorder, &meter))))
        };
        let stats = Arc::new(Stats::new(workers));
        let config = Arc::new(ConfigStore::new(config, Arc::clone(&meter), hooks.set_log_level));
        let lifecycle = Arc::new(Lifecycle::new());
        let data = DataPlane::new(log, cursors, &config, &lifecycle, &stats, &meter);
        let hub = Arc::new(Self {
            control: ControlPlane::new(data.log.snapshot(), lanes),
            data,
            scheduler: Scheduler::new(workers),
            clients: Clients::new(Arc::clone(&config), Arc::clone(&stats)),
            evictor: Evictor::default(),
            upstream: UpstreamState::default(),
            history,
            config,
            lifecycle,
            stats,
            meter,
        });
        for lane in 0..lanes {
            hub.spawn(move |hub| async move { hub.data.serve_lane(lane).await });
        }
        hub.spawn(move |hub| async move { housekeeping::run(&hub, hooks.allocator).await });
        hub.spawn(|hub| async move { hub.evictor.run(&hub).await });
        hub.start_history();
        hub
    }

    /// Starts a task whose panic stops the server. It may have held a lane or the control plane, and
    /// nothing could be promised after that.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) {
        let hub = Arc::clone(self);
        tokio::spawn(async move {
            let _alarm = hub.lifecycle.panic_alarm();
            task(Arc::clone(&hub)).await;
        });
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
    pub fn data(&self) -> &DataPlane {
        &self.data
    }

    pub fn control(&self) -> &ControlPlane {
        &self.control
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    #[inline]
    pub fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    #[inline]
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    #[inline]
    pub fn count_read(&self, client: &Client, bytes: usize) {
        client.activity.bytes_in.add(bytes);
        let counters = self.stats.local();
        counters.reads.add(1);
        counters.bytes_in.add(bytes);
    }

    /// For a write by a connection's own task. A lane counts its own.
    #[inline]
    pub fn count_write(&self, bytes: usize) {
        let counters = self.stats.local();
        counters.writes.add(1);
        counters.bytes_out.add(bytes);
    }

    #[inline]
    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    /// Refuses all later publishes, and tells every connection to finish.
    pub async fn begin_shutdown(&self) {
        self.change_briefly(Change::seal).await;
        self.lifecycle.mark_stopping();
        self.clients.wake_all();
    }
}
