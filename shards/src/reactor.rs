//! Tells a shard's task when there is something to do.

use std::{
    io,
    net::TcpStream,
    os::fd::{AsRawFd, OwnedFd},
    rc::Rc,
    sync::Arc,
    task::{Wake, Waker},
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, eventfd};

use crate::{
    Inbox, Socket,
    parking::Parking,
    poller::Poller,
    registry::{Registration, Registry},
    timer::Timer,
};

/// A shard that has had no input for this long parks in glommio. Until then it sleeps in its own poller, from which it
/// wakes at a fraction of the cost.
const PARK_AFTER: Duration = Duration::from_millis(100);

/// A shard's view of its executor: [`wait`](Self::wait), then [`take_ready`](Self::take_ready), in a loop.
pub struct Reactor {
    /// This is `None` without glommio. It is dropped before the registry closes its notifier.
    parking: Option<Parking>,
    registry: Rc<Registry>,
    timer: Timer,
    /// This is dropped before the waker closes its descriptor.
    _waker_registration: Registration,
    waker: Waker,
    last_input: Instant,
}

/// Ends a shard's sleep from another thread. Every write is an event, so the counter is never read.
struct EventfdWaker(OwnedFd);

impl Reactor {
    pub(crate) fn new(poller: Poller, parking: Option<Parking>) -> io::Result<Self> {
        let registry = Registry::new(poller);
        let waker = Arc::new(EventfdWaker(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let timer = Timer::new(&registry)?;
        let _waker_registration = registry.register(waker.0.as_raw_fd(), None)?;
        Ok(Self { parking, registry, timer, _waker_registration, waker: waker.into(), last_input: Instant::now() })
    }

    /// Adopts a connection. `token` is reported as ready at once, and then whenever a read or write that would have
    /// blocked is worth trying again.
    pub fn register(&self, stream: TcpStream, token: u64) -> io::Result<Socket> {
        Socket::new(stream, token, &self.registry)
    }

    /// Returns once a socket is ready, a batch has come or `deadline` has passed, or sooner.
    pub async fn wait<Batch>(&mut self, inbox: &mut Inbox<Batch>, deadline: Option<Instant>) {
        let now = Instant::now();
        let has_work = self.registry.any_ready() || deadline.is_some_and(|deadline| deadline <= now);
        if has_work || !inbox.prepare_to_sleep(&self.waker) {
            // Even a shard that never sleeps looks at all its sockets in each turn, so a busy one starves no other.
            self.registry.poll(false);
            self.last_input = now;
            return;
        }
        let park_at = self.parking.as_ref().map(|_| self.last_input + PARK_AFTER);
        let wake_at = deadline.into_iter().chain(park_at.filter(|time| *time > now)).min();
        if let Some(time) = wake_at {
            self.timer.fire_by(time, now);
        }
        let is_idle = park_at.is_some_and(|time| time <= now);
        if is_idle {
            self.park(inbox).await;
        } else {
            self.registry.poll(true);
        }
        let has_batch = inbox.end_sleep();
        if has_batch || self.registry.any_ready() {
            self.last_input = if is_idle { Instant::now() } else { now };
        }
    }

    /// Replaces the contents of `tokens` with those of the sockets that are ready, each once.
    pub fn take_ready(&mut self, tokens: &mut Vec<u64>) {
        tokens.clear();
        self.registry.take_ready(tokens);
    }

    async fn park<Batch>(&self, inbox: &Inbox<Batch>) {
        let Some(parking) = &self.parking else { return };
        self.registry.set_notifying(true);
        // An event from before that call has not touched the notifier.
        if !self.registry.poll(false) {
            parking.park(inbox).await;
        }
        self.registry.set_notifying(false);
        self.registry.poll(false);
    }
}

impl Wake for EventfdWaker {
    fn wake(self: Arc<Self>) {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }
}
