//! Publishes events to `amq.rabbitmq.event`. Each node publishes only its own, so a subscriber gets each event once.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::headers;
use crate::{
    admin::{Operator, operator::LocalClient},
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
/// It waits no longer than this, or a queue without a leader or a disk would keep the events from all others.
const CONFIRM_WAIT_MAX: Duration = Duration::from_millis(250);

/// The events that wait for the publisher, or for their queues to confirm them.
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

    /// The events still count against the bound, until [`Self::release`] is called with their size.
    async fn next_batch(&self) -> Vec<(AuditEvent, Timestamp)> {
        let first = self.receiver.recv_async().await.expect("the backlog has the sender too");
        iter::once(first).chain(self.receiver.try_iter()).take(BATCH_MAX).collect()
    }

    fn release(&self, size: usize) {
        self.size.fetch_sub(size, Relaxed);
    }
}

pub(super) async fn run(operator: &Arc<Operator>) {
    let backlog = &operator.handles.audit().backlog;
    loop {
        let mut batch = backlog.next_batch().await;
        // One client publishes until all is confirmed, so that a slow queue gets its events in order too.
        let (mut client, mut size) = (operator.client(), 0);
        let refused = loop {
            size += batch.iter().map(|(event, _)| size_of_event(event)).sum::<usize>();
            backlog.dropped.fetch_add(publish(batch, &mut client, operator).await, Relaxed);
            let later = async {
                tokio::time::sleep(CONFIRM_WAIT_MAX).await;
                backlog.next_batch().await
            };
            tokio::select! {
                biased;
                refused = client.confirm() => break refused,
                next = later => batch = next,
            }
        };
        backlog.dropped.fetch_add(refused.len() as u64, Relaxed);
        backlog.release(size);
    }
}

/// Returns the number of events that an alarm has kept from one of their queues.
async fn publish(batch: Vec<(AuditEvent, Timestamp)>, client: &mut LocalClient, operator: &Arc<Operator>) -> u64 {
    let health = operator.health().await;
    let (catalog, node) = (operator.handles.catalog(), operator.own_name());
    let mut blocked = 0;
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
        let mut queues = route(&catalog, &routing);
        let routed = queues.len();
        // An alarm stops these messages as it stops any others, but subscribers must hear of the alarm itself.
        queues.retain(|queue| event.key.starts_with("alarm.") || health.blocks(&[*queue], &catalog).is_none());
        blocked += u64::from(queues.len() < routed);
        if queues.is_empty() {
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
    blocked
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
