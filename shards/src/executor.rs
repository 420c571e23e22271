//! Starts and ends the pinned executors.

use std::{
    convert::Infallible,
    io,
    panic::AssertUnwindSafe,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use futures_lite::FutureExt;
use glommio::{ExecutorJoinHandle, LocalExecutorBuilder, channels::local_channel};

use crate::{Reactor, Refusal, probe_kernel, reactor::Signals};

/// When this timer fires, an executor can park with runnable tasks (glommio/glommio#53). The reactor's
/// gate does the timer's job instead.
const PREEMPT_TIMER: Duration = Duration::from_secs(3600);
/// This is the least that glommio accepts. It is locked memory, and serves only glommio's own file buffers.
const IO_MEMORY: usize = 64 << 10;
const BACKSTOP_PERIOD: Duration = Duration::from_secs(1);

/// The running executors.
pub struct Shards {
    executors: Vec<ExecutorJoinHandle<()>>,
    backstop: JoinHandle<()>,
    stop_backstop: flume::Sender<Infallible>,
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
    #[error("cannot start a thread")]
    Thread(#[from] io::Error),
}

impl Shards {
    /// Runs each task on an executor of its own, pinned to the next of `cpus` in a cycle. No task begins
    /// unless every executor has started.
    pub fn start<Task>(cpus: &[usize], tasks: impl IntoIterator<Item = Task>) -> Result<Self, StartError>
    where
        Task: AsyncFnOnce(Reactor) + Send + 'static,
    {
        // Tearing a ring down interrupts a system call of the thread that owned it, so the probe gets a thread of its
        // own.
        thread::Builder::new().spawn(probe_kernel)?.join().expect("the probe does not panic")?;
        let (begin, begun) = flume::unbounded();
        let (mut executors, mut signals) = (Vec::new(), Vec::new());
        for (shard, (task, &cpu)) in tasks.into_iter().zip(cpus.iter().cycle()).enumerate() {
            let own_signals = Arc::new(Signals::default());
            signals.push(own_signals.clone());
            let executor = spawn_executor(shard, cpu, own_signals, begun.clone(), task);
            executors.push(executor.map_err(|cause| StartError::Executor { shard, cpu, cause })?);
        }
        let (stop_backstop, stopped) = flume::bounded(0);
        let backstop = thread::Builder::new().name("backstop".into()).spawn(move || {
            // Should glommio ever lose a wake-up, the shard is late by a second, not for ever.
            while stopped.recv_timeout(BACKSTOP_PERIOD) == Err(flume::RecvTimeoutError::Timeout) {
                for signals in &signals {
                    signals.task.wake();
                }
            }
        })?;
        for _ in &executors {
            begin.send(()).expect("a receiver is held here");
        }
        Ok(Self { executors, backstop, stop_backstop })
    }

    /// Waits until every task has ended itself. Nothing cancels one: a cancelled glommio task leaks.
    pub fn join(self) {
        for executor in self.executors {
            executor.join().expect("a shard's panic ends the process");
        }
        drop(self.stop_backstop);
        self.backstop.join().expect("the backstop does not panic");
    }
}

fn spawn_executor(
    shard: usize,
    cpu: usize,
    signals: Arc<Signals>,
    begin: flume::Receiver<()>,
    task: impl AsyncFnOnce(Reactor) + Send + 'static,
) -> Result<ExecutorJoinHandle<()>, String> {
    // `spawn` succeeds even when the executor then fails to start, so the executor reports for itself.
    let (report, started) = flume::bounded(1);
    let executor = LocalExecutorBuilder::new(glommio::Placement::Fixed(cpu))
        .name(&format!("shard{shard}"))
        .preempt_timer(PREEMPT_TIMER)
        .io_memory(IO_MEMORY)
        .spawn(move || async move {
            match Reactor::new(signals) {
                Err(error) => {
                    let _ = report.send(Err(error));
                }
                Ok(reactor) => {
                    if report.send(Ok(())).is_err() {
                        return;
                    }
                    if begin.recv().is_ok() {
                        run_detached(task(reactor)).await;
                    }
                }
            }
        })
        .map_err(|error| error.to_string())?;
    match started.recv() {
        Ok(Ok(())) => Ok(executor),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(executor.join().err().map_or_else(|| "it ended".into(), |error| error.to_string())),
    }
}

/// A task with a live handle, as the root future is, races with wakers that other threads drop. So the
/// real work runs in a task whose handle is dropped at once, and the root only waits for it.
async fn run_detached(task: impl Future<Output = ()> + 'static) {
    let (running, ended) = local_channel::new_unbounded::<Infallible>();
    let task = async move {
        // A panic would end just this executor, while sends to it still succeed.
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            std::process::abort();
        }
        drop(running);
    };
    let queue = glommio::executor().current_task_queue();
    drop(glommio::spawn_local_into(task, queue).expect("the current queue exists").detach());
    ended.recv().await;
}
