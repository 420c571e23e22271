//! Reserves threads and descriptors before a start changes the data folder, so that a refusal leaves the folder as it
//! was.

use std::{
    fs::File,
    io,
    thread::{self, JoinHandle},
};

use anyhow::bail;
use rustix::io::Errno;
use shardmq_shards::{Driver, Shards, StartError};

use super::shard_loop::{Handles, ShardLoop};
use crate::broker::Shard;

/// These are for the catalog, the manifest (two), the watch on silent sockets (two), and files that are open briefly.
const LATER_FILES: usize = 10;
/// An acceptor clones its socket, and takes the next connection's descriptor while it waits.
const FILES_PER_ACCEPTOR: usize = 2;

/// Executors that wait for their shards. They end if this is dropped.
pub(super) struct IdleShards {
    executors: Shards,
    senders: Vec<flume::Sender<(Shard, Handles)>>,
}

/// A thread that waits for its work. It ends if this is dropped.
pub(super) struct IdleThread<T> {
    sender: flume::Sender<Box<dyn FnOnce() -> T + Send>>,
    thread: JoinHandle<Option<T>>,
}

impl IdleShards {
    pub(super) fn start(cpus: &[usize], driver: Option<Driver>, count: usize) -> Result<Self, StartError> {
        let (mut senders, mut tasks) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (sender, receiver) = flume::bounded(1);
            senders.push(sender);
            tasks.push(async move |reactor| {
                if let Ok((shard, handles)) = receiver.recv() {
                    ShardLoop::new(shard, reactor, handles).run().await;
                }
            });
        }
        let executors = Shards::start(cpus, driver, tasks)?;
        if let Some(cause) = executors.fallback_cause() {
            tracing::info!(cause, "using epoll in place of io_uring");
        }
        if !executors.is_pinned() {
            tracing::warn!("the shards are not pinned to CPUs, because this host forbids sched_setaffinity");
        }
        Ok(Self { executors, senders })
    }

    pub(super) fn driver(&self) -> Driver {
        self.executors.driver()
    }

    pub(super) fn run(self, shards: Vec<(Shard, Handles)>) -> Shards {
        for (sender, shard) in self.senders.iter().zip(shards) {
            sender.send(shard).expect("the executor waits for its shard");
        }
        self.executors
    }
}

impl<T: Send + 'static> IdleThread<T> {
    pub(super) fn spawn(name: &str) -> io::Result<Self> {
        let (sender, receiver) = flume::bounded::<Box<dyn FnOnce() -> T + Send>>(1);
        let thread = thread::Builder::new().name(name.into()).spawn(move || receiver.recv().ok().map(|work| work()))?;
        Ok(Self { sender, thread })
    }

    pub(super) fn run(self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<Option<T>> {
        self.sender.send(Box::new(work)).expect("the thread waits for its work");
        self.thread
    }
}

/// Fails unless enough descriptors are left for the acceptors and for taking over the data folder.
pub(super) fn check_descriptors(acceptors: usize) -> anyhow::Result<()> {
    let count = LATER_FILES + FILES_PER_ACCEPTOR * acceptors;
    let opened: io::Result<Vec<_>> = (0..count).map(|_| File::open("/dev/null")).collect();
    match opened {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
            bail!("too few file descriptors are left: {error}\nhelp: raise the limit with `ulimit -n`")
        }
        _ => Ok(()),
    }
}
