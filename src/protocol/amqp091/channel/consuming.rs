//! Starts and stops consumers, and writes their deliveries.

use std::{collections::HashMap, time::Duration};

use super::{Channel, ConnectionState, Context, Operation, State, direct_reply::PSEUDO_QUEUE, ledger::Run, wire_count};
use crate::{
    amqp::{Exception, ReplyCode, TableBuf, method::*},
    catalog::{Argument, QueueEntry, Resource},
    mail::{ConsumerOptions, Delivery, MessageReader, Outcome, QueueCall, Reply, Span, cost_of_get},
    model::{ConsumerId, Flow, IdMap, Name, QueueAddress},
    protocol::amqp091::ConsumerReport,
};

const CONSUMERS_MAX: usize = 100_000;
/// What a consumer takes here and in its queue, besides its tag and its arguments.
const CONSUMER_SIZE: usize = 384;

#[derive(Default)]
pub(super) struct Subscriptions {
    /// The memory that they take.
    pub(super) size: usize,
    by_id: IdMap<ConsumerId, Subscription>,
    by_tag: HashMap<Name, ConsumerId>,
    /// Deliveries that came while the channel was closing. They go back once their consumers have stopped,
    /// or the queue would only send them again.
    unsent: Vec<Run>,
    /// The consumers of a closing channel.
    stopped: Vec<(ConsumerId, QueueAddress)>,
}

struct Subscription {
    tag: Name,
    queue: QueueAddress,
    options: ConsumerOptions,
    timeout: Duration,
    arguments: TableBuf,
}

/// What `basic.consume` asked for.
pub(super) struct NewConsumer {
    pub(super) id: ConsumerId,
    pub(super) no_ack: bool,
    tag: Name,
    exclusive: bool,
    priority: i64,
    timeout: Option<Duration>,
    arguments: TableBuf,
}

fn size_of_consumer(tag: &Name, arguments: &TableBuf) -> usize {
    CONSUMER_SIZE + tag.as_bytes().len() + arguments.size()
}

impl Subscriptions {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty() && self.unsent.is_empty()
    }

    pub(super) fn queue_of(&self, consumer: ConsumerId) -> Option<QueueAddress> {
        self.by_id.get(&consumer).map(|subscription| subscription.queue)
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = QueueAddress> {
        self.by_id.values().map(|subscription| subscription.queue)
    }

    pub(super) fn with_manual_acks(&self) -> impl Iterator<Item = (ConsumerId, QueueAddress)> {
        self.by_id.iter().filter(|(_, it)| !it.options.no_ack).map(|(id, subscription)| (*id, subscription.queue))
    }

    pub(super) fn describe(&self) -> Vec<ConsumerReport> {
        let describe = |(id, it): (&ConsumerId, &Subscription)| ConsumerReport {
            id: *id,
            tag: it.tag.clone(),
            queue: it.queue,
            no_ack: it.options.no_ack,
            exclusive: it.options.exclusive,
            prefetch: it.options.prefetch,
            timeout_milliseconds: it.timeout.as_millis() as u64,
            arguments: it.arguments.clone(),
        };
        self.by_id.iter().map(describe).collect()
    }

    pub(super) fn stop(&mut self) {
        self.by_tag.clear();
        self.stopped = self.by_id.drain().map(|(id, subscription)| (id, subscription.queue)).collect();
    }

    pub(super) fn stopped(&self) -> &[(ConsumerId, QueueAddress)] {
        &self.stopped
    }

    fn remove(&mut self, consumer: ConsumerId) -> Option<Name> {
        let Subscription { tag, arguments, .. } = self.by_id.remove(&consumer)?;
        self.size -= size_of_consumer(&tag, &arguments);
        self.by_tag.remove(&tag);
        Some(tag)
    }
}

