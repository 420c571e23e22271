//! Turns the reply of a queue or the catalog into the answer to the method that asked for it.

use super::{
    consumers::{self, Consumers},
    state::{ChannelState, Operation, Pending, wire_count},
    topology::{self, Topology},
};
use crate::{
    amqp::{Exception, method::*},
    catalog::QueueEntry,
    mail::Reply,
    protocol::amqp091::{ConnectionState, Context, events},
};

/// The parts of a channel that a reply can change.
pub(super) struct Replies<'a> {
    pub(super) channel: &'a mut ChannelState,
    pub(super) consumers: &'a mut Consumers,
    pub(super) topology: &'a mut Topology,
    pub(super) is_open: bool,
}

impl Replies<'_> {
    pub(super) fn finish_operation(
        self,
        Pending { nowait, operation, .. }: Pending,
        reply: Reply,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let Self { channel, consumers, topology, is_open } = self;
        match (operation, reply) {
            (Operation::Consume { tag, .. }, Reply::Done) => {
                consumers.report_start(&tag, channel, connection, context);
                channel.answer(nowait, &BasicConsumeOk { consumer_tag: tag.as_short() }, connection);
            }
            (Operation::Consume { tag, queue }, reply) => {
                consumers.remove(&tag);
                let error = if let Reply::Refused(error) = reply { error } else { queue.spec.resource().not_found() };
                return Err(error.into());
            }
            (_, Reply::Refused(error)) => return Err(error.into()),
            (Operation::Answer(answer), _) => channel.answer(nowait, &answer, connection),
            (
                Operation::DeclareQueue(spec) | Operation::InspectQueue(QueueEntry { spec, .. }),
                Reply::Counts { messages, consumers },
            ) => {
                topology.note_declared(&spec.name);
                let queue = spec.name.as_short();
                let answer = QueueDeclareOk { queue, message_count: wire_count(messages), consumer_count: consumers };
                channel.answer(nowait, &answer, connection);
            }
            (Operation::DeclareQueue(spec), Reply::Done) => {
                topology::inspect_or_create(spec, nowait, channel, connection, context)?
            }
            (Operation::DeclareQueue(spec), _) => topology::create_queue(spec, nowait, channel, connection, context),
            (Operation::Purge(queue), reply @ Reply::Counts { messages, .. }) => {
                context.outbox.audit_all(reply.purge_event(&queue.spec, &connection.actor()));
                channel.answer(nowait, &QueuePurgeOk { message_count: wire_count(messages) }, connection);
            }
            (Operation::DeleteQueue { spec, cancelled }, reply) => {
                context.outbox.audit_all(reply.deletion_event(&spec, &connection.actor()));
                let messages = if let Reply::Counts { messages, .. } = reply { messages } else { 0 };
                channel.answer(nowait, &QueueDeleteOk { message_count: wire_count(messages) }, connection);
                for tag in cancelled {
                    consumers::send_cancel_notice(channel.number(), &tag, connection);
                }
            }
            (Operation::CreateReplyQueue(name, consumer), _) => {
                let queue = context.catalog.vhost(&connection.vhost)?.queue(name.as_short())?.clone();
                consumers.start(queue, consumer, nowait, channel, context);
            }
            (Operation::Commit, _) => unreachable!("a commit makes no call"),
            (Operation::Cancel { tag }, _) => {
                if let Some(queue) = consumers.remove(&tag) {
                    events::consumer_deleted(channel.number(), &tag, &queue, connection, context);
                }
                channel.answer(nowait, &BasicCancelOk { consumer_tag: tag.as_short() }, connection);
            }
            (Operation::Get { queue, no_ack }, reply @ (Reply::Got { .. } | Reply::Empty)) => {
                consumers::finish_get(&queue, no_ack, reply, is_open, channel, connection, context);
            }
            (Operation::InspectQueue(queue) | Operation::Purge(queue) | Operation::Get { queue, .. }, _) => {
                return Err(queue.spec.resource().not_found().into());
            }
        }
        Ok(())
    }
}
