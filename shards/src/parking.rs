//! Hands an idle shard's thread back to glommio, until the shard's poller has an event or its inbox a batch.

use std::{
    future::poll_fn,
    io,
    os::fd::RawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use atomic_waker::AtomicWaker;
use glommio::io::{PollState, PollableFd};

use crate::Inbox;

pub(crate) struct Parking {
    notifier: PollableFd<RawFd>,
    task_waker: Arc<AtomicWaker>,
}

struct Notified {
    is_set: AtomicBool,
    task_waker: Arc<AtomicWaker>,
}

impl Parking {
    /// `notifier` must stay open for as long as this exists.
    pub(crate) fn new(notifier: RawFd, task_waker: Arc<AtomicWaker>) -> io::Result<Self> {
        Ok(Self { notifier: PollableFd::new(notifier)?, task_waker })
    }

    /// Returns once the notifier is readable or a batch has come.
    pub(crate) async fn park<Batch>(&self, inbox: &Inbox<Batch>) {
        // Each poll of glommio's `PollState` stores one more waker, and the backstop has the task polled every second.
        // So the state is polled only once, with a waker of its own.
        let notified = Arc::new(Notified { is_set: AtomicBool::new(false), task_waker: self.task_waker.clone() });
        let (waker, mut state) = (Waker::from(notified.clone()), PollState::new());
        // A batch must not take the way through the poller. When one eventfd signals another, the kernel first waits for
        // an RCU grace period, which is about 15 ms.
        if !inbox.prepare_to_sleep(&waker)
            || self.notifier.poll_readable(&mut Context::from_waker(&waker), &mut state).is_ready()
        {
            return;
        }
        poll_fn(|context| {
            self.task_waker.register(context.waker());
            if notified.is_set.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        // The backstop need not disturb a task that runs.
        self.task_waker.take();
    }
}

impl Wake for Notified {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Relaxed);
        self.task_waker.wake();
    }
}
