//! Keeps servers and the client on different cores. Only Linux can pin.

use std::io;

/// More threads than this only add wake-ups: one already keeps up with one core of any server.
const CLIENT_THREADS_MAX: usize = 8;

/// A set of cores. An empty one pins nothing.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Cores(pub Vec<usize>);

#[cfg(target_os = "linux")]
impl Cores {
    /// The cores on which the calling thread may run.
    pub fn current() -> Self {
        let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Self::default() };
        Self((0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
    }

    /// Pins the calling thread, and so the threads and processes that it starts.
    pub fn pin(&self) -> io::Result<()> {
        if !self.0.is_empty() {
            let mut set = rustix::thread::CpuSet::new();
            self.0.iter().for_each(|&core| set.set(core));
            rustix::thread::sched_setaffinity(None, &set)?;
        }
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
impl Cores {
    pub fn current() -> Self {
        Self::default()
    }

    pub fn pin(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Servers take cores from the front, and the client has the rest, or at least the last one.
pub struct Layout {
    all: Cores,
    reserved: usize,
}

impl Layout {
    /// `server_threads` is the most threads that any server on this machine will have.
    pub fn new(pin: bool, server_threads: usize) -> Self {
        Self { all: if pin { Cores::current() } else { Cores::default() }, reserved: server_threads }
    }

    pub fn server(&self, threads: usize) -> Cores {
        Cores(self.all.0.iter().copied().take(threads).collect())
    }

    pub fn client(&self) -> Cores {
        Cores(self.all.0[self.reserved.min(self.all.0.len().saturating_sub(1))..].to_vec())
    }

    pub fn client_threads(&self) -> usize {
        let cores = match self.all.0.len() {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            count => count,
        };
        cores.saturating_sub(self.reserved).clamp(1, CLIENT_THREADS_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_shares_a_core_only_when_it_must() {
        let layout = |cores: usize, reserved| Layout { all: Cores((0..cores).collect()), reserved };
        assert_eq!((layout(4, 2).server(1), layout(4, 2).client()), (Cores(vec![0]), Cores(vec![2, 3])));
        assert_eq!((layout(2, 2).server(2), layout(2, 2).client()), (Cores(vec![0, 1]), Cores(vec![1])));
        assert_eq!((layout(4, 2).client_threads(), layout(2, 2).client_threads()), (2, 1));
    }
}
