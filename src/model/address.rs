//! Ids that also say which shard to write to. None is ever reused, so stale mail finds nobody.

pub type ShardId = u16;

/// A connection. Its shard is the one that accepted it, which it may have left since.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// A consumer, unique across shards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConsumerId(u64);

/// A queue, with what a publisher needs to know about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueAddress(u64);

/// A channel. Number 0 is the connection itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChannelAddress {
    pub session: SessionId,
    pub number: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConsumerAddress {
    pub channel: ChannelAddress,
    pub id: ConsumerId,
}

fn on_shard(shard: ShardId, serial: u64) -> u64 {
    serial << ShardId::BITS | u64::from(shard)
}

impl SessionId {
    pub fn new(shard: ShardId, serial: u64) -> Self {
        Self(on_shard(shard, serial))
    }

    pub fn shard(self) -> ShardId {
        self.0 as ShardId
    }
}

impl ConsumerId {
    pub fn new(shard: ShardId, serial: u64) -> Self {
        Self(on_shard(shard, serial))
    }
}

impl QueueAddress {
    pub fn new(shard: ShardId, id: u64, durable: bool) -> Self {
        Self(on_shard(shard, id << 2 | u64::from(durable)))
    }

    /// For a queue that stores every message, whatever its delivery mode.
    #[must_use]
    pub fn storing_all(self) -> Self {
        Self(self.0 | 2 << ShardId::BITS)
    }

    /// Whether a message that goes to this queue is written to the journal.
    #[inline]
    pub fn stores(self, is_persistent: bool) -> bool {
        self.0 >> ShardId::BITS & (2 | u64::from(is_persistent)) != 0
    }

    /// The part that is stored. It stays the same when the queue moves to another shard.
    pub fn id(self) -> u64 {
        self.0 >> (ShardId::BITS + 2)
    }

    pub fn is_durable(self) -> bool {
        self.0 >> ShardId::BITS & 1 == 1
    }

    pub fn shard(self) -> ShardId {
        self.0 as ShardId
    }
}
