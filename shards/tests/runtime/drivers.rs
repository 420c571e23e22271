//! Choosing a driver on hosts that refuse something.

use std::{fs, thread, time::Instant};

use libc::{ENOSYS, EPERM};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardmq_shards::{Driver, Mesh, Reactor, Shards, StartError, allowed_cpus};

use crate::{
    PAUSE, TIMEOUT, parking, run_shard,
    sandbox::{IO_URING, alone, before_linux_6_1, refusing},
};

#[test]
fn io_uring_is_the_first_choice() {
    assert_eq!(choose(2), (Driver::IoUring, None));
}

#[test]
fn epoll_takes_over_if_any_io_uring_call_is_refused() {
    for errno in [EPERM, ENOSYS] {
        for calls in IO_URING.chunks(1).chain([&IO_URING[..]]) {
            let (driver, cause) = refusing(calls, errno, || choose(2));
            let cause = cause.unwrap_or_default();
            assert_eq!(driver, Driver::Epoll, "{calls:?}");
            assert!(cause.starts_with("io_uring is not permitted here") && !cause.contains('\n'), "{calls:?}: {cause}");
        }
    }
}

#[test]
fn demand_for_a_forbidden_io_uring_is_refused() {
    let error = refusing(&IO_URING, EPERM, || start(Some(Driver::IoUring), 1).err()).expect("the start fails");
    assert!(matches!(error, StartError::Refused(_)) && error.to_string().contains("--io epoll"), "{error}");
}

#[test]
fn glommio_parks_and_wakes_without_membarrier() {
    // glommio asks for membarrier once in a process.
    alone("drivers::glommio_parks_and_wakes_without_membarrier", || {
        refusing(&[libc::SYS_membarrier], EPERM, || parking::batch_ends_every_park(Driver::IoUring));
    });
}

#[test]
fn glommio_gets_an_epoll_set_only_before_linux_6_1() {
    alone("drivers::glommio_gets_an_epoll_set_only_before_linux_6_1", || {
        let has_epoll_set = || run_shard(Driver::IoUring, async |_reactor, _, _| descriptors().contains("eventpoll"));
        assert_eq!((has_epoll_set(), before_linux_6_1(has_epoll_set)), (false, true));
    });
}

#[test]
fn soft_limit_on_locked_memory_is_raised_and_a_low_hard_one_means_epoll() {
    alone("drivers::soft_limit_on_locked_memory_is_raised_and_a_low_hard_one_means_epoll", || {
        let (low, maximum) = (Some(64 << 10), getrlimit(Resource::Memlock).maximum);
        setrlimit(Resource::Memlock, Rlimit { current: low, maximum }).unwrap();
        assert_eq!(choose(1), (Driver::IoUring, None));
        assert_eq!(getrlimit(Resource::Memlock).current, maximum);

        setrlimit(Resource::Memlock, Rlimit { current: low, maximum: low }).unwrap();
        let (driver, cause) = choose(1);
        assert!(driver == Driver::Epoll && cause.is_some_and(|cause| cause.contains("locked-memory limit")));
    });
}

#[test]
fn shards_leave_no_descriptor_open() {
    alone("drivers::shards_leave_no_descriptor_open", || {
        let before = descriptors();
        parking::socket_ends_every_park(Driver::IoUring);
        parking::batch_ends_every_park(Driver::Epoll);
        // The first executors have started by the time that the last one fails.
        let cpus = [allowed_cpus().unwrap()[0], usize::MAX];
        assert!(Shards::start(&cpus, None, cpus.map(|_| async |_: Reactor| ())).is_err());

        // glommio does not wait for its helper threads, each of which holds a descriptor.
        let deadline = Instant::now() + TIMEOUT;
        while descriptors() != before && Instant::now() < deadline {
            thread::sleep(PAUSE);
        }
        assert_eq!(descriptors(), before);
    });
}

/// Returns the driver on which this many shards have run, and why it is not io_uring.
fn choose(shard_count: usize) -> (Driver, Option<String>) {
    let shards = start(None, shard_count).unwrap();
    let choice = (shards.driver(), shards.fallback_cause().map(String::from));
    shards.join();
    choice
}

fn start(driver: Option<Driver>, shard_count: usize) -> Result<Shards, StartError> {
    let (_, inboxes) = Mesh::<()>::new(shard_count);
    let tasks = inboxes.into_iter().map(|mut inbox| {
        async move |mut reactor: Reactor| reactor.wait(&mut inbox, Some(Instant::now() + PAUSE)).await
    });
    Shards::start(&allowed_cpus().unwrap(), driver, tasks)
}

/// Lists what the process has open.
fn descriptors() -> String {
    let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.map(|target| format!("{}\n", target.display())).collect()
}
