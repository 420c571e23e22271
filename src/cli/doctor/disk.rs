//! Checks the disk under the data folder, without opening or locking any of a broker's files.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    path::{self, Path},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use rustix::fs::{fstatfs, fstatvfs};

use super::Finding;

/// The magic numbers of tmpfs and ramfs in `statfs(2)`.
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
const SYNCS_MAX: usize = 50;
const SYNCING_TIME_MAX: Duration = Duration::from_secs(1);
const SLOW_SYNC: Duration = Duration::from_millis(5);
const FREE_SPACE_ADVISED: ByteSize = ByteSize::gib(1);

pub(super) fn examine(data_dir: &Path) -> Vec<Finding> {
    measure(data_dir).unwrap_or_else(|error| {
        let finding = Finding::new("data folder", format!("cannot write in {data_dir:?}: {error}"));
        vec![finding.fail("run this as the broker's user, and give --data-dir a folder with room that it may write in")]
    })
}

fn measure(data_dir: &Path) -> io::Result<Vec<Finding>> {
    let data_dir = path::absolute(data_dir)?;
    let is_missing = |path: &Path| path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let existing = data_dir.ancestors().find(|path| !is_missing(path)).unwrap_or(&data_dir);
    // The file has no name, so a broker never sees it, and it disappears however this process ends.
    let mut file = tempfile::tempfile_in(existing)?;
    let state = if existing == data_dir { "is writable" } else { "can be created" };
    Ok(vec![Finding::new("data folder", format!("{data_dir:?} {state}")), free_space(&file)?, sync(&mut file)?])
}

fn free_space(file: &File) -> io::Result<Finding> {
    let usage = fstatvfs(file)?;
    let free = ByteSize(usage.f_bavail.saturating_mul(usage.f_frsize));
    Ok(Finding::new("free space", free.to_string()).warn_if(
        free < FREE_SPACE_ADVISED,
        "make room, or use another disk: backlogs go there, and publishers are blocked below --disk-free-min",
    ))
}

fn sync(file: &mut File) -> io::Result<Finding> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || (times.len() < SYNCS_MAX && start.elapsed() < SYNCING_TIME_MAX) {
        let before = Instant::now();
        file.write_all(&[0xA5; 4096])?;
        file.sync_data()?;
        times.push(before.elapsed());
    }
    if MEMORY_FILE_SYSTEMS.contains(&(fstatfs(&*file)?.f_type as u32)) {
        let finding = Finding::new("sync", "the folder is in memory (tmpfs), where a sync means nothing");
        return Ok(finding.warn_if(true, "put --data-dir on a disk, or a reboot loses even confirmed messages"));
    }
    Ok(judge_syncs(times))
}

fn judge_syncs(mut times: Vec<Duration>) -> Finding {
    times.sort();
    let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
    Finding::new("sync", format!("{median:.1?} for a 4 KiB append; the longest of {} took {longest:.1?}", times.len()))
        .warn_if(
            median > SLOW_SYNC,
            "each confirm of a persistent message waits this long, so keep many in flight or use a faster disk; \
             `--sync interval` does not wait, but a power cut can then lose confirmed messages",
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_median_is_a_warning_and_one_slow_sync_is_not() {
        let judge = |times: [u64; 3]| judge_syncs(times.map(Duration::from_millis).into()).to_string();
        assert!(judge([1, 90, 1]).starts_with("ok"));
        assert!(judge([20, 1, 30]).starts_with("warning"));
    }
}
