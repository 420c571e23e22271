//! Limits that all connections share, whichever shard they are on.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{DEFAULT_BODY_SIZE_MAX, LoginBudget};

/// A limited amount, such as of memory. Its clones share one count.
#[derive(Clone)]
pub struct Pool(Arc<Counts>);

#[derive(Default)]
struct Counts {
    max: AtomicUsize,
    used: AtomicUsize,
    progress: AtomicUsize,
}

/// A part of one pool, which goes back when it is dropped.
#[derive(Default)]
pub struct Reservation {
    pool: Option<Pool>,
    size: usize,
}

/// The bounds on what connections hold that no queue can move to disk.
#[derive(Clone)]
pub struct Pools {
    /// This counts the open connections.
    pub connections: Pool,
    /// This counts the bytes of open transactions and half-received messages.
    pub(super) assembly: Pool,
    /// This counts the connections that wait for `assembly`.
    pub(super) waiting: Pool,
    /// This counts the bytes that track unacknowledged deliveries.
    pub(super) unacked_memory: Pool,
    /// This counts the bytes that channels and consumers take.
    pub(super) channel_memory: Pool,
    /// This counts the bytes of publishes that proxies keep for queues without a leader.
    pub leaderless: Pool,
    /// This counts the bytes of connections whose sockets are gone, and whose publishes still wait for the cluster.
    pub(super) disconnected: Pool,
    /// Each shard may have read this many bytes that no queue has taken in.
    pub(super) ingress_max: usize,
    /// Each shard may use this much memory for the input of connections that have not logged in.
    pub login_input_max: usize,
}

impl Pools {
    /// `memory_limit` is the limit of the whole process.
    pub fn new(memory_limit: u64, shard_count: usize) -> Self {
        let memory = usize::try_from(memory_limit).unwrap_or(usize::MAX);
        Self {
            connections: Pool::new(usize::MAX),
            assembly: Pool::new((memory / 8).max(2 * DEFAULT_BODY_SIZE_MAX)),
            waiting: Pool::new(usize::MAX),
            unacked_memory: Pool::new(memory / 16),
            channel_memory: Pool::new(memory / 8),
            leaderless: Pool::new(memory / 8),
            disconnected: Pool::new(memory / 8),
            ingress_max: memory / 16 / shard_count,
            login_input_max: LoginBudget::new(memory_limit).input / shard_count,
        }
    }

    /// Makes sure that two messages with bodies of this size can be received at a time.
    pub fn with_room_for(self, body_size_max: usize) -> Self {
        self.assembly.set_max(self.assembly.max().max(2 * body_size_max));
        self
    }

    #[cfg(feature = "internals")]
    pub fn used(&self) -> [usize; 5] {
        [&self.connections, &self.assembly, &self.waiting, &self.unacked_memory, &self.channel_memory].map(Pool::used)
    }
}

impl Pool {
    pub fn new(max: usize) -> Self {
        Self(Arc::new(Counts { max: max.into(), ..Counts::default() }))
    }

    pub fn max(&self) -> usize {
        self.0.max.load(Relaxed)
    }

    /// Lowering the limit does not revoke any reservation.
    pub fn set_max(&self, max: usize) {
        self.0.max.store(max, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// This counter changes whenever a reservation is released, or is about to be.
    pub(super) fn progress(&self) -> usize {
        self.0.progress.load(Relaxed)
    }

    pub(super) fn note_progress(&self) {
        self.0.progress.fetch_add(1, Relaxed);
    }

    pub fn take_one(&self) -> Option<Reservation> {
        self.take(1)
    }

    pub fn take(&self, size: usize) -> Option<Reservation> {
        let mut reservation = Reservation::default();
        reservation.grow_to(size, self).then_some(reservation)
    }

    /// Counts memory that is already in use, even beyond the limit.
    pub(super) fn overdraw(&self, size: usize) -> Reservation {
        self.0.used.fetch_add(size, Relaxed);
        Reservation { pool: Some(self.clone()), size }
    }
}

impl Reservation {
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns whether it now has at least `size`.
    pub fn grow_to(&mut self, size: usize, pool: &Pool) -> bool {
        let Some(more @ 1..) = size.checked_sub(self.size) else { return true };
        let fits = |used: usize| used.checked_add(more).filter(|used| *used <= pool.max());
        if pool.0.used.try_update(Relaxed, Relaxed, fits).is_err() {
            return false;
        }
        self.pool.get_or_insert_with(|| pool.clone());
        self.size = size;
        true
    }

    pub(super) fn shrink_to(&mut self, size: usize) {
        if let Some(pool) = self.pool.as_ref().filter(|_| size < self.size) {
            pool.0.used.fetch_sub(self.size - size, Relaxed);
            pool.note_progress();
            self.size = size;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
