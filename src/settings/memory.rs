//! How much memory this process may use.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The machine's memory or the cgroup's limit, whichever is less. Read once.
pub(super) fn available_bytes() -> Option<usize> {
    static BYTES: LazyLock<Option<usize>> = LazyLock::new(|| {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        machine_bytes().into_iter().chain(cgroup_bytes(Path::new("/sys/fs/cgroup"), &membership)).min()
    });
    *BYTES
}

#[cfg(target_os = "linux")]
fn machine_bytes() -> Option<usize> {
    let info = rustix::system::sysinfo();
    Some(usize::try_from(info.totalram).ok()?.saturating_mul(usize::try_from(info.mem_unit).ok()?))
}

#[cfg(not(target_os = "linux"))]
fn machine_bytes() -> Option<usize> {
    let key = if cfg!(target_os = "macos") { "hw.memsize" } else { "hw.physmem" };
    let output = std::process::Command::new("sysctl").args(["-n", key]).output().ok()?;
    str::from_utf8(&output.stdout).ok()?.trim().parse().ok()
}

/// The tightest limit on the process's cgroup or any above it. Inside a container only the top one is visible.
pub(super) fn cgroup_bytes(mount: &Path, membership: &str) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit_of).min()
}
