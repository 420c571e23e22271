//! Direct reply-to: replies without a queue that the client has to declare.
//!
//! Behind the pseudo-queue is an ordinary exclusive queue with a name that nobody can guess. So replies get
//! the routing, ordering and credit of all other messages, and a request costs the catalog nothing.

use std::sync::Arc;

use super::{
    consumers::NewConsumer,
    state::{ChannelState, Operation},
};
use crate::{
    amqp::{Exception, Properties, ReplyCode, ShortStr, TableBuf, method::BasicConsume},
    catalog::{Command, QueueSpec, REPLY_PREFIX},
    model::{ConsumerId, Name},
    protocol::amqp091::{ConnectionState, Context},
};

pub(super) const PSEUDO_QUEUE: &str = "amq.rabbitmq.reply-to";

/// The channel's latest consumer of the pseudo-queue. It may have been cancelled since.
pub(super) struct ReplyConsumer {
    queue: Name,
    consumer: ConsumerId,
}

pub(super) fn is_reply_address(name: ShortStr<'_>) -> bool {
    name.as_bytes().starts_with(REPLY_PREFIX.as_bytes())
}

/// Declares the real queue. The consumer starts when the catalog has replied.
pub(super) fn consume(
    consumer: NewConsumer,
    nowait: bool,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    if reply_address(channel).is_some() {
        return Err(ReplyCode::PreconditionFailed.because("reply consumer already set"));
    }
    if !consumer.no_ack {
        return Err(ReplyCode::PreconditionFailed.because("reply consumer cannot acknowledge"));
    }
    let queue = context.generate_name(REPLY_PREFIX);
    let spec = QueueSpec {
        vhost: connection.vhost.clone(),
        name: queue.clone(),
        durable: false,
        auto_delete: true,
        owner: Some(connection.id),
        arguments: TableBuf::default(),
    };
    channel.endpoint.change_catalog(Command::DeclareQueue(Arc::new(spec)), connection.actor(), &mut context.outbox);
    channel.reply_consumer = Some(ReplyConsumer { queue: queue.clone(), consumer: consumer.id });
    channel.wait(BasicConsume::ID, nowait, Operation::CreateReplyQueue(queue, consumer));
    Ok(())
}

/// Gives a request's properties with the real queue in place of the pseudo-queue.
pub(super) fn with_reply_address(properties: &[u8], channel: &ChannelState) -> Result<Vec<u8>, Exception> {
    let Some(address) = reply_address(channel) else {
        return Err(ReplyCode::PreconditionFailed.because("fast reply consumer does not exist"));
    };
    Ok(Properties { reply_to: Some(address), ..Properties::decode(properties)? }.to_bytes())
}

fn reply_address(channel: &ChannelState) -> Option<ShortStr<'_>> {
    let reply = channel.reply_consumer.as_ref()?;
    channel.endpoint.is_subscribed(reply.consumer).then(|| reply.queue.as_short())
}
