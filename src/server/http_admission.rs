//! Bounds the memory of the HTTP connections on which no request has brought a valid login yet.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Instant,
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    net::tcp::OwnedReadHalf,
    sync::oneshot,
};

use crate::{
    model::Timestamp,
    protocol::amqp091::{LoginBudget, Pool, Reservation, Unauthenticated},
};

/// This covers hyper's two buffers, a parsed head, and the task.
const PLAIN_SIZE: usize = 32 << 10;
/// This adds the TLS state and its output buffer.
const TLS_SIZE: usize = 64 << 10;

pub(super) struct Admission {
    fixed: Pool,
    input_max: usize,
    started_at: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unauthenticated: Unauthenticated<u64>,
    /// Each tells its connection why it must end.
    evictions: HashMap<u64, oneshot::Sender<&'static str>>,
    admitted: u64,
}

/// One connection's share of the budget.
pub(super) struct Permit {
    admission: Arc<Admission>,
    id: u64,
    memory: Mutex<Reservation>,
    has_logged_in: AtomicBool,
    /// This counts the bytes read since the last response.
    input_size: AtomicUsize,
    /// Buffers keep the size that the largest request gave them.
    input_size_max: AtomicUsize,
}

/// Counts what is read from a socket, before TLS sees it.
pub(super) struct CountedReader {
    socket: OwnedReadHalf,
    permit: Arc<Permit>,
    must_yield: bool,
}

impl Admission {
    pub(super) fn new(budget: LoginBudget) -> Self {
        Self {
            fixed: Pool::new(budget.fixed),
            input_max: budget.input,
            started_at: Instant::now(),
            state: Mutex::default(),
        }
    }

    pub(super) fn take_memory(&self, is_tls: bool) -> Option<Reservation> {
        self.fixed.take(if is_tls { TLS_SIZE } else { PLAIN_SIZE })
    }

    /// The receiver gets the cause if the connection must end. It is closed once the connection has logged in.
    pub(super) fn admit(self: &Arc<Self>, memory: Reservation) -> (Permit, oneshot::Receiver<&'static str>) {
        let mut state = self.state();
        let (eviction, evicted) = oneshot::channel();
        state.admitted += 1;
        let id = state.admitted;
        state.unauthenticated.add(id, self.now());
        state.evictions.insert(id, eviction);
        let permit = Permit {
            admission: self.clone(),
            id,
            memory: Mutex::new(memory),
            has_logged_in: AtomicBool::new(false),
            input_size: AtomicUsize::new(0),
            input_size_max: AtomicUsize::new(0),
        };
        (permit, evicted)
    }

    /// Evicts connections that are slow to log in, because a new one is waiting for room.
    pub(super) fn drop_slow(&self) {
        let mut state = self.state();
        for id in state.unauthenticated.take_slow(self.now()) {
            state.evict(id, LoginBudget::SLOW);
        }
    }

    fn now(&self) -> Timestamp {
        Timestamp::default() + self.started_at.elapsed()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock panics")
    }
}

impl State {
    fn evict(&mut self, id: u64, cause: &'static str) {
        if let Some(eviction) = self.evictions.remove(&id) {
            let _ = eviction.send(cause);
        }
    }
}

impl Permit {
    /// From here on, the connection is not counted and cannot be evicted.
    pub(super) fn release(&self) {
        let was_released = self.has_logged_in.swap(true, Relaxed);
        if !was_released {
            let mut state = self.admission.state();
            state.unauthenticated.remove(self.id);
            state.evictions.remove(&self.id);
            *self.memory.lock().expect("no holder of the lock panics") = Reservation::default();
        }
    }

    /// Resets the input count, so that a load balancer's probes do not add up on a connection that it keeps open.
    pub(super) fn note_response(&self) {
        self.input_size.store(0, Relaxed);
    }

    fn count_input(&self, size: usize) {
        let input_size = self.input_size.fetch_add(size, Relaxed) + size;
        let growth = input_size.saturating_sub(self.input_size_max.fetch_max(input_size, Relaxed));
        let mut state = self.admission.state();
        state.unauthenticated.count_input(self.id, growth);
        while let Some(id) = state.unauthenticated.take_largest(self.admission.input_max) {
            state.evict(id, LoginBudget::LARGE);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release();
    }
}

impl CountedReader {
    pub(super) fn new(socket: OwnedReadHalf, permit: Arc<Permit>) -> Self {
        Self { socket, permit, must_yield: false }
    }
}

impl AsyncRead for CountedReader {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.permit.has_logged_in.load(Relaxed) {
            return Pin::new(&mut self.socket).poll_read(context, out);
        }
        // Evicted connections free their memory only when their tasks run, so this task yields after each read.
        if self.must_yield {
            self.must_yield = false;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut part = ReadBuf::new(out.initialize_unfilled_to(out.remaining().min(LoginBudget::READ_SIZE)));
        ready!(Pin::new(&mut self.socket).poll_read(context, &mut part))?;
        let size = part.filled().len();
        out.advance(size);
        self.permit.count_input(size);
        self.must_yield = true;
        Poll::Ready(Ok(()))
    }
}
