//! A queue as it was declared. Its messages live on its shard.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Record, Resource, Rules, policy::TARGET_GROUP_SIZE, settings::SIGNIFICANT};
use crate::{
    amqp::TableBuf,
    model::{ConnectionId, Error, ErrorKind, Name, QueueAddress, QueueKind, ShardId},
};

/// Starts the names of the queues behind direct reply-to.
pub const REPLY_PREFIX: &str = "amq.rabbitmq.reply-to.";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct QueueSpec {
    pub vhost: Name,
    pub name: Name,
    pub durable: bool,
    pub auto_delete: bool,
    /// Only this connection may use an exclusive queue.
    #[serde(skip)]
    pub owner: Option<ConnectionId>,
    pub arguments: TableBuf,
}

#[derive(Clone)]
pub struct QueueEntry {
    pub address: QueueAddress,
    pub spec: Arc<QueueSpec>,
    pub rules: Arc<Rules>,
}

impl QueueEntry {
    pub fn is_paused(&self) -> bool {
        self.rules.settings.is_paused
    }

    /// Gives the record that stands for the queue's being paused.
    pub fn pause_record(&self) -> Record {
        Record::QueuePause { vhost: self.spec.vhost.clone(), queue: self.spec.name.clone() }
    }

    /// Returns how many replicas a quorum queue should grow to, or 0. As in RabbitMQ, the highest value wins.
    pub fn target_group_size(&self) -> u8 {
        let of_policies =
            self.rules.policies.iter().flatten().map(|it| it.definition.as_table().get(TARGET_GROUP_SIZE));
        let values = of_policies.chain([self.spec.arguments.as_table().get("x-quorum-target-group-size")]);
        values.filter_map(|value| value?.as_integer()).max().unwrap_or(0).clamp(0, 255) as u8
    }
}

impl QueueSpec {
    pub fn resource(&self) -> Resource<'_> {
        Resource::queue(&self.vhost, self.name.as_short())
    }

    pub(super) fn address(&self, shard: ShardId, id: u64) -> QueueAddress {
        let kind = if !self.durable || self.owner.is_some() {
            QueueKind::Transient
        } else if self.is_quorum() {
            QueueKind::Quorum
        } else {
            QueueKind::Durable
        };
        QueueAddress::new(shard, id, kind)
    }

    /// Some releases of RabbitMQ export the type `undefined`, and it reads that as no type at all.
    pub fn without_undefined_type(arguments: TableBuf) -> TableBuf {
        if arguments.as_table().get("x-queue-type").and_then(|kind| kind.as_text()) != Some(b"undefined") {
            return arguments;
        }
        arguments.as_table().without(|name| name == b"x-queue-type")
    }

    /// Whether the queue backs direct reply-to. Such a queue is hidden from clients and operators.
    pub fn is_reply_queue(&self) -> bool {
        self.owner.is_some() && self.name.as_bytes().starts_with(REPLY_PREFIX.as_bytes())
    }

    pub fn check_access(&self, connection: ConnectionId) -> Result<(), Error> {
        if self.owner.is_none_or(|owner| owner == connection) { Ok(()) } else { Err(self.locked()) }
    }

    pub(super) fn check_equivalent(&self, received: &Self) -> Result<(), Error> {
        if received.owner != self.owner {
            return Err(self.locked());
        }
        let resource = self.resource();
        if self.owner.is_none() {
            resource.check_same("durable", received.durable, self.durable)?;
        }
        resource.check_same("auto_delete", received.auto_delete, self.auto_delete)?;
        let queue_type = |spec: &Self| if spec.is_quorum() { "quorum" } else { "classic" };
        // Clients go on declaring a converted queue as they always have.
        if !self.is_converted() {
            resource.check_same("x-queue-type", queue_type(received), queue_type(self))?;
        }
        resource.check_same_arguments(&SIGNIFICANT, received.arguments.as_table(), self.arguments.as_table())
    }

    pub fn locked(&self) -> Error {
        ErrorKind::Locked.because(format_args!(
            "cannot obtain exclusive access to locked {}: it belongs to another connection, or was declared with \
             another value of exclusive",
            self.resource()
        ))
    }
}
