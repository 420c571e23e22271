//! Turns `basic.consume`, `cancel`, `qos` and `get` into calls of the channel's endpoint, and writes the deliveries.

use std::{collections::HashMap, time::Duration};

use super::{
    direct_reply::{self, PSEUDO_QUEUE},
    observing,
    state::{ChannelState, Operation, Pending, wire_count},
    topology::Topology,
};
use crate::{
    amqp::{Exception, Method, ReplyCode, TableBuf, method::*},
    catalog::{Argument, QueueEntry, Resource},
    endpoint::{Deliveries, Subscription},
    mail::{ConsumerOptions, Outcome, QueueCall, Reply, cost_of_get},
    model::{ConsumerId, Flow, Name},
    protocol::amqp091::{
        ConnectionState, ConsumerReport, Context,
        events::{self, StartedConsumer},
    },
};

const CONSUMERS_MAX: usize = 100_000;
/// A consumer takes this much here and in its queue, besides its tag and its arguments.
const CONSUMER_SIZE: usize = 384;

/// Finds the endpoint's subscriptions by their consumer tags.
#[derive(Default)]
pub(super) struct Consumers {
    /// Each consumer's id, the memory that it takes, and the name of its queue.
    by_tag: HashMap<Name, (ConsumerId, usize, Name)>,
    /// The memory that they all take.
    size: usize,
    /// The prefetch of each consumer that starts from now on. 0 is no limit.
    prefetch: u16,
}

/// What the endpoint keeps for the channel with each subscription.
pub(super) struct ConsumerDetails {
    tag: Name,
    arguments: TableBuf,
}

/// What `basic.consume` has asked for.
pub(super) struct NewConsumer {
    pub(super) id: ConsumerId,
    pub(super) no_ack: bool,
    exclusive: bool,
    priority: i64,
    timeout: Option<Duration>,
    ack_timeout: Option<Duration>,
    details: ConsumerDetails,
}

impl ConsumerDetails {
    fn size(&self) -> usize {
        CONSUMER_SIZE + self.tag.as_bytes().len() + self.arguments.size()
    }
}

impl Consumers {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn prefetch(&self) -> u16 {
        self.prefetch
    }

    pub(super) fn consume(
        &mut self,
        method: BasicConsume<'_>,
        topology: &Topology,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let BasicConsume { consumer_tag, no_ack, exclusive, .. } = method;
        if self.by_tag.contains_key(consumer_tag.as_bytes()) {
            return Err(ReplyCode::NotAllowed.because(format_args!("attempt to reuse consumer tag '{consumer_tag}'")));
        }
        if self.by_tag.len() >= CONSUMERS_MAX {
            let refusal = format_args!("reached maximum ({CONSUMERS_MAX}) of consumers per channel");
            return Err(ReplyCode::NotAllowed.because(refusal));
        }
        let tag = if consumer_tag.is_empty() { context.generate_name("amq.ctag-") } else { consumer_tag.into() };
        let details = ConsumerDetails { tag, arguments: method.arguments.sorted() };
        let mut consumer = NewConsumer {
            id: context.next_consumer_id(),
            no_ack,
            exclusive,
            priority: 0,
            timeout: None,
            ack_timeout: None,
            details,
        };
        for (name, value) in method.arguments.iter() {
            let argument = Argument { of: Resource::queue(&connection.vhost, method.queue), name, value };
            match name.as_bytes() {
                b"x-priority" => consumer.priority = argument.integer(i64::MIN..=i64::MAX)?,
                b"x-consumer-timeout" => consumer.timeout = Some(argument.duration(1)?),
                b"x-ack-timeout" => consumer.ack_timeout = Some(argument.duration(1)?),
                _ => {}
            }
        }
        connection.reservations.reserve_channel_memory(consumer.details.size(), context)?;
        if method.queue == PSEUDO_QUEUE {
            return direct_reply::consume(consumer, method.nowait, channel, connection, context);
        }
        let queue = topology.readable_queue(method.queue, connection, context)?;
        self.start(queue, consumer, method.nowait, channel, context);
        Ok(())
    }

