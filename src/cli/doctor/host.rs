//! Checks the kernel, the process's limits and its CPUs.

use anyhow::Context;
use bytesize::ByteSize;
use rustix::process::{Resource, getrlimit};
use shardmq_shards::{Driver, Reactor, Shards, StartError, allowed_cpus, ample_locked_memory, usable_cpus};

use super::Finding;

/// This is enough for 10,000 connections and the store's files.
const OPEN_FILES_ADVISED: u64 = 16_384;

pub(super) fn examine(driver: Option<Driver>) -> anyhow::Result<Vec<Finding>> {
    let (allowed, usable) = allowed_cpus().and_then(|it| Ok((it, usable_cpus()?))).context("cannot find the CPUs")?;
    let mut findings = executors(&usable, driver);
    findings.push(open_files());
    findings.extend(file_size());
    findings.push(cpus(allowed.len(), usable.len()));
    Ok(findings)
}

/// Starts real, idle executors, because the resources that they need depend on the kernel.
fn executors(cpus: &[usize], choice: Option<Driver>) -> Vec<Finding> {
    let started = Shards::start(cpus, choice, cpus.iter().map(|_| async |_: Reactor| ()));
    let mut findings = vec![io_driver(started.as_ref())];
    if choice != Some(Driver::Epoll) {
        let has_io_uring = started.as_ref().is_ok_and(|shards| shards.driver() == Driver::IoUring);
        findings.extend(locked_memory(cpus.len(), has_io_uring));
    }
    if let Ok(shards) = started {
        if !shards.is_pinned() {
            let finding = Finding::new("pinning", "forbidden here, so shards move between CPUs");
            findings.push(finding.warn_if(true, "allow the system call sched_setaffinity"));
        }
        shards.join();
    }
    findings
}

fn io_driver(started: Result<&Shards, &StartError>) -> Finding {
    match started {
        Ok(shards) => {
            let cause = shards.fallback_cause().map(|cause| format!(", because {cause}")).unwrap_or_default();
            Finding::new("I/O driver", format!("{}{cause}", shards.driver()))
        }
        Err(error) => {
            let text = error.to_string();
            let (cause, help) = text.split_once("\nhelp: ").expect("every failure to start has a remedy");
            Finding::new("I/O driver", cause).fail(help)
        }
    }
}

/// Returns `None` where the host forbids io_uring, since epoll locks no memory.
fn locked_memory(shards: usize, has_io_uring: bool) -> Option<Finding> {
    let ample = ample_locked_memory(shards)?;
    let Some(limit) = getrlimit(Resource::Memlock).current else {
        return Some(Finding::new("locked memory", "no limit"));
    };
    let fix = format!(
        "for io_uring, raise the hard limit: `ulimit -l {}` as root, or LimitMEMLOCK= in the systemd unit",
        ample >> 10
    );
    Some(
        Finding::new("locked memory", format!("up to {}", ByteSize(limit)))
            .warn_if(!has_io_uring && limit < ample, fix),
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
