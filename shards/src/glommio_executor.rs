//! Runs a shard's task on glommio.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use atomic_waker::AtomicWaker;
use glommio::{LocalExecutorBuilder, Placement, channels::local_channel};

use crate::{Reactor, parking::Parking, poller::Poller};

/// When this timer fires, an executor can park with runnable tasks (glommio/glommio#53). A shard has only one task,
/// so there is nothing to preempt.
const PREEMPT_TIMER: Duration = Duration::from_secs(365 * 86_400);
/// This is the least that glommio accepts. It is locked memory, and serves only glommio's own file buffers.
const IO_MEMORY: usize = 64 << 10;
/// glommio's rings serve only a parked shard, and they are locked memory too.
const RING_DEPTH: usize = 16;
const BACKSTOP_PERIOD: Duration = Duration::from_secs(1);

/// A thread that wakes the parked tasks now and then. Should glommio ever lose a wake-up, a shard is late by a second,
/// not for ever.
pub(crate) struct Backstop {
    task_wakers: Vec<Arc<AtomicWaker>>,
    running: Option<(flume::Sender<Infallible>, JoinHandle<()>)>,
}

/// Runs `task` on the calling thread, which has been pinned already.
pub(crate) fn run(task_waker: Arc<AtomicWaker>, task: impl AsyncFnOnce(Reactor) + 'static) -> io::Result<()> {
    let builder = LocalExecutorBuilder::new(Placement::Unbound);
    let executor = builder.preempt_timer(PREEMPT_TIMER).io_memory(IO_MEMORY).ring_depth(RING_DEPTH).make()?;
    executor.run(async move {
        let poller = Poller::ring_or_epoll()?;
        let parking = Parking::new(poller.notifier(), task_waker)?;
        run_detached(task(Reactor::new(poller, Some(parking))?)).await;
        Ok(())
    })
}

/// A task with a live handle, as the root future is, races with wakers that other threads drop. So the
/// real work runs in a task whose handle is dropped at once, and the root only waits for it.
async fn run_detached(task: impl Future<Output = ()> + 'static) {
    let (running, ended) = local_channel::new_unbounded::<Infallible>();
    let task = async move {
        task.await;
        drop(running);
    };
    let queue = glommio::executor().current_task_queue();
    drop(glommio::spawn_local_into(task, queue).expect("the current queue exists").detach());
    ended.recv().await;
}

impl Backstop {
    pub(crate) fn spawn(shard_count: usize) -> io::Result<Self> {
        let task_wakers = Vec::from_iter((0..shard_count).map(|_| Arc::new(AtomicWaker::new())));
        let (stop, stopped) = flume::bounded(0);
        let to_wake = task_wakers.clone();
        let thread = thread::Builder::new().name("backstop".into()).spawn(move || {
            while stopped.recv_timeout(BACKSTOP_PERIOD) == Err(flume::RecvTimeoutError::Timeout) {
                for waker in &to_wake {
                    waker.wake();
                }
            }
        })?;
        Ok(Self { task_wakers, running: Some((stop, thread)) })
    }

    /// Returns the place for the waker of this shard's task.
    pub(crate) fn task_waker(&self, shard: usize) -> Arc<AtomicWaker> {
        self.task_wakers[shard].clone()
    }
}

impl Drop for Backstop {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().expect("the backstop does not panic");
        }
    }
}
