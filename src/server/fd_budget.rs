//! Budgets file descriptors, so that clients cannot take those that the store needs. It also bounds handshake memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use shardmq_shards::Mesh;

use super::{ShardInput, host};
use crate::{
    catalog::Catalog,
    protocol::amqp091::{LoginBudget, Pool, Reservation},
};

/// A shard opens a journal, its folder, and a segment.
const FILES_PER_SHARD: usize = 4;
/// These are for the catalog, the manifest, the certificates, the watch on silent sockets, and connections that wait
/// here.
const OTHER_FILES: usize = 17;
/// These are for a node's links and their handshakes.
const PEER_FILES: usize = 64;
/// This reserve lets an operator connect even when no client can.
const HTTP_RESERVE: usize = 8;
/// Up to this many sockets beyond the connection limit are accepted, so that further clients can be told of that limit.
const REFUSALS_MAX: usize = 64;
/// This covers a connection, its socket and a usual login.
const HANDSHAKE_SIZE: usize = 8 << 10;
/// This adds the TLS state.
const TLS_HANDSHAKE_SIZE: usize = 24 << 10;
const WAIT_MAX: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(5);

pub(super) struct FdBudget {
    /// This many descriptors are withheld from clients.
    kept: usize,
    sockets: Pool,
    connections: Pool,
    http_reserve: Pool,
    /// HTTP connections beyond the reserve also count against `connections`.
    http_others: Pool,
    handshake_memory: Pool,
    catalog: Arc<ArcSwap<Catalog>>,
    is_shut: AtomicBool,
    mesh: Mesh<ShardInput>,
}

impl FdBudget {
    /// Call this once the shards run, because it withholds the descriptors that are open by then.
    pub(super) fn new(
        connections: Pool,
        listeners: usize,
        budget: LoginBudget,
        catalog: Arc<ArcSwap<Catalog>>,
        mesh: Mesh<ShardInput>,
    ) -> Self {
        let for_peers = if catalog.load().cluster.is_some() { PEER_FILES } else { 0 };
        let to_come = for_peers + FILES_PER_SHARD * mesh.shard_count() + OTHER_FILES + HTTP_RESERVE + listeners;
        Self {
            kept: host::open_files() as usize + to_come,
            sockets: Pool::new(0),
            connections,
            http_reserve: Pool::new(HTTP_RESERVE),
            http_others: Pool::new(0),
            handshake_memory: Pool::new(budget.fixed),
            catalog,
            is_shut: AtomicBool::new(false),
            mesh,
        }
    }

    /// A node's catalog may be out of date until it has joined its cluster. Clients wait in the backlog meanwhile.
    pub(super) fn wait_until_joined(&self) {
        while !self.is_shut.load(Relaxed) && self.catalog.load().cluster.as_ref().is_some_and(|it| !it.has_joined()) {
            thread::sleep(RETRY_DELAY);
        }
    }

    /// Ends every wait.
    pub(super) fn shut(&self) {
        self.is_shut.store(true, Relaxed);
    }

    /// Later clients wait in the kernel's backlog meanwhile. `drop_if_stalled` closes slow sockets that no shard has
    /// yet.
    pub(super) fn wait_for_descriptor(&self, drop_if_stalled: impl Fn()) -> Option<Reservation> {
        self.wait_for(|| {
            self.follow_limit();
            let descriptor = self.sockets.take_one();
            if descriptor.is_none() {
                drop_if_stalled();
            }
            descriptor
        })
    }

    /// Reserves the memory for an AMQP connection's handshake.
    pub(super) fn wait_for_memory(&self, is_tls: bool) -> Option<Reservation> {
        self.wait_for(|| self.handshake_memory.take(if is_tls { TLS_HANDSHAKE_SIZE } else { HANDSHAKE_SIZE }))
    }

    pub(super) fn admit_http(&self) -> Option<Vec<Reservation>> {
        self.follow_limit();
        if let Some(reserved) = self.http_reserve.take_one() {
            return Some(vec![reserved]);
        }
        [&self.http_others, &self.connections, &self.sockets].into_iter().map(Pool::take_one).collect()
    }

    pub(super) fn is_open(&self) -> bool {
        self.follow_limit();
        self.connections.used() < self.connections.max()
    }

    fn wait_for(&self, take: impl Fn() -> Option<Reservation>) -> Option<Reservation> {
        let start = Instant::now();
        loop {
            let reservation = take();
            if reservation.is_some() || start.elapsed() >= WAIT_MAX || self.is_shut.load(Relaxed) {
                return reservation;
            }
            for shard in 0..self.mesh.shard_count() {
                self.mesh.send(shard, ShardInput::RoomWanted);
            }
            thread::sleep(RETRY_DELAY);
        }
    }

    /// Reads the limit on open files again, because `prlimit` can change it while the broker runs.
    fn follow_limit(&self) {
        let sockets = usize::try_from(host::open_files_max()).unwrap_or(usize::MAX).saturating_sub(self.kept).max(4);
        self.sockets.set_max(sockets);
        self.connections.set_max(sockets - (sockets / 8).clamp(1, REFUSALS_MAX));
        self.http_others.set_max(sockets / 4);
    }
}
