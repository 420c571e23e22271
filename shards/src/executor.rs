//! Starts and ends the pinned executors.

use std::{
    io,
    panic::AssertUnwindSafe,
    thread::{self, JoinHandle},
};

use futures_lite::FutureExt;

use crate::{
    Driver, Reactor, Refusal,
    cpus::pin_to,
    glommio_executor::{self, Backstop},
    poller::Poller,
    probe::{probe_kernel, probe_threads},
};

/// The running executors.
pub struct Shards {
    driver: Driver,
    fallback_cause: Option<String>,
    is_pinned: bool,
    threads: Vec<JoinHandle<()>>,
    backstop: Option<Backstop>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "cannot start shard {shard} on CPU {cpu}: {cause}\n\
         help: use fewer shards, or raise the limits on locked memory (`ulimit -l`) and open files (`ulimit -n`)"
    )]
    Executor { shard: usize, cpu: usize, cause: String },
    #[error("cannot start a thread: {0}\nhelp: use fewer shards, or raise `ulimit -u` or systemd's TasksMax=")]
    Thread(io::Error),
}

impl Shards {
    /// Runs each task on an executor of its own, pinned to the next of `cpus` in a cycle. No task begins
    /// unless every executor has started.
    ///
    /// Without a `driver`, the executors run on io_uring if they can, and otherwise on epoll.
    pub fn start<Task>(
        cpus: &[usize],
        driver: Option<Driver>,
        tasks: impl IntoIterator<Item = Task>,
    ) -> Result<Self, StartError>
    where
        Task: AsyncFnOnce(Reactor) + Send + 'static,
    {
        let tasks = Vec::from_iter(tasks);
        let cpus = Vec::from_iter(cpus.iter().copied().cycle().take(tasks.len()));
        let (shards, senders) = match (Self::start_idle(&cpus, driver.unwrap_or(Driver::IoUring)), driver) {
            (Err(error), None) => {
                let (shards, senders) = Self::start_idle(&cpus, Driver::Epoll)?;
                (Self { fallback_cause: Some(error.cause()), ..shards }, senders)
            }
            (started, _) => started?,
        };
        for (sender, task) in senders.iter().zip(tasks) {
            sender.send(task).expect("the executor waits for its task");
        }
        Ok(shards)
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Returns why io_uring is not in use, if it was tried first.
    pub fn fallback_cause(&self) -> Option<&str> {
        self.fallback_cause.as_deref()
    }

    /// Returns false if a sandbox forbids pinning, so that the executors run on any allowed CPU.
    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Waits until every task has ended itself. Nothing cancels one: a cancelled glommio task leaks.
    pub fn join(self) {
        for thread in self.threads {
            thread.join().expect("a shard's panic ends the process");
        }
        drop(self.backstop);
    }

    /// Each executor waits for a task from its sender, and ends if that is dropped.
    fn start_idle<Task>(cpus: &[usize], driver: Driver) -> Result<(Self, Vec<flume::Sender<Task>>), StartError>
    where
        Task: AsyncFnOnce(Reactor) + Send + 'static,
    {
        let mut shards = Self { driver, fallback_cause: None, is_pinned: true, threads: Vec::new(), backstop: None };
        if driver == Driver::IoUring {
            probe_kernel()?;
            shards.backstop = Some(Backstop::spawn(cpus.len()).map_err(StartError::Thread)?);
            // glommio starts a helper thread for each executor, and panics if it cannot.
            probe_threads(2 * cpus.len()).map_err(StartError::Thread)?;
        }
        match cpus.iter().enumerate().map(|(shard, &cpu)| shards.spawn(shard, cpu)).collect() {
            Ok(senders) => Ok((shards, senders)),
            Err(error) => {
                // The next driver may need the descriptors that these executors hold.
                shards.join();
                Err(error)
            }
        }
    }

    fn spawn<Task>(&mut self, shard: usize, cpu: usize) -> Result<flume::Sender<Task>, StartError>
    where
        Task: AsyncFnOnce(Reactor) + Send + 'static,
    {
        let (sender, tasks) = flume::bounded::<Task>(1);
        let (report, started) = flume::bounded(1);
        let serve = async move |reactor: Reactor, is_pinned: bool| {
            let _ = report.send(is_pinned);
            if let Ok(task) = tasks.recv()
                && AssertUnwindSafe(task(reactor)).catch_unwind().await.is_err()
            {
                // A panic would end just this executor, while sends to it still succeed.
                std::process::abort();
            }
        };
        let (report_failure, failure) = flume::bounded(1);
        let task_waker = self.backstop.as_ref().map(|backstop| backstop.task_waker(shard));
        let thread = thread::Builder::new().name(format!("shard{shard}")).spawn(move || {
            let result = pin_to(cpu).and_then(|is_pinned| {
                let serve = async move |reactor| serve(reactor, is_pinned).await;
                match task_waker {
                    Some(task_waker) => glommio_executor::run(task_waker, serve),
                    None => Reactor::new(Poller::epoll()?, None).map(|it| futures_lite::future::block_on(serve(it))),
                }
            });
            let _ = result.map_err(|error| report_failure.send(error.to_string()));
        });
        self.threads.push(thread.map_err(StartError::Thread)?);
        // An executor that fails to start drops `serve` without calling it.
        let Ok(is_pinned) = started.recv() else {
            let cause = failure.recv().unwrap_or_else(|_| "it ended".into());
            return Err(StartError::Executor { shard, cpu, cause });
        };
        self.is_pinned &= is_pinned;
        Ok(sender)
    }
}

impl StartError {
    /// Returns the message without its help.
    fn cause(&self) -> String {
        self.to_string().lines().take(1).collect()
    }
}
