//! The operating system: cores, limits, child processes and what they use.

mod child;
mod cores;
mod machine;
mod process;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

pub use child::{Child, stop_children_on_signal};
pub use cores::{Cores, Layout};
pub use machine::Machine;
pub use process::Process;

/// Descriptors for polls, timers, churn and the standard streams.
const SPARE_FILES: u64 = 100;

/// Raises the limit on open files as far as it goes, for this process and the servers that it starts.
pub fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no hard limit but has one, so settle for less until a request is granted.
    let mut wanted = maximum.unwrap_or(u64::MAX).min(1 << 20);
    while current.is_some_and(|current| wanted > current)
        && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_err()
    {
        wanted /= 2;
    }
}

/// Fails with advice if this process cannot have `connections` open.
pub fn reserve_files(connections: usize) -> Result<()> {
    let needed = (connections as u64).saturating_add(SPARE_FILES);
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "this run needs {needed} open files and the limit is {limit}; raise `ulimit -Hn`"
    );
    Ok(())
}

/// Measures how much of its time the client spends on the CPU.
pub struct BusyMeter {
    start: Instant,
    thread: Duration,
    process: Duration,
}

impl BusyMeter {
    pub fn start() -> Self {
        let read = |clock| clock_gettime(clock).try_into().unwrap_or_default();
        Self {
            start: Instant::now(),
            thread: read(ClockId::ThreadCPUTime),
            process: read(ClockId::ProcessCPUTime),
        }
    }

    /// The share for the calling thread or the mean over `threads`, whichever is greater.
    pub fn busy(&self, threads: usize) -> f64 {
        let now = Self::start();
        let cpu = (now.thread - self.thread).max((now.process - self.process) / threads as u32);
        cpu.as_secs_f64() / self.start.elapsed().as_secs_f64()
    }
}
