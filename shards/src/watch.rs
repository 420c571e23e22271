//! Waits for one descriptor to become ready.
//!
//! Each poll of glommio's `PollState` stores one more waker, until the descriptor is ready. So a watch polls only
//! when it begins, and learns of the end from its own waker.

use std::{
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
};

use glommio::io::{PollState, PollableFd};

use crate::reactor::Signals;

/// A watch must be dropped before its descriptor is closed.
pub(crate) struct Watch {
    poll: PollState,
    interest: Interest,
    waker: Arc<ReadyWaker>,
}

#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Read,
    Write,
}

struct ReadyWaker {
    is_awaited: AtomicBool,
    token: Option<u64>,
    signals: Arc<Signals>,
}

impl Watch {
    /// When the descriptor is ready, the watch wakes the shard's task and reports `token`.
    pub(crate) fn new(interest: Interest, token: Option<u64>, signals: Arc<Signals>) -> Self {
        let waker = Arc::new(ReadyWaker { is_awaited: AtomicBool::new(false), token, signals });
        Self { poll: PollState::new(), interest, waker }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waker.is_awaited.load(Relaxed)
    }

    /// Starts waiting, unless the watch is waiting already.
    pub(crate) fn begin(&mut self, descriptor: &PollableFd<impl AsRawFd>) {
        if self.is_waiting() {
            return;
        }
        self.waker.is_awaited.store(true, Relaxed);
        self.poll = PollState::new();
        let waker = Waker::from(self.waker.clone());
        let context = &mut Context::from_waker(&waker);
        let poll = match self.interest {
            Interest::Read => descriptor.poll_readable(context, &mut self.poll),
            Interest::Write => descriptor.poll_writable(context, &mut self.poll),
        };
        if poll.is_ready() {
            waker.wake();
        }
    }

    /// Reports the token without ending the wait.
    pub(crate) fn report(&self) {
        self.waker.signals.report(self.waker.token);
    }
}

impl Wake for ReadyWaker {
    fn wake(self: Arc<Self>) {
        self.is_awaited.store(false, Relaxed);
        self.signals.report(self.token);
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn glommio_holds_one_waker_however_often_a_watch_is_begun() {
        glommio::LocalExecutor::default().run(async {
            let silent = PollableFd::new(eventfd(0, EventfdFlags::NONBLOCK).unwrap()).unwrap();
            let mut watch = Watch::new(Interest::Read, None, Arc::default());
            for _ in 0..100 {
                watch.begin(&silent);
            }
            assert!(watch.is_waiting());
            assert_eq!(Arc::strong_count(&watch.waker), 2);
        });
    }
}