impl Channel {
    pub(super) fn consume(
        &mut self,
        method: BasicConsume<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let BasicConsume { consumer_tag, no_ack, exclusive, .. } = method;
        if self.subscriptions.by_tag.contains_key(consumer_tag.as_bytes()) {
            return Err(ReplyCode::NotAllowed.because(format_args!("attempt to reuse consumer tag '{consumer_tag}'")));
        }
        if self.subscriptions.len() >= CONSUMERS_MAX {
            let refusal = format_args!("reached maximum ({CONSUMERS_MAX}) of consumers per channel");
            return Err(ReplyCode::NotAllowed.because(refusal));
        }
        let tag = if consumer_tag.is_empty() { context.generate_name("amq.ctag-") } else { consumer_tag.into() };
        let mut consumer = NewConsumer {
            id: context.next_consumer_id(),
            no_ack,
            tag,
            exclusive,
            priority: 0,
            timeout: None,
            arguments: method.arguments.sorted(),
        };
        for (name, value) in method.arguments.iter() {
            let argument = Argument { of: Resource::queue(&link.vhost, method.queue), name, value };
            match name.as_bytes() {
                b"x-priority" => consumer.priority = argument.integer(i64::MIN..=i64::MAX)?,
                b"x-consumer-timeout" => consumer.timeout = Some(argument.duration(1)?),
                _ => {}
            }
        }
        self.recount(link);
        link.claims.register(size_of_consumer(&consumer.tag, &consumer.arguments), context)?;
        if method.queue == PSEUDO_QUEUE {
            return self.consume_replies(consumer, method.nowait, link, context);
        }
        let queue = self.readable_queue(method.queue, link, context)?;
        self.start_consumer(queue, consumer, method.nowait, context);
        Ok(())
    }

    pub(super) fn start_consumer(
        &mut self,
        queue: QueueEntry,
        consumer: NewConsumer,
        nowait: bool,
        context: &mut Context,
    ) {
        let NewConsumer { id, no_ack, tag, exclusive, priority, timeout, arguments } = consumer;
        let timeout = timeout.unwrap_or_else(|| context.consumer_timeout(&queue));

        let options = ConsumerOptions {
            prefetch: if no_ack { 0 } else { self.window.consumer_limit },
            needs_credit: !no_ack && self.window.is_limited(),
            priority,
            exclusive,
            no_ack,
        };
        self.subscriptions.size += size_of_consumer(&tag, &arguments);
        self.subscriptions.by_tag.insert(tag.clone(), id);
        self.subscriptions.by_id.insert(id, Subscription { tag, queue: queue.address, options, timeout, arguments });
        self.ask(queue.address, QueueCall::Consume(id, options), context);
        self.wait(BasicConsume::ID, nowait, Operation::Consume(id, queue));
    }

    pub(super) fn finish_consume(
        &mut self,
        consumer: ConsumerId,
        queue: &QueueEntry,
        reply: Reply,
        nowait: bool,
        link: &mut ConnectionState,
    ) -> Result<(), Exception> {
        if let (Reply::Done, Some(Subscription { tag, .. })) = (&reply, self.subscriptions.by_id.get(&consumer)) {
            self.answer(nowait, &BasicConsumeOk { consumer_tag: tag.as_short() }, link);
            return Ok(());
        }
        self.subscriptions.remove(consumer);
        Err(if let Reply::Refused(exception) = reply { exception } else { queue.spec.resource().not_found() }.into())
    }

    pub(super) fn cancel(
        &mut self,
        BasicCancel { consumer_tag, nowait }: BasicCancel<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) {
        let consumer = self.subscriptions.by_tag.get(consumer_tag.as_bytes()).copied();
        match consumer.and_then(|consumer| Some((consumer, self.subscriptions.queue_of(consumer)?))) {
            Some((consumer, queue)) => {
                self.ask(queue, QueueCall::Cancel(consumer), context);
                self.wait(BasicCancel::ID, nowait, Operation::Cancel(consumer));
            }
            None => self.answer(nowait, &BasicCancelOk { consumer_tag }, link),
        }
    }

    pub(super) fn finish_cancel(&mut self, consumer: ConsumerId, nowait: bool, link: &mut ConnectionState) {
        if let Some(tag) = self.subscriptions.remove(consumer) {
            self.answer(nowait, &BasicCancelOk { consumer_tag: tag.as_short() }, link);
        }
    }

    pub(super) fn cancelled_by_queue(&mut self, consumer: ConsumerId, link: &mut ConnectionState) {
        let client_cancels_too =
            self.pending.as_ref().is_some_and(|it| matches!(it.operation, Operation::Cancel(id) if id == consumer));
        if !client_cancels_too
            && let Some(tag) = self.subscriptions.remove(consumer)
            && link.wants_cancel_notices
        {
            self.send(&BasicCancel { consumer_tag: tag.as_short(), nowait: true }, link);
        }
    }

