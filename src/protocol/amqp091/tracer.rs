//! Publishes a shard's trace messages.
//!
//! The tracer has an endpoint and credit of its own, so no client's confirm or credit waits for a trace. When the credit
//! is used up, traces are dropped.

use std::mem;

use super::Trace;
use crate::{
    amqp::{Properties, ShortStr},
    catalog::{Catalog, TRACE_EXCHANGE},
    endpoint::{BrokerHeaders, Endpoint, EndpointEvent, Publish},
    mail::{Event, MessageReader, Outbox},
    model::{
        ChannelAddress, ConnectionId, DROP_LOG_INTERVAL, Envelope, Flags, Message, MessageParts, QueueAddress, ShardId,
        Timestamp,
    },
};

/// The credit is the shard's allowance for input, up to this many bytes.
const CREDIT_MAX: usize = 64 << 20;

pub struct Tracer {
    /// This name is used only outside a cluster, since a cluster names its members.
    pub node_name: String,
    endpoint: Endpoint,
    /// These wait for the end of the round, because the outbox is in use while a delivery is written.
    unsent: Vec<(Message, Vec<QueueAddress>)>,
    unsent_size: usize,
    /// The cost of the traces that are sent, and that their queues have yet to take in.
    credit_used: usize,
    traced: u64,
    dropped: u64,
    dropped_at_last_log: u64,
    next_log_at: Timestamp,
}

impl Tracer {
    pub(super) fn new(shard: ShardId) -> Self {
        // Connections are numbered from 1.
        let address = ChannelAddress { connection: ConnectionId::new(shard, 0), number: 0 };
        Self {
            node_name: String::new(),
            endpoint: Endpoint::new(address),
            unsent: Vec::new(),
            unsent_size: 0,
            credit_used: 0,
            traced: 0,
            dropped: 0,
            dropped_at_last_log: 0,
            next_log_at: Timestamp::default(),
        }
    }

    pub fn address(&self) -> ChannelAddress {
        self.endpoint.address()
    }

    /// Makes a trace message, if a binding wants it. `ingress_max` is the shard's allowance for input.
    #[cold]
    pub(super) fn add(&mut self, trace: &Trace<'_>, catalog: &Catalog, ingress_max: usize) {
        let (Ok(vhost), Some(key)) = (catalog.vhost(trace.vhost), trace.routing_key(catalog)) else { return };
        if !vhost.is_traced || !vhost.has_trace_binding_for(key.as_short()) || trace.is_of_broker_message() {
            return;
        }
        if self.credit_used + self.unsent_size >= ingress_max.min(CREDIT_MAX) {
            self.dropped += 1;
            return;
        }
        let name_in_cluster = catalog.cluster.as_ref().map(|cluster| cluster.name_of(catalog.own_node()));
        let encoded = trace.encode_properties(name_in_cluster.as_ref().unwrap_or(&self.node_name), catalog);
        let properties = Properties::decode(&encoded).unwrap_or_default();
        let (exchange, routing_key) = (ShortStr::truncated(TRACE_EXCHANGE), key.as_short());
        self.traced += 1;
        let queues = Publish::with_headers(exchange, routing_key, &properties, &encoded, BrokerHeaders::default())
            .route_unchecked(vhost, self.traced);
        if queues.is_empty() {
            return;
        }
        let message = MessageParts {
            exchange,
            routing_key,
            envelope: Envelope::default(),
            properties: &encoded,
            body: trace.message.body,
            flags: Flags::empty(),
        };
        self.unsent_size += message.size() + size_of_val(&queues[..]);
        self.unsent.push((Message::new(&message), queues));
    }

    /// Call it before the outbox is sent. `may_send` says whether those queues can take a message now.
    #[inline]
    pub(super) fn flush(
        &mut self,
        may_send: impl Fn(&[QueueAddress]) -> bool,
        catalog: &Catalog,
        outbox: &mut Outbox,
        now: Timestamp,
    ) {
        if !self.unsent.is_empty() {
            self.send(&may_send, catalog, outbox);
        }
        if self.dropped > self.dropped_at_last_log && now >= self.next_log_at {
            self.next_log_at = now + DROP_LOG_INTERVAL;
            self.dropped_at_last_log = self.dropped;
            tracing::warn!(total = self.dropped, "dropping trace messages");
        }
    }

    #[cold]
    fn send(&mut self, may_send: &dyn Fn(&[QueueAddress]) -> bool, catalog: &Catalog, outbox: &mut Outbox) {
        for (message, mut queues) in mem::take(&mut self.unsent) {
            catalog.refresh_addresses(&mut queues);
            if may_send(&queues) {
                self.credit_used += self.endpoint.publish(&message.view().parts(), &queues, outbox).cost;
            } else {
                self.dropped += 1;
            }
        }
        self.unsent_size = 0;
        self.endpoint.flush(outbox);
    }

    /// Takes the mail for its [`address`](Self::address).
    pub fn handle(&mut self, event: Event, messages: &mut MessageReader<'_>, outbox: &mut Outbox, now: Timestamp) {
        self.endpoint.handle(event, messages, now, outbox, |event| {
            if let EndpointEvent::CreditReturned { cost } = event {
                self.credit_used -= cost;
            }
        });
    }
}
