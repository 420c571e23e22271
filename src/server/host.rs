//! Reads this process's resource limits and usage from the host.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    sync::LazyLock,
};

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};

use crate::admin::Usage;

/// The file stays open, so that it can be read when no descriptor is left.
static MEMORY_FIGURES: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());

/// Returns the size of the RAM, or the lowest limit of the process's cgroups if that is less.
pub fn memory_size() -> u64 {
    let info = rustix::system::sysinfo();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory_limit(Path::new("/sys/fs/cgroup"), &groups).min(info.totalram as u64 * u64::from(info.mem_unit))
}

pub(super) fn node_name() -> String {
    format!("shardmq@{}", rustix::system::uname().nodename().to_string_lossy())
}

pub fn resident_size() -> u64 {
    let mut sizes = [0; 128];
    let size = MEMORY_FIGURES.as_ref().and_then(|file| file.read_at(&mut sizes, 0).ok()).unwrap_or(0);
    let sizes = String::from_utf8_lossy(&sizes[..size]);
    let resident_pages: u64 = sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0);
    resident_pages * rustix::param::page_size() as u64
}

pub(super) fn usage(disk_free: u64, is_below_connection_limit: bool) -> Usage {
    let (open_files, open_files_max) = (open_files(), open_files_max());
    Usage {
        memory: resident_size(),
        open_files,
        open_files_max,
        takes_connections: is_below_connection_limit && open_files < open_files_max,
        disk_free,
    }
}

pub(super) fn open_files() -> u64 {
    LazyLock::force(&MEMORY_FIGURES);
    match fs::read_dir("/proc/self/fd") {
        Ok(entries) => entries.count() as u64,
        Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => open_files_max(),
        Err(_) => 0,
    }
}

pub(super) fn open_files_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn cgroup_memory_limit(root: &Path, groups: &str) -> u64 {
    let files = groups.lines().flat_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        // Above `memory.high` the kernel throttles the process, which is as bad for a broker as being killed.
        [_, "", group] => vec![(root.to_owned(), group, "memory.max"), (root.to_owned(), group, "memory.high")],
        [_, "memory", group] => vec![(root.join("memory"), group, "memory.limit_in_bytes")],
        _ => Vec::new(),
    });
    let limits = files.flat_map(|(root, group, name)| {
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        folders.filter_map(move |folder| fs::read_to_string(root.join(folder).join(name)).ok()?.trim().parse().ok())
    });
    limits.min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_any_enclosing_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("system.slice/shardmq.service")).unwrap();
        fs::write(root.path().join("system.slice/memory.max"), "1000\n").unwrap();
        fs::write(root.path().join("system.slice/shardmq.service/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_memory_limit(root.path(), "0::/system.slice/shardmq.service\n"), 1000);
        assert_eq!(cgroup_memory_limit(root.path(), "0::/\n"), u64::MAX);
    }

    #[test]
    fn the_lower_of_the_throttling_limit_and_the_hard_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        for (high, max, expected) in
            [("600", "1000", 600), ("600", "max", 600), ("max", "1000", 1000), ("900", "800", 800)]
        {
            fs::write(root.path().join("memory.high"), high).unwrap();
            fs::write(root.path().join("memory.max"), max).unwrap();
            assert_eq!(cgroup_memory_limit(root.path(), "0::/\n"), expected);
        }
    }
}
