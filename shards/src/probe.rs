//! Asks the kernel for what glommio needs before glommio does, so that a refusal is an error with a remedy.

use std::{convert::Infallible, fs, io, thread};

use io_uring::{IoUring, Probe, opcode};
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use crate::StartError;

/// glommio refuses to start with less.
const MEMLOCK_MIN: u64 = 512 << 10;
/// glommio locks 192 KiB of buffers if it can, and goes on if it cannot. But some kernels count a shard's rings too, about
/// 48 KiB, and there the first shards' buffers must leave room for the last shard's rings.
const MEMLOCK_PER_SHARD: u64 = 256 << 10;
/// A thread still counts against the limit for a moment after it has been joined.
const THREADS_SPARE: usize = 4;

/// These are the newest operations that glommio needs. A kernel that has them has the rest.
const OPERATIONS: [(&str, u8); 5] = [
    ("OPENAT", opcode::OpenAt::CODE),
    ("STATX", opcode::Statx::CODE),
    ("SEND", opcode::Send::CODE),
    ("RECV", opcode::Recv::CODE),
    ("SPLICE", opcode::Splice::CODE),
];

/// Why executors cannot run here, and what to change.
#[derive(Debug, thiserror::Error)]
#[error("{cause}\nhelp: {help}")]
pub struct Refusal {
    cause: String,
    help: &'static str,
}

/// Returns a limit on locked memory that lets this many shards use io_uring on any kernel, or `None` if the host forbids
/// io_uring whatever the limit.
pub fn ample_locked_memory(shard_count: usize) -> Option<u64> {
    let error = try_ring().and_then(|probe| probe).err();
    let could_work = error.is_none_or(|error| Errno::from_io_error(&error) == Some(Errno::NOMEM));
    could_work.then(|| (shard_count as u64 * MEMLOCK_PER_SHARD).max(MEMLOCK_MIN))
}

/// Checks that the kernel, the sandbox and this process's limits allow an executor.
pub(crate) fn probe_kernel() -> Result<(), StartError> {
    let memlock = raise_memlock();
    let probe = try_ring().map_err(StartError::Thread)?.map_err(|error| {
        let disabled = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|value| value.trim() != "0");
        explain(&error, disabled)
    })?;
    if let Some((name, _)) = OPERATIONS.iter().find(|(_, code)| !probe.is_supported(*code)) {
        return Err(Refusal { cause: format!("this kernel's io_uring lacks {name}"), help: NEWER_KERNEL }.into());
    }
    Ok(check_memlock(memlock)?)
}

/// Checks that this many more threads can run at once.
pub(crate) fn probe_threads(count: usize) -> io::Result<()> {
    let (hold, held) = flume::bounded::<Infallible>(0);
    let mut threads = Vec::new();
    let result = (0..count + THREADS_SPARE).try_for_each(|_| {
        let held = held.clone();
        thread::Builder::new().spawn(move || held.recv().is_err()).map(|thread| threads.push(thread))
    });
    drop(hold);
    for thread in threads {
        thread.join().expect("a waiting thread does not panic");
    }
    result
}

/// Makes each of the three system calls, since a sandbox may refuse any one, and glommio panics if it cannot enter a
/// ring. The outer error is that of the thread.
fn try_ring() -> io::Result<io::Result<Probe>> {
    // Tearing a ring down interrupts a system call of the thread that owned it, so the ring gets a thread of its own.
    let thread = thread::Builder::new().spawn(|| {
        let (ring, mut probe) = (IoUring::new(2)?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        ring.submit()?;
        Ok(probe)
    })?;
    Ok(thread.join().expect("the probe does not panic"))
}

const NEWER_KERNEL: &str = "use Linux 5.8 or later";
const RAISE_MEMLOCK: &str = "raise it with `ulimit -l`, systemd's LimitMEMLOCK= or Docker's `--ulimit memlock=`";

/// Raises the soft limit on locked memory to the hard one, and returns the limit that is then in force.
fn raise_memlock() -> Option<u64> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    // A sandbox may refuse even this, and then the old limit stays.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Memlock).current
}

fn check_memlock(limit: Option<u64>) -> Result<(), Refusal> {
    match limit {
        Some(bytes) if bytes < MEMLOCK_MIN => Err(Refusal {
            cause: format!(
                "the locked-memory limit is {} KiB, and io_uring needs {} KiB",
                bytes >> 10,
                MEMLOCK_MIN >> 10
            ),
            help: RAISE_MEMLOCK,
        }),
        _ => Ok(()),
    }
}

fn explain(error: &io::Error, disabled_by_sysctl: bool) -> Refusal {
    let (cause, help) = match Errno::from_io_error(error) {
        Some(Errno::PERM) if disabled_by_sysctl => {
            ("io_uring is turned off on this host", "run `sysctl kernel.io_uring_disabled=0`")
        }
        Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS) => (
            "io_uring is not permitted here",
            "most containers forbid it, and it needs Linux 5.8 or later; use `--io auto` or `--io epoll`",
        ),
        Some(Errno::NOMEM) => ("the locked-memory limit leaves no room for io_uring", RAISE_MEMLOCK),
        Some(Errno::MFILE) => ("no file descriptor is left for io_uring", "raise the limit with `ulimit -n`"),
        _ => ("io_uring does not work here", NEWER_KERNEL),
    };
    Refusal { cause: format!("{cause}: {error}"), help }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_own_remedy() {
        let denied = io::Error::from(Errno::PERM);
        assert!(explain(&denied, true).to_string().contains("kernel.io_uring_disabled=0"));
        assert!(explain(&denied, false).to_string().contains("epoll"));
        assert!(explain(&Errno::INVAL.into(), false).to_string().contains("Linux 5.8"));
        assert!(check_memlock(Some(64 << 10)).unwrap_err().to_string().contains("ulimit -l"));
        assert!(check_memlock(None).is_ok());
    }
}
