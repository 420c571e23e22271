//! Checks the kernel, the process's limits and its CPUs.

use anyhow::Context;
use bytesize::ByteSize;
use rustix::process::{Resource, getrlimit};
use shardmq_shards::{Reactor, Shards, allowed_cpus, usable_cpus};

use super::Finding;

/// This covers a shard's rings and buffers, with room to spare.
const MEMLOCK_PER_SHARD: u64 = 256 << 10;
const MEMLOCK_MIN: u64 = 512 << 10;
/// This is enough for 10,000 connections and the store's files.
const OPEN_FILES_ADVISED: u64 = 16_384;

pub(super) fn examine() -> anyhow::Result<Vec<Finding>> {
    let (allowed, usable) = allowed_cpus().and_then(|it| Ok((it, usable_cpus()?))).context("cannot find the CPUs")?;
    let mut findings = vec![io_uring(&usable), locked_memory(usable.len()), open_files()];
    findings.extend(file_size());
    findings.push(cpus(allowed.len(), usable.len()));
    Ok(findings)
}

/// Starts real, idle executors, because the resources that they need depend on the kernel.
fn io_uring(cpus: &[usize]) -> Finding {
    match Shards::start(cpus, None, cpus.iter().map(|_| async |_: Reactor| ())).map(Shards::join) {
        Ok(()) => Finding::new("io_uring", "an executor started on each usable CPU"),
        Err(error) => {
            let text = error.to_string();
            let (cause, help) = text.split_once("\nhelp: ").unwrap_or((&text, "raise `ulimit -u`, or TasksMax="));
            Finding::new("io_uring", cause).fail(help)
        }
    }
}

fn locked_memory(shards: usize) -> Finding {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return Finding::new("locked memory", "no limit") };
    let advised = (shards as u64 * MEMLOCK_PER_SHARD).max(MEMLOCK_MIN);
    Finding::new("locked memory", format!("up to {}", ByteSize(limit))).warn_if(
        limit < advised,
        format!("run `ulimit -l {}`, or set LimitMEMLOCK=infinity in the systemd unit", advised >> 10),
    )
}

fn open_files() -> Finding {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Finding::new("open files", format!("up to {limit}; each connection takes one")).warn_if(
        limit < OPEN_FILES_ADVISED,
        "raise the hard limit: `ulimit -n 1048576` as root, LimitNOFILE= in the systemd unit, or Docker's `--ulimit nofile=`",
    )
}

fn file_size() -> Option<Finding> {
    let limit = ByteSize(getrlimit(Resource::Fsize).current?);
    let finding = Finding::new("file size", format!("up to {limit}; a file that reaches it blocks publishers"));
    Some(finding.warn_if(true, "run `ulimit -f unlimited`, or remove LimitFSIZE= from the systemd unit"))
}

fn cpus(allowed: usize, usable: usize) -> Finding {
    let quota = if usable < allowed { format!(", but the cgroup's quota covers {usable}") } else { String::new() };
    Finding::new("CPUs", format!("{allowed} in the affinity mask{quota}; --shards defaults to {usable}")).warn_if(
        usable < allowed,
        "every broker with such a quota pins its shards to the same first CPUs, so give this one its own: \
         --cpus, AllowedCPUs= in the systemd unit, or Docker's `--cpuset-cpus`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_below_the_affinity_mask_is_a_warning() {
        let text = cpus(16, 2).to_string();
        assert!(text.starts_with("warning") && text.contains("quota covers 2") && text.contains("--cpus"), "{text}");
        assert!(cpus(2, 2).to_string().starts_with("ok"));
    }
}
