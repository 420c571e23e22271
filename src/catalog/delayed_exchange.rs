//! The hidden queue in which an `x-delayed-message` exchange holds its messages.
//!
//! The queue is created and deleted in the same change as its exchange. The exchange refers to it, and its vhost does
//! not, so no client, policy or listing finds it by name.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::{Catalog, Change, Exchange, ExchangeSpec, Limit, QueueEntry, QueueSpec};
use crate::{
    amqp::{ShortStr, TableBuf, Value},
    model::{Error, Name, QueueAddress},
};

const PREFIX: &str = "amq.delayed.";
/// This argument of the queue names its exchange.
const EXCHANGE: &str = "x-delayed-exchange";

impl QueueSpec {
    /// Gives the name of the delayed exchange that owns the queue, if one does.
    pub fn delayed_exchange(&self) -> Option<ShortStr<'_>> {
        if !self.has_name_of_delay_queue() {
            return None;
        }
        ShortStr::new(self.arguments.as_table().get(EXCHANGE)?.as_text()?)
    }

    pub(super) fn has_name_of_delay_queue(&self) -> bool {
        self.name.as_bytes().starts_with(PREFIX.as_bytes())
    }
}

impl Catalog {
    /// Gives the exchange that holds its messages in this queue.
    pub fn delayed_exchange_of(&self, queue: QueueAddress) -> Option<&Exchange> {
        let spec = &self.queue(queue)?.spec;
        self.vhost(&spec.vhost).ok()?.find_exchange(spec.delayed_exchange()?)
    }

    /// Lists the queues that a backup or a recovery keeps.
    pub fn durable_queues(&self) -> impl Iterator<Item = &QueueEntry> {
        self.queues.values().filter(|queue| {
            queue.address.is_durable() && self.delayed_exchange_of(queue.address).is_none_or(|it| it.spec.durable)
        })
    }

    /// Its queue costs as much as any other, so a vhost's `max-queues` also limits its delayed exchanges.
    pub(super) fn add_delayed_exchange(&mut self, spec: &ExchangeSpec, changes: &mut Vec<Change>) -> Result<(), Error> {
        if let Some(max) = self.limit(Limit::VhostQueues, &spec.vhost)
            && self.vhost(&spec.vhost)?.delay_queues().count() as u64 >= max
        {
            return Err(Limit::VhostQueues.reached(&spec.vhost, max));
        }
        self.vhost_mut(&spec.vhost)?.add_exchange(spec.clone(), changes)?;
        self.add_delay_queue(spec, changes)
    }

    pub(super) fn add_delay_queue(&mut self, exchange: &ExchangeSpec, changes: &mut Vec<Change>) -> Result<(), Error> {
        // In a cluster even a transient exchange outlasts the loss of a node, so its messages must too.
        let durable = exchange.durable || self.cluster.is_some();
        let mut arguments = TableBuf::default().with(EXCHANGE, Value::Text(exchange.name.as_bytes()));
        if durable {
            arguments = arguments.with("x-queue-type", Value::text("quorum"));
        }
        let (vhost, name) = (exchange.vhost.clone(), queue_name(&exchange.name));
        let spec = QueueSpec { vhost, name, durable, auto_delete: false, owner: None, arguments };
        self.queues_created += 1;
        self.add_queue(self.next_queue_id, &Arc::new(spec), changes)
    }

    /// Forgets the queues of exchanges that have been removed.
    pub(super) fn forget_delay_queues(&mut self, queues: Vec<QueueAddress>) {
        for queue in queues {
            self.forget_queue(queue);
            // The queue's shard has not asked for this, so it must be told.
            self.rules_revision += 1;
        }
    }
}

/// A hash stands for a name that is too long to follow the prefix.
fn queue_name(exchange: &Name) -> Name {
    let full = [PREFIX.as_bytes(), exchange.as_bytes()].concat();
    match ShortStr::new(&full) {
        Some(name) => name.into(),
        // No exchange's own name starts with `amq.`.
        None => format!("{PREFIX}amq.{:032x}", xxh3_128(exchange.as_bytes())).as_str().into(),
    }
}
