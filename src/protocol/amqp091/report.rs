//! A connection as an operator sees it.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    amqp::TableBuf,
    model::{ConnectionId, ConsumerId, Name, QueueAddress, Reading, ShardId, Timestamp},
};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SocketAddresses {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub is_tls: bool,
}

/// What a client has said about itself.
#[derive(Default, Serialize, Deserialize)]
pub struct ClientProperties {
    pub properties: TableBuf,
    pub mechanism: Name,
}

/// Variants are sent to other nodes by position, and the first release reads the first two as a `bool`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum PublishState {
    Running,
    Blocked,
    /// A quota slows the connection's publishes.
    Flow,
}

impl PublishState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Blocked => "blocked",
            Self::Flow => "flow",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ConnectionReport {
    pub id: ConnectionId,
    pub shard: ShardId,
    pub addresses: SocketAddresses,
    pub client_properties: Arc<ClientProperties>,
    pub connected_at: Timestamp,
    pub user: Name,
    pub vhost: Name,
    pub state: PublishState,
    pub heartbeat_seconds: u64,
    pub frame_max: usize,
    pub channel_max: u16,
    pub unsent_size: usize,
    pub flows: Reading,
    pub channels: Vec<ChannelReport>,
}

#[derive(Serialize, Deserialize)]
pub struct ChannelReport {
    pub number: u16,
    pub confirms: bool,
    pub is_transactional: bool,
    pub prefetch: u16,
    pub global_prefetch: u16,
    pub unacked: u64,
    pub unconfirmed: u64,
    pub uncommitted: u64,
    pub uncommitted_acks: u64,
    pub flows: Reading,
    pub consumers: Vec<ConsumerReport>,
}

#[derive(Serialize, Deserialize)]
pub struct ConsumerReport {
    pub id: ConsumerId,
    pub tag: Name,
    pub queue: QueueAddress,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub timeout_milliseconds: u64,
    pub arguments: TableBuf,
}
