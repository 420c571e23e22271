//! Tells a shard's task when there is something to do.

use std::{
    future::poll_fn,
    io,
    net::TcpStream,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
    time::{Duration, Instant},
};

use atomic_waker::AtomicWaker;
use glommio::io::PollableFd;
use rustix::event::{EventfdFlags, eventfd};

use crate::{Inbox, Socket, timer::Timer};

/// How long a busy task may go without letting glommio look at the other sockets.
const GATE_BUDGET: Duration = Duration::from_micros(250);

/// A shard's view of its executor: [`wait`](Self::wait), then [`take_ready`](Self::take_ready), in a loop.
pub struct Reactor {
    signals: Arc<Signals>,
    timer: Timer,
    /// This descriptor is always writable, so awaiting it forces a trip through glommio's reactor. `yield_if_needed`
    /// and a zero sleep do not, and with those one busy socket starves its shard.
    gate: PollableFd<OwnedFd>,
    last_trip: Instant,
}

/// The state that wakers share with the task. Only the shard's own thread takes the lock, but `Waker` demands `Sync`.
#[derive(Default)]
pub(crate) struct Signals {
    ready: Mutex<Vec<u64>>,
    pub(crate) task: AtomicWaker,
}

impl Reactor {
    pub(crate) fn new(signals: Arc<Signals>) -> io::Result<Self> {
        let gate = PollableFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        Ok(Self { timer: Timer::new(signals.clone())?, signals, gate, last_trip: Instant::now() })
    }

    /// Adopts a connection. `token` is reported as ready at once, and then whenever a read or write that would have
    /// blocked is worth trying again.
    pub fn register(&self, stream: TcpStream, token: u64) -> io::Result<Socket> {
        Socket::new(stream, token, &self.signals)
    }

    /// Returns once a socket is ready, a batch has come or `deadline` has passed, or sooner.
    pub async fn wait<Batch>(&mut self, inbox: &mut Inbox<Batch>, deadline: Option<Instant>) {
        let now = Instant::now();
        let mut slept = false;
        if deadline.is_none_or(|deadline| deadline > now) {
            if let Some(deadline) = deadline {
                self.timer.fire_by(deadline, now);
            }
            poll_fn(|context| {
                self.signals.task.register(context.waker());
                if self.signals.any_ready() || inbox.has_batch(context) || self.timer.has_fired() {
                    return Poll::Ready(());
                }
                slept = true;
                Poll::Pending
            })
            .await;
        }
        if !slept {
            if now.duration_since(self.last_trip) < GATE_BUDGET {
                return;
            }
            // An error also comes through the reactor, so the trip has been made either way.
            let _ = self.gate.writable().await;
        }
        self.last_trip = Instant::now();
    }

    /// Replaces the contents of `tokens` with those of the sockets that are ready, each once.
    pub fn take_ready(&mut self, tokens: &mut Vec<u64>) {
        tokens.clear();
        std::mem::swap(tokens, &mut self.signals.ready());
        tokens.sort_unstable();
        tokens.dedup();
    }
}

impl Signals {
    /// Wakes the task, with the token of a socket that is ready if there is one.
    pub(crate) fn report(&self, token: Option<u64>) {
        self.ready().extend(token);
        self.task.wake();
    }

    fn ready(&self) -> std::sync::MutexGuard<'_, Vec<u64>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn any_ready(&self) -> bool {
        !self.ready().is_empty()
    }
}