    #[inline]
    pub(in crate::protocol::amqp091) fn deliver(
        &mut self,
        Delivery { queue, consumer, span, redelivered, cost }: Delivery,
        messages: &mut MessageReader<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) {
        let messages = messages.take(span.count as usize);
        let run = Run { queue, consumer: Some(consumer), span, last_tag: 0, deadline: context.now };
        // A closing channel keeps its consumers until its open operation ends, and may have lost the right to read.
        let takes_deliveries = !link.refuses_deliveries && matches!(self.state, State::Open);
        let Some(subscription) = self.subscriptions.by_id.get(&consumer).filter(|_| takes_deliveries) else {
            messages.for_each(drop);
            self.subscriptions.unsent.push(run);
            return link.owe(queue.shard(), cost, 0);
        };
        let (consumer_tag, size_before) = (subscription.tag.as_short(), link.output.len());
        let tags = self.ledger.issue_tags(span.count);
        for (message, delivery_tag) in messages.zip(*tags.start()..) {
            let message = message.parts();
            let (exchange, routing_key) = (message.exchange, message.routing_key);
            let method = BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key };
            link.output.message(self.address.number, &method, &message);
        }
        link.owe(queue.shard(), cost, link.output.len() - size_before);
        link.affinity.count(queue.shard(), span.count);
        let (no_ack, deadline) = (subscription.options.no_ack, context.now + subscription.timeout);
        self.count(Flow::delivery(no_ack), span.count.into(), context);
        if redelivered {
            self.count(Flow::Redeliver, span.count.into(), context);
        }
        if no_ack {
            self.report(run, Outcome::Taken, context);
        } else {
            self.ledger.record(Run { last_tag: *tags.end(), deadline, ..run });
            self.count_new_run(link);
            link.check_acks_by(deadline);
            self.window.occupy(span.count);
        }
    }

    pub(super) fn hand_back_unsent(&mut self, context: &mut Context) {
        for run in std::mem::take(&mut self.subscriptions.unsent) {
            self.report(run, Outcome::Unsent, context);
        }
    }

    pub(super) fn get(
        &mut self,
        method: BasicGet<'_>,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let queue = self.readable_queue(method.queue, link, context)?;
        if !method.no_ack {
            link.claims.check_room_to_get()?;
        }
        self.ask(queue.address, QueueCall::Get { no_ack: method.no_ack }, context);
        self.wait(BasicGet::ID, false, Operation::Get { queue, no_ack: method.no_ack });
        Ok(())
    }

    pub(super) fn finish_get(
        &mut self,
        queue: &QueueEntry,
        no_ack: bool,
        reply: Reply,
        link: &mut ConnectionState,
        context: &mut Context,
    ) {
        let Reply::Got { message, position, redelivered, remaining } = reply else {
            self.count(Flow::GetEmpty, 1, context);
            return self.send(&BasicGetEmpty {}, link);
        };
        let (span, last_tag) = (Span { first: position, count: 1 }, *self.ledger.issue_tags(1).end());
        let deadline = context.now + context.consumer_timeout(queue);
        let run = Run { queue: queue.address, consumer: None, span, last_tag, deadline };
        if let cost @ 1.. = cost_of_get(message.view().size()) {
            link.owe(queue.address.shard(), cost, 0);
        }
        if link.output.is_closed() || !matches!(self.state, State::Open) {
            return self.report(run, Outcome::Unsent, context);
        }
        let message = message.view().parts();
        let method = BasicGetOk {
            delivery_tag: last_tag,
            redelivered,
            exchange: message.exchange,
            routing_key: message.routing_key,
            message_count: wire_count(remaining),
        };
        link.output.message(self.address.number, &method, &message);
        self.count(Flow::get(no_ack), 1, context);
        self.count(Flow::Redeliver, redelivered.into(), context);
        if no_ack {
            self.report(run, Outcome::Taken, context)
        } else {
            self.ledger.record(run);
            link.check_acks_by(deadline);
        }
    }
}

impl Context {
    /// How long a delivery from `queue` may stay unacknowledged, unless its consumer says otherwise.
    fn consumer_timeout(&self, queue: &QueueEntry) -> Duration {
        queue.rules.settings.consumer_timeout.unwrap_or(self.settings.consumer_timeout)
    }
}
