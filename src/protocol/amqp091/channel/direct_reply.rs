//! Direct reply-to: replies without a queue that the client has to declare.
//!
//! Behind the pseudo-queue is an ordinary exclusive queue with a name that nobody can guess. So replies get
//! the routing, ordering and credit of all other messages, and a request costs the catalog nothing.

use std::sync::Arc;

use super::{Channel, ConnectionState, Context, Operation, consuming::NewConsumer};
use crate::{
    amqp::{Exception, Properties, ReplyCode, ShortStr, TableBuf, method::BasicConsume},
    catalog::{Command, QueueSpec, REPLY_PREFIX},
    model::{ConsumerId, Name},
};

pub(super) const PSEUDO_QUEUE: &str = "amq.rabbitmq.reply-to";

pub(super) struct ReplyConsumer {
    queue: Name,
    consumer: ConsumerId,
}

pub(super) fn is_reply_address(name: ShortStr<'_>) -> bool {
    name.as_bytes().starts_with(REPLY_PREFIX.as_bytes())
}

impl Channel {
    pub(super) fn consume_replies(
        &mut self,
        consumer: NewConsumer,
        nowait: bool,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if self.reply_address().is_ok() {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer already set"));
        }
        if !consumer.no_ack {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        let queue = context.generate_name(REPLY_PREFIX);
        let spec = QueueSpec {
            vhost: link.vhost.clone(),
            name: queue.clone(),
            durable: false,
            auto_delete: true,
            owner: Some(link.id),
            arguments: TableBuf::default(),
        };
        self.change_catalog(Command::DeclareQueue(Arc::new(spec)), context);
        self.reply_consumer = Some(ReplyConsumer { queue: queue.clone(), consumer: consumer.id });
        self.wait(BasicConsume::ID, nowait, Operation::CreateReplyQueue(queue, consumer));
        Ok(())
    }

    /// A request's properties, with the real queue in place of the pseudo-queue.
    pub(super) fn with_reply_address(&self, properties: &[u8]) -> Result<Vec<u8>, Exception> {
        Ok(Properties { reply_to: Some(self.reply_address()?), ..Properties::decode(properties)? }.to_bytes())
    }

    fn reply_address(&self) -> Result<ShortStr<'_>, Exception> {
        let active = self.reply_consumer.as_ref().filter(|reply| self.subscriptions.queue_of(reply.consumer).is_some());
        let address = active.map(|reply| reply.queue.as_short());
        address.ok_or_else(|| ReplyCode::PreconditionFailed.because("fast reply consumer does not exist"))
    }
}
