//! Finds the CPUs that this process may use, and lowers the priority of threads that are not shards.

use std::{io, thread};

use rustix::{
    io::Errno,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

/// The CPUs in this process's affinity mask. glommio's own list ignores `taskset`, and its pinning
/// escapes it.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// Returns as many of the allowed CPUs as the cgroup's quota can keep busy.
pub fn usable_cpus() -> io::Result<Vec<usize>> {
    let mut cpus = allowed_cpus()?;
    cpus.truncate(thread::available_parallelism()?.get());
    Ok(cpus)
}

/// Pins the calling thread, and returns false if a sandbox forbids that. glommio's own pinning fails on a host whose
/// sysfs it cannot parse.
pub(crate) fn pin_to(cpu: usize) -> io::Result<bool> {
    if cpu >= CpuSet::MAX_CPU {
        return Err(Errno::INVAL.into());
    }
    let mut mask = CpuSet::new();
    mask.set(cpu);
    match sched_setaffinity(None, &mask) {
        Ok(()) => Ok(true),
        Err(Errno::PERM | Errno::ACCESS | Errno::NOSYS) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Lowers the priority of the calling thread, and of those that it starts. It is only advice, so a refusal is ignored.
///
/// Niceness alone is not enough: a thread that a shard wakes would still displace that shard, for as long as 50 ms.
#[allow(unsafe_code, reason = "rustix lacks this call")]
pub fn give_way_to_shards(niceness: i32) {
    let _ = rustix::process::setpriority_process(None, niceness);
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads `parameters`, which outlives it.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &parameters) };
}
