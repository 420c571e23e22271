//! Gives each remote session, call and consumer a local address, to which its queue sends events.

use super::proxy_session::SessionKey;
use crate::{
    mail::{Outbox, QueueCall},
    model::{ChannelAddress, ConnectionId, ConsumerId, IdMap, QueueAddress},
};

#[derive(Default)]
pub(super) struct RemoteClients {
    all: IdMap<ConnectionId, RemoteClient>,
    last_id: u64,
}

pub(super) struct RemoteClient {
    pub(super) key: SessionKey,
    pub(super) session: u64,
    pub(super) queue: QueueAddress,
    /// This is the ticket and the call that await a reply.
    pub(super) pending_call: Option<(u64, QueueCall)>,
    pub(super) consumer: Option<ConsumerId>,
    /// This is the cost of the deliveries that the client's socket has not accepted. Each consumer has its own window.
    pub(super) owed: usize,
}

impl RemoteClient {
    pub(super) fn new(key: SessionKey, session: u64, queue: QueueAddress) -> Self {
        Self { key, session, queue, pending_call: None, consumer: None, owed: 0 }
    }
}

impl RemoteClients {
    pub(super) fn add(&mut self, client: RemoteClient, outbox: &Outbox) -> ChannelAddress {
        self.last_id += 1;
        let connection = ConnectionId::new(outbox.remote_address(), self.last_id);
        self.all.insert(connection, client);
        ChannelAddress { connection, number: 1 }
    }

    /// A consumer takes over the address of the call that subscribed it.
    pub(super) fn add_consumer(&mut self, connection: ConnectionId, consumer: ConsumerId, caller: RemoteClient) {
        self.all.insert(connection, RemoteClient { consumer: Some(consumer), ..caller });
    }

    pub(super) fn get(&mut self, connection: ConnectionId) -> Option<&mut RemoteClient> {
        self.all.get_mut(&connection)
    }

    pub(super) fn remove(&mut self, connection: ConnectionId) -> Option<RemoteClient> {
        self.all.remove(&connection)
    }

    pub(super) fn remove_all_of(&mut self, queue: QueueAddress) {
        self.all.retain(|_, client| client.queue != queue);
    }
}
