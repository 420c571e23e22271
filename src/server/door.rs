//! Shares out the descriptors, so that clients cannot take those that the store needs.

use std::{
    thread,
    time::{Duration, Instant},
};

use shardmq_shards::Mesh;

use super::{Envelope, host};
use crate::session::{Pool, Share};

/// A journal and its folder, and a segment.
const FILES_PER_SHARD: usize = 4;
/// For the catalog, the certificates, and connections that are accepted and wait here.
const OTHER_FILES: usize = 12;
/// So that an operator gets in even when no client does.
const HTTP_RESERVE: usize = 8;
/// Sockets beyond the limit on connections, through which further clients are told of that limit.
const REFUSALS_MAX: usize = 64;
const WAIT_MAX: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(5);

pub(super) struct Door {
    /// Descriptors that are not for clients.
    kept: usize,
    sockets: Pool,
    connections: Pool,
    http_reserve: Pool,
    /// Those beyond the reserve count as connections too.
    http_others: Pool,
    mesh: Mesh<Envelope>,
}

impl Door {
    /// Call it once the shards run, since it keeps what is open by then.
    pub(super) fn new(connections: Pool, listeners: usize, mesh: Mesh<Envelope>) -> Self {
        let to_come = FILES_PER_SHARD * mesh.shard_count() + OTHER_FILES + HTTP_RESERVE + listeners;
        let (sockets, http_reserve, http_others) = (Pool::new(0), Pool::new(HTTP_RESERVE), Pool::new(0));
        Self { kept: host::open_files() as usize + to_come, sockets, connections, http_reserve, http_others, mesh }
    }

    /// Waits for a descriptor, while later clients wait in the kernel's backlog.
    pub(super) fn admit_amqp(&self) -> Option<Share> {
        let start = Instant::now();
        while start.elapsed() < WAIT_MAX {
            self.follow_limit();
            if let Some(socket) = self.sockets.take_one() {
                return Some(socket);
            }
            (0..self.mesh.shard_count()).for_each(|shard| self.mesh.send(shard, Envelope::DescriptorWanted));
            thread::sleep(RETRY_DELAY);
        }
        None
    }

    pub(super) fn admit_http(&self) -> Option<Vec<Share>> {
        self.follow_limit();
        let others = || [&self.http_others, &self.connections, &self.sockets].into_iter().map(Pool::take_one).collect();
        self.http_reserve.take_one().map(|share| vec![share]).or_else(others)
    }

    pub(super) fn is_open(&self) -> bool {
        self.follow_limit();
        self.connections.used() < self.connections.max()
    }

    /// `prlimit` can change it while the broker runs.
    fn follow_limit(&self) {
        let sockets = usize::try_from(host::open_files_max()).unwrap_or(usize::MAX).saturating_sub(self.kept).max(4);
        self.sockets.set_max(sockets);
        self.connections.set_max(sockets - (sockets / 8).clamp(1, REFUSALS_MAX));
        self.http_others.set_max(sockets / 4);
    }
}
