//! What an operator may ask of a shard. Each answer is quick: the asker takes long lists a piece at a time.

use super::Shard;
use crate::{
    model::{ConnectionId, Histogram, QueueAddress, ShardId},
    protocol::amqp091::{Connection, ConnectionReport, Traffic},
    queue::{Drops, QueueReport},
};

/// How a shard's work has come to it.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The messages in each batch that had any.
    pub batch_sizes: Histogram<1, 4>,
    pub from_other_shards: u64,
    /// Connections that have moved here.
    pub arrivals: u64,
}

/// The connection is on this shard, or on its way there.
pub struct OnOtherShard(pub ShardId);

impl Shard {
    pub fn load(&self) -> Load {
        self.load
    }

    pub fn traffic(&self) -> &Traffic {
        &self.context.traffic
    }

    pub fn alarm(&self) -> Option<&'static str> {
        self.context.alarm()
    }

    /// The connections that this shard accepted, wherever they are now. So each is on exactly one shard's list.
    pub fn connection_ids(&self) -> Vec<ConnectionId> {
        let outbox = &self.context.outbox;
        let stayed = self.connections.ids().into_iter().filter(|id| outbox.moved_to(*id).is_none());
        stayed.chain(outbox.moved_connections().filter(|id| id.shard() == outbox.shard())).collect()
    }

    /// None for one that is not open.
    pub fn report_connection(&mut self, id: ConnectionId) -> Result<Option<ConnectionReport>, OnOtherShard> {
        let (shard, now) = (self.context.outbox.shard(), self.context.now);
        let report = self.find(id)?.and_then(|connection| connection.report(shard, now));
        let clock_offset = self.store().clock_offset;
        Ok(report.map(|report| ConnectionReport { connected_at: report.connected_at.shifted(clock_offset), ..report }))
    }

    /// Closes one connection with 320.
    pub fn close(&mut self, id: ConnectionId, reason: &str) -> Result<(), OnOtherShard> {
        let now = self.context.now;
        self.connections.touch(id);
        self.find(id)?.into_iter().for_each(|connection| connection.force_close(reason, now));
        Ok(())
    }

    fn find(&mut self, id: ConnectionId) -> Result<Option<&mut Connection>, OnOtherShard> {
        match (self.connections.get(id), self.context.outbox.moved_to(id)) {
            (None, Some(shard)) => Err(OnOtherShard(shard)),
            (connection, _) => Ok(connection),
        }
    }

    /// That of this node's own disk.
    pub fn own_alarm(&self) -> Option<&'static str> {
        self.alarm
    }

    /// None unless this node has a replica of the queue.
    pub fn report_replica(&self, address: QueueAddress) -> Option<super::ReplicaReport> {
        self.queues.report_replica(address)
    }

    pub fn drops(&self) -> &Drops {
        self.queues.drops()
    }

    pub fn report_queue(&self, address: QueueAddress) -> Option<QueueReport> {
        self.queues.report(address, self.context.now)
    }
}
