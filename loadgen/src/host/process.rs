//! What another process uses, from `/proc`. Where there is none, every answer is `None`.

use std::fs;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Process(pub u32);

impl Process {
    /// User and system time of all threads.
    pub fn cpu(self) -> Option<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0)).ok()?;
        // The name before the parenthesis may hold spaces. utime and stime are fields 14 and 15.
        let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let ticks: u64 = times.map(|field| field.parse::<u64>().ok()).sum::<Option<_>>()?;
        Some(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
    }

    pub fn total_cpu(processes: &[Self]) -> Option<Duration> {
        processes.first().and(processes.iter().map(|process| process.cpu()).sum())
    }

    pub fn rss_bytes(self) -> Option<u64> {
        self.status_bytes("VmRSS:")
    }

    pub fn peak_rss_bytes(self) -> Option<u64> {
        self.status_bytes("VmHWM:")
    }

    pub fn descriptors(self) -> Option<u64> {
        Some(fs::read_dir(format!("/proc/{}/fd", self.0)).ok()?.count() as u64)
    }

    fn status_bytes(self, field: &str) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    }
}
