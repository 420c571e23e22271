//! Ids that also name the shard for their mail. No id is ever reused, so stale mail reaches nobody.

use std::{
    cmp::Ordering,
    hash::{Hash, Hasher},
};

use serde::{Deserialize, Serialize};

pub type ShardId = u16;
/// Nodes are numbered from 1. A broker that is in no cluster has 0.
pub type NodeId = u8;

/// A node together with its data folder. With a new folder it has a new id, so it cannot pass for what it was.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId(pub u64);

/// A connection. Its shard is the one that accepted it, which it may have left since.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

/// A consumer, unique across shards and nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConsumerId(u64);

/// A queue, with what a publisher needs to know about it.
///
/// A conversion changes the queue's kind and whether it is relayed, while clients and mail still have the earlier
/// address. Those bits therefore do not count when addresses are compared.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct QueueAddress(u64);

/// What a queue stores. An address has two bits for it, and the value 2 is free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QueueKind {
    /// It stores nothing, and ends with its node's process.
    Transient,
    /// It stores its persistent messages.
    Durable,
    /// It stores every message, and has replicas if it is in a cluster.
    Quorum,
}

/// A channel. Number 0 is the connection itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelAddress {
    pub connection: ConnectionId,
    pub number: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConsumerAddress {
    pub channel: ChannelAddress,
    pub id: ConsumerId,
}

/// What is behind a [`ConnectionId`]. Clients that live on no shard have the mail addresses after the last shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientKind {
    /// A connection to this node. Its deliveries take room in its window on the queue's shard.
    Connection,
    /// A request to this node's HTTP API.
    Operator,
    /// A client of another node, which reaches the queue through a proxy there.
    Remote,
}

fn on_shard(shard: ShardId, serial: u64) -> u64 {
    serial << ShardId::BITS | u64::from(shard)
}

/// Gives the number from which a node counts its connections and consumers, so that no two nodes give out the same id.
pub fn first_serial(node: NodeId) -> u64 {
    u64::from(node) << (u64::BITS - ShardId::BITS - NodeId::BITS)
}

/// Reads where a node listens for its peers: `HOST:PORT`. The host is looked up at each call, as it may move.
pub fn parse_peer_address(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').ok_or("expected an address such as 10.0.0.1:25672")?;
    url::Host::parse(host).map_err(|_| "expected a host name, an IPv4 address, or an IPv6 address in brackets")?;
    let port = port.parse::<std::num::NonZeroU16>().map_err(|_| "expected a port from 1 to 65535")?;
    Ok(format!("{host}:{port}"))
}

impl ReplicaId {
    pub fn new(node: NodeId, random: u64) -> Self {
        Self(random << NodeId::BITS | u64::from(node))
    }

    pub fn node(self) -> NodeId {
        self.0 as NodeId
    }
}

impl ConnectionId {
    pub fn new(shard: ShardId, serial: u64) -> Self {
        Self(on_shard(shard, serial))
    }

    pub fn shard(self) -> ShardId {
        self.0 as ShardId
    }

    pub fn node(self) -> NodeId {
        (self.0 >> (u64::BITS - NodeId::BITS)) as NodeId
    }
}

impl ClientKind {
    /// The number of mail addresses: one for each shard, one for the operator, and one for remote clients.
    pub fn address_count(shard_count: usize) -> usize {
        shard_count + 2
    }

    #[inline]
    pub fn operator_address(shard_count: usize) -> ShardId {
        shard_count as ShardId
    }

    #[inline]
    pub fn remote_address(shard_count: usize) -> ShardId {
        shard_count as ShardId + 1
    }

    #[inline]
    pub fn of(client: ConnectionId, shard_count: usize) -> Self {
        if client.shard() == Self::operator_address(shard_count) {
            Self::Operator
        } else if client.shard() == Self::remote_address(shard_count) {
            Self::Remote
        } else {
            Self::Connection
        }
    }
}

impl ConsumerId {
    pub fn new(shard: ShardId, serial: u64) -> Self {
        Self(on_shard(shard, serial))
    }
}

impl QueueAddress {
    pub fn new(shard: ShardId, id: u64, kind: QueueKind) -> Self {
        let kind_bits = match kind {
            QueueKind::Transient => 0,
            QueueKind::Durable => 1,
            QueueKind::Quorum => 3,
        };
        Self(on_shard(shard, id << 3 | kind_bits))
    }

    #[inline(always)]
    pub fn kind(self) -> QueueKind {
        match self.0 >> ShardId::BITS & 3 {
            0 => QueueKind::Transient,
            1 => QueueKind::Durable,
            _ => QueueKind::Quorum,
        }
    }

    /// Marks a queue that is on another node, or may be. Its shard on this node passes requests on.
    #[must_use]
    pub fn relayed(self) -> Self {
        Self(self.0 | 4 << ShardId::BITS)
    }

    #[inline(always)]
    pub fn is_relayed(self) -> bool {
        self.0 >> ShardId::BITS & 4 != 0
    }

    /// Whether this is a quorum queue in a cluster.
    #[inline(always)]
    pub fn is_replicated(self) -> bool {
        self.0 >> ShardId::BITS & 6 == 6
    }

    /// Whether a message that goes to this queue is written to the journal.
    #[inline]
    pub fn stores(self, is_persistent: bool) -> bool {
        self.0 >> ShardId::BITS & (2 | u64::from(is_persistent)) != 0
    }

    /// Gives the part that is stored on disk. It stays the same when the queue moves to another shard.
    pub fn id(self) -> u64 {
        self.0 >> (ShardId::BITS + 3)
    }

    #[inline(always)]
    fn identity(self) -> u64 {
        self.0 & !(7 << ShardId::BITS)
    }

    pub fn is_durable(self) -> bool {
        self.0 >> ShardId::BITS & 1 == 1
    }

    pub fn shard(self) -> ShardId {
        self.0 as ShardId
    }
}

impl PartialEq for QueueAddress {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for QueueAddress {}

impl Hash for QueueAddress {
    #[inline(always)]
    fn hash<State: Hasher>(&self, state: &mut State) {
        self.identity().hash(state);
    }
}

impl Ord for QueueAddress {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl PartialOrd for QueueAddress {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