    pub(super) fn start(
        &mut self,
        queue: QueueEntry,
        NewConsumer { id, no_ack, exclusive, priority, timeout, ack_timeout, details }: NewConsumer,
        nowait: bool,
        channel: &mut ChannelState,
        context: &mut Context,
    ) {
        let tag = details.tag.clone();
        self.size += details.size();
        self.by_tag.insert(tag.clone(), (id, details.size(), queue.spec.name.clone()));
        let prefetch = if no_ack { 0 } else { self.prefetch };
        let subscription = Subscription {
            queue: queue.address,
            options: ConsumerOptions { prefetch, priority, exclusive, no_ack, ..ConsumerOptions::default() },
            timeouts: context.timeouts(&queue, timeout, ack_timeout),
            data: details,
        };
        channel.endpoint.subscribe(id, subscription, &mut context.outbox);
        channel.wait(BasicConsume::ID, nowait, Operation::Consume { tag, queue });
    }

    pub(super) fn cancel(
        &self,
        BasicCancel { consumer_tag, nowait }: BasicCancel<'_>,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) {
        let must_wait = match self.by_tag.get(consumer_tag.as_bytes()) {
            Some(&(id, ..)) => channel.endpoint.unsubscribe(id, &mut context.outbox),
            None => false,
        };
        if must_wait {
            channel.wait(BasicCancel::ID, nowait, Operation::Cancel { tag: consumer_tag.into() });
        } else {
            channel.answer(nowait, &BasicCancelOk { consumer_tag }, connection);
        }
    }

    /// Call it when the queue has accepted the consumer.
    pub(super) fn report_start(
        &self,
        tag: &Name,
        channel: &ChannelState,
        connection: &ConnectionState,
        context: &mut Context,
    ) {
        let Some((id, _, queue)) = self.by_tag.get(tag) else { return };
        let Some(Subscription { options, data, .. }) = channel.endpoint.subscription(*id) else { return };
        let ConsumerOptions { no_ack, exclusive, prefetch, .. } = *options;
        let consumer =
            StartedConsumer { tag, queue, no_ack, exclusive, prefetch, arguments: data.arguments.as_table() };
        events::consumer_created(channel.number(), consumer, connection, context);
    }

    /// Returns the consumer's tag and the name of its queue.
    pub(super) fn cancelled_by_queue(
        &mut self,
        channel: u16,
        consumer: &ConsumerDetails,
        pending: &mut Option<Pending>,
        connection: &mut ConnectionState,
    ) -> Option<(Name, Name)> {
        match pending {
            Some(Pending { operation: Operation::DeleteQueue { cancelled, .. }, .. }) => {
                cancelled.push(consumer.tag.clone())
            }
            _ => send_cancel_notice(channel, &consumer.tag, connection),
        }
        Some((consumer.tag.clone(), self.remove(&consumer.tag)?))
    }

    /// Call it when the endpoint's subscription has ended. Returns the name of its queue.
    pub(super) fn remove(&mut self, tag: &Name) -> Option<Name> {
        let (_, size, queue) = self.by_tag.remove(tag)?;
        self.size -= size;
        Some(queue)
    }

    /// Call it when all of the endpoint's subscriptions have ended.
    pub(super) fn clear(&mut self, channel: u16, connection: &ConnectionState, context: &mut Context) {
        for (tag, (.., queue)) in std::mem::take(&mut self.by_tag) {
            events::consumer_deleted(channel, &tag, &queue, connection, context);
        }
        self.size = 0;
    }

    pub(super) fn set_qos(
        &mut self,
        qos: BasicQos,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if qos.prefetch_size != 0 {
            return Err(ReplyCode::NotImplemented.because(format_args!("prefetch_size!=0 ({})", qos.prefetch_size)));
        }
        if !qos.global {
            self.prefetch = qos.prefetch_count;
        }
        // A prefetch for each consumer lifts the global one, as in RabbitMQ.
        let global_prefetch = if qos.global { qos.prefetch_count } else { 0 };
        let must_wait = channel.endpoint.grant(global_prefetch, &mut context.outbox);
        if must_wait {
            channel.wait(BasicQos::ID, false, Operation::Answer(Method::BasicQosOk(BasicQosOk {})));
        } else {
            channel.send(&BasicQosOk {}, connection);
        }
        Ok(())
    }
}

