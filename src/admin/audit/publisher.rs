//! Publishes events to `amq.rabbitmq.event`. Each node publishes only its own, so a subscriber gets each event once.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use super::headers;
use crate::{
    admin::Operator,
    amqp::{Properties, ShortStr},
    audit::{AuditEvent, Class},
    catalog::{Catalog, EVENT_EXCHANGE},
    endpoint::ConfirmMode,
    model::{Body, EnvelopeBuf, Flags, MessageParts, QueueAddress, Timestamp},
    routing::Routing,
};

/// Other events may fill only half of this, so that they cannot crowd out administrative ones.
const BACKLOG_SIZE_MAX: usize = 16 << 20;
/// The publisher waits for the queues after this many events, so it cannot outrun them.
const BATCH_MAX: usize = 1024;

/// The events that wait for the publisher.
pub(super) struct Backlog {
    sender: flume::Sender<(AuditEvent, Timestamp)>,
    receiver: flume::Receiver<(AuditEvent, Timestamp)>,
    size: AtomicUsize,
    dropped: AtomicU64,
}

impl Backlog {
    pub(super) fn new() -> Self {
        let (sender, receiver) = flume::unbounded();
        Self { sender, receiver, size: AtomicUsize::new(0), dropped: AtomicU64::new(0) }
    }

    pub(super) fn add(&self, event: AuditEvent, time: Timestamp) {
        let max = if event.class == Class::Administration { BACKLOG_SIZE_MAX } else { BACKLOG_SIZE_MAX / 2 };
        if self.size.load(Relaxed) >= max {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        self.size.fetch_add(size_of_event(&event), Relaxed);
        self.sender.send((event, time)).expect("the backlog has the receiver too");
    }

    pub(super) fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Relaxed)
    }

    async fn next_batch(&self) -> Vec<(AuditEvent, Timestamp)> {
        let first = self.receiver.recv_async().await.expect("the backlog has the sender too");
        let batch: Vec<_> = iter::once(first).chain(self.receiver.try_iter()).take(BATCH_MAX).collect();
        self.size.fetch_sub(batch.iter().map(|(event, _)| size_of_event(event)).sum(), Relaxed);
        batch
    }
}

pub(super) async fn run(operator: &Arc<Operator>) {
    let backlog = &operator.handles.audit().backlog;
    loop {
        let batch = backlog.next_batch().await;
        let health = operator.health().await;
        let (catalog, node, mut client) = (operator.handles.catalog(), operator.own_name(), operator.client());
        let mut dropped = 0;
        for (event, time) in batch {
            let headers = headers::of(&event, time, &node);
            let properties = Properties {
                headers: Some(headers.as_table()),
                delivery_mode: Some(2),
                timestamp: Some(time.0 / 1000),
                ..Properties::default()
            };
            let (encoded, envelope) = (properties.to_bytes(), EnvelopeBuf::of_amqp(&properties));
            let key = ShortStr::truncated(event.key);
            let routing =
                Routing { key, copies: &[], headers: headers.as_table(), properties: &encoded, serial: rand::random() };
            let queues = route(&catalog, &routing);
            if queues.is_empty() {
                continue;
            }
            // An alarm stops these messages as it stops any others, but subscribers must hear of the alarm itself.
            if health.blocks(&queues, &catalog).is_some() && !event.key.starts_with("alarm.") {
                dropped += 1;
                continue;
            }
            let message = MessageParts {
                exchange: ShortStr::truncated(EVENT_EXCHANGE),
                routing_key: key,
                envelope: envelope.as_envelope(),
                properties: &encoded,
                body: Body::Copied(&[]),
                flags: Flags::PERSISTENT,
            };
            client.publish(&message, &queues, ConfirmMode::On);
        }
        dropped += client.confirm().await.len() as u64;
        backlog.dropped.fetch_add(dropped, Relaxed);
    }
}

fn route(catalog: &Catalog, routing: &Routing<'_>) -> Vec<QueueAddress> {
    let mut queues = Vec::new();
    if let Some(exchange) = catalog.event_exchange()
        && let Ok(vhost) = catalog.vhost(&exchange.spec.vhost)
    {
        vhost.route(Some(exchange), routing, &mut queues);
    }
    queues
}

/// A buffer that has grown step by step may take twice the size of its contents.
fn size_of_event(event: &AuditEvent) -> usize {
    size_of::<(AuditEvent, Timestamp)>() + 2 * event.headers.size()
}
