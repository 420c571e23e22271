//! Which CPUs this process may use.

use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs in this process's affinity mask. glommio's own list ignores `taskset`, and its pinning
/// escapes it.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// As many of the allowed CPUs as the cgroup's quota can keep busy.
pub fn usable_cpus() -> io::Result<Vec<usize>> {
    let mut cpus = allowed_cpus()?;
    cpus.truncate(thread::available_parallelism()?.get());
    Ok(cpus)
}