pub(super) fn send_cancel_notice(channel: u16, tag: &Name, connection: &mut ConnectionState) {
    if connection.wants_cancel_notices {
        connection.send(channel, &BasicCancel { consumer_tag: tag.as_short(), nowait: true });
    }
}

#[inline]
pub(super) fn write_deliveries(
    channel: u16,
    Deliveries { subscription, queue, redelivered, cost, messages, .. }: Deliveries<'_, '_, ConsumerDetails>,
    connection: &mut ConnectionState,
) {
    let consumer_tag = subscription.tag.as_short();
    let size_before = connection.output.len();
    connection.affinity.count(queue.shard(), messages.remaining());
    for (delivery_tag, message) in messages {
        let message = message.parts();
        let (exchange, routing_key) = (message.exchange, message.routing_key);
        let method = BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key };
        connection.output.delivery(channel, &method, &message);
    }
    connection.add_delivered(queue.shard(), cost, connection.output.len() - size_before);
}

pub(super) fn get(
    queue: QueueEntry,
    no_ack: bool,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    if !no_ack {
        connection.reservations.check_room_to_get()?;
    }
    channel.endpoint.call(queue.address, QueueCall::Get { no_ack }, &mut context.outbox);
    channel.wait(BasicGet::ID, false, Operation::Get { queue, no_ack });
    Ok(())
}

/// Unless the channel still `is_open`, the message goes back as if it had never been fetched.
pub(super) fn finish_get(
    queue: &QueueEntry,
    no_ack: bool,
    reply: Reply,
    is_open: bool,
    channel: &mut ChannelState,
    connection: &mut ConnectionState,
    context: &mut Context,
) {
    let Reply::Got { message, position, redelivered, remaining } = reply else {
        channel.counters.count(Flow::GetEmpty, 1, &mut context.traffic, context.now);
        return channel.send(&BasicGetEmpty {}, connection);
    };
    let deadline = context.timeouts(queue, None, None).deadline(context.now);
    let run = channel.endpoint.fetched(queue.address, position, deadline);
    let cost = cost_of_get(message.view().size());
    if cost > 0 {
        connection.add_delivered(queue.address.shard(), cost, 0);
    }
    if !is_open || connection.output.is_closed() {
        return channel.endpoint.settle(run, Outcome::Unsent, &mut context.outbox);
    }
    let message = message.view().parts();
    let method = BasicGetOk {
        delivery_tag: run.tags().start,
        redelivered,
        exchange: message.exchange,
        routing_key: message.routing_key,
        message_count: wire_count(remaining),
    };
    connection.output.message(channel.number(), &method, &message);
    if connection.is_traced {
        observing::trace_get(&message, queue.address, redelivered, channel.number(), connection, context);
    }
    channel.counters.count(Flow::get(no_ack), 1, &mut context.traffic, context.now);
    channel.counters.count(Flow::Redeliver, redelivered.into(), &mut context.traffic, context.now);
    if no_ack {
        channel.endpoint.settle(run, Outcome::Taken, &mut context.outbox);
    } else {
        channel.endpoint.unacked_mut().insert(run);
        connection.check_acks_by(deadline.at());
    }
}

pub(super) fn report(channel: &ChannelState) -> Vec<ConsumerReport> {
    let reports = channel.endpoint.subscriptions().map(|(id, subscription)| ConsumerReport {
        id,
        tag: subscription.data.tag.clone(),
        queue: subscription.queue,
        no_ack: subscription.options.no_ack,
        exclusive: subscription.options.exclusive,
        prefetch: subscription.options.prefetch,
        timeout_milliseconds: subscription.timeouts.consumer.as_millis() as u64,
        arguments: subscription.data.arguments.clone(),
    });
    reports.collect()
}
