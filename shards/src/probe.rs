//! Asks the kernel for io_uring before glommio does, so that a refusal can be explained.

use std::{fs, io};

use io_uring::{IoUring, Probe, opcode};
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

const MEMLOCK_MIN: u64 = 512 << 10;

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

/// Checks that the kernel, the sandbox and this process's limits allow an executor.
pub(crate) fn probe_kernel() -> Result<(), Refusal> {
    check_memlock(raise_memlock())?;
    let mut probe = Probe::new();
    IoUring::new(2).and_then(|ring| ring.submitter().register_probe(&mut probe)).map_err(|error| {
        let disabled = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|value| value.trim() != "0");
        explain(&error, disabled)
    })?;
    match OPERATIONS.iter().find(|(_, code)| !probe.is_supported(*code)) {
        Some((name, _)) => Err(Refusal { cause: format!("this kernel's io_uring lacks {name}"), help: NEWER_KERNEL }),
        None => Ok(()),
    }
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
            "most containers forbid it, and it needs Linux 5.8 or later; the epoll driver works everywhere",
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
