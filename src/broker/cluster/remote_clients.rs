//! Gives each remote session, call and consumer a local address, to which its queue sends events.
//!
//! Flow control goes by the connection in that address. So the clients that belong to one connection of another node
//! share a connection id here, and have one delivery window however many they are.

use std::collections::BTreeSet;

use super::proxy_session::SessionKey;
use crate::{
    mail::QueueCall,
    model::{ChannelAddress, ConnectionId, IdMap, NodeId, QueueAddress},
    queue::Context,
};

/// Unused connections are forgotten only once there are this many more than twice the used ones.
const UNUSED_CONNECTIONS_MIN: usize = 64;

#[derive(Default)]
pub(super) struct RemoteClients {
    all: IdMap<(ConnectionId, u16), RemoteClient>,
    /// The keys are the ids that the connections have on their own nodes.
    connections: IdMap<(NodeId, ConnectionId), RemoteConnection>,
    connections_kept: usize,
    last_id: u64,
}

pub(super) struct RemoteClient {
    pub(super) key: SessionKey,
    pub(super) session: u64,
    pub(super) queue: QueueAddress,
    /// This is the ticket and the call that await a reply.
    pub(super) pending_call: Option<(u64, QueueCall)>,
    /// This is the client's connection on its own node, if the proxy has named it.
    pub(super) connection: Option<ConnectionId>,
    /// That connection had started this many consumers on this shard, including this one.
    pub(super) consumers: u16,
}

struct RemoteConnection {
    /// This is the address of its latest client. None is used twice.
    last_address: ChannelAddress,
    consumers: u16,
}

impl RemoteClient {
    pub(super) fn new(key: SessionKey, session: u64, queue: QueueAddress) -> Self {
        Self { key, session, queue, pending_call: None, connection: None, consumers: 0 }
    }
}

impl RemoteClients {
    /// The address has the channel number 0 unless the client's connection is known.
    pub(super) fn add(&mut self, mut client: RemoteClient, context: &Context<'_>) -> ChannelAddress {
        self.last_id += 1;
        let connection = ConnectionId::new(context.outbox.remote_address(), self.last_id);
        let mut address = ChannelAddress { connection, number: 0 };
        if let Some(id) = client.connection {
            self.forget_unused_connections(context);
            let new = || RemoteConnection { last_address: address, consumers: 0 };
            let known = self.connections.entry((client.key.1, id)).or_insert_with(new);
            if known.last_address.number == u16::MAX {
                *known = new();
            }
            known.last_address.number += 1;
            known.consumers += u16::from(matches!(client.pending_call, Some((_, QueueCall::Consume(..)))));
            address = known.last_address;
            client.consumers = known.consumers;
        }
        self.insert(address, client);
        address
    }

    /// A consumer takes over the address of the call that subscribed it.
    pub(super) fn insert(&mut self, address: ChannelAddress, client: RemoteClient) {
        self.all.insert((address.connection, address.number), client);
    }

    pub(super) fn get(&self, address: ChannelAddress) -> Option<&RemoteClient> {
        self.all.get(&(address.connection, address.number))
    }

    pub(super) fn remove(&mut self, address: ChannelAddress) -> Option<RemoteClient> {
        self.all.remove(&(address.connection, address.number))
    }

    pub(super) fn remove_all_of(&mut self, queue: QueueAddress) {
        self.all.retain(|_, client| client.queue != queue);
    }

    /// A connection is remembered while it has deliveries in flight, or it could get a new window by subscribing again.
    fn forget_unused_connections(&mut self, context: &Context<'_>) {
        if self.connections.len() >= 2 * self.connections_kept + UNUSED_CONNECTIONS_MIN {
            let with_clients: BTreeSet<_> = self.all.keys().map(|(connection, _)| *connection).collect();
            let is_used = |id| with_clients.contains(&id) || context.flow_control.has_in_flight(id);
            self.connections.retain(|_, known| is_used(known.last_address.connection));
            self.connections_kept = self.connections.len();
        }
    }
}
