//! A connection as an operator sees it.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Connection, Phase};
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

#[derive(Serialize, Deserialize)]
pub struct ConnectionReport {
    pub id: ConnectionId,
    pub shard: ShardId,
    pub addresses: SocketAddresses,
    pub client_properties: Arc<ClientProperties>,
    pub connected_at: Timestamp,
    pub user: Name,
    pub vhost: Name,
    pub is_blocked: bool,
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

impl Connection {
    #[cfg(feature = "internals")]
    pub fn credit_in_use(&self) -> usize {
        self.state.credit_used + self.state.held_size
    }

    /// Gives `None` unless the connection is open.
    pub fn report(&self, shard: ShardId, now: Timestamp) -> Option<ConnectionReport> {
        let state = &self.state;
        matches!(self.phase, Phase::Running).then(|| ConnectionReport {
            id: state.id,
            shard,
            addresses: state.addresses,
            client_properties: self.client_properties.clone(),
            connected_at: self.connected_at,
            user: state.user.name.clone(),
            vhost: state.vhost.clone(),
            is_blocked: state.is_blocked,
            heartbeat_seconds: self.heartbeat.interval.as_secs(),
            frame_max: state.output.frame_max(),
            channel_max: state.channel_max,
            unsent_size: state.output.len(),
            flows: self.meter.read(now),
            channels: self.channels.values().filter_map(|channel| channel.report(now)).collect(),
        })
    }
}
