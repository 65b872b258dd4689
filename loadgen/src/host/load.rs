//! How busy the machine is with the work of others.

use std::time::Duration;

use super::Cores;

/// In cores. Above this, others take enough to move the figures.
pub const FOREIGN_LOAD_MAX: f64 = 0.2;
const WATCH_TIME: Duration = Duration::from_millis(250);

/// Sleeps for a moment, and returns how many of `cores` were in use meanwhile, where the system says.
pub fn foreign_load(cores: &Cores) -> Option<f64> {
    let read = || Some(busy_ticks(&std::fs::read_to_string("/proc/stat").ok()?, cores));
    let before = read()?;
    std::thread::sleep(WATCH_TIME);
    let seconds = read()?.saturating_sub(before) as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some(seconds / WATCH_TIME.as_secs_f64())
}

fn busy_ticks(stat: &str, cores: &Cores) -> u64 {
    // User, nice, system, the two kinds of interrupt, and what the hypervisor took.
    const BUSY_COLUMNS: [usize; 6] = [1, 2, 3, 6, 7, 8];
    let of_core = |line: &str| -> Option<u64> {
        let words: Vec<&str> = line.split_whitespace().collect();
        words.first()?.strip_prefix("cpu")?.parse().ok().filter(|core| cores.0.contains(core))?;
        BUSY_COLUMNS.iter().map(|&column| words.get(column)?.parse::<u64>().ok()).sum()
    };
    stat.lines().filter_map(of_core).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_busy_time_of_the_given_cores_counts() {
        let stat = "cpu  9 9 9 9 9 9 9 9\ncpu0 9 9 9 9 9 9 9 9\ncpu1 1 2 4 500 500 8 16 32 0 0\nintr 7\n";
        assert_eq!(busy_ticks(stat, &Cores(vec![1])), 63);
    }
}
