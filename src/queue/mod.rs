//! One queue: its messages and its consumers.
//!
//! A message stays in its place until it is settled, so a delivery is just a position. The channel that
//! got it remembers the position, and always reports an [`Outcome`] for it.

mod consumers;
mod dispatch;
mod durability;
mod lane;
mod outlets;
mod page;
mod paging;
mod storing;

use std::{collections::VecDeque, sync::Arc};

use self::{consumers::Consumers, lane::Lane};
pub use self::{outlets::Outlets, paging::Evictable};
use crate::{
    amqp::{Exception, ReplyCode},
    catalog::QueueSpec,
    mail::{ConsumerOptions, Event, Outbox, Outcome, Reply, Settlement},
    model::{ChannelAddress, ConsumerAddress, ConsumerId, Message, QueueAddress, Timestamp},
    store::{Entry, Store},
};

/// What a queue works with besides itself.
pub struct Context<'a> {
    pub now: Timestamp,
    pub store: &'a mut Store,
    pub outbox: &'a mut Outbox,
    pub outlets: &'a mut Outlets,
}

/// Changes only make deliveries possible. [`dispatch`](Self::dispatch) makes them, in batches.
pub struct Queue {
    address: QueueAddress,
    spec: Arc<QueueSpec>,
    lane: Lane,
    consumers: Consumers,
    /// Channels whose `basic.get` is not answered yet, because the message is being read from disk.
    getters: VecDeque<ChannelAddress>,
    last_get: Timestamp,
}

impl Queue {
    pub fn new(address: QueueAddress, spec: Arc<QueueSpec>) -> Self {
        Self {
            address,
            spec,
            lane: Lane::new(address),
            consumers: Consumers::default(),
            getters: VecDeque::new(),
            last_get: Timestamp::default(),
        }
    }

    #[inline]
    pub fn enqueue(&mut self, message: Message, context: &mut Context<'_>) {
        self.lane.push(Entry { message, enqueued_at: context.now }, context.store);
    }

    pub fn settle(&mut self, Settlement { consumer, span, outcome, .. }: Settlement, context: &mut Context<'_>) {
        match outcome {
            Outcome::Acked | Outcome::Rejected => self.lane.remove(span.positions(), context.store),
            Outcome::Requeued => self.lane.requeue(span.positions(), true),
            Outcome::Unsent => self.lane.requeue(span.positions(), false),
        }
        if let Some(id) = consumer {
            self.consumers.update(id, |consumer| consumer.unacked = consumer.unacked.saturating_sub(span.count.into()));
        }
    }

    pub fn get(&mut self, from: ChannelAddress, context: &mut Context<'_>) {
        self.last_get = context.now;
        self.getters.push_back(from);
        self.dispatch(context);
    }

    pub fn counts(&self) -> Reply {
        Reply::Counts { messages: self.lane.ready, consumers: self.consumers.count() }
    }

    /// Drops the ready messages. Unacknowledged ones stay.
    pub fn purge(&mut self, context: &mut Context<'_>) {
        self.lane.purge(context.store);
    }

    pub fn consume(&mut self, address: ConsumerAddress, options: ConsumerOptions) -> Result<(), Exception> {
        if self.consumers.has_exclusive() || (options.exclusive && self.consumers.count() > 0) {
            return Err(ReplyCode::AccessRefused.because(format_args!("{} in exclusive use", self.spec.resource())));
        }
        self.consumers.add(address, options);
        Ok(())
    }

    /// Returns whether the queue should now delete itself.
    pub fn cancel(&mut self, consumer: ConsumerId) -> bool {
        self.consumers.remove(consumer) && self.consumers.count() == 0 && self.spec.auto_delete
    }

    pub fn set_needs_loans(&mut self, id: ConsumerId, needs_loans: bool) {
        self.consumers.update(id, |consumer| {
            consumer.options.needs_loans = needs_loans;
            consumer.refused_loan = false;
        });
    }

    /// The consumer's connection takes deliveries again.
    pub fn unblock(&mut self, id: ConsumerId) {
        self.consumers.update(id, |consumer| consumer.outlet_full = false);
    }

    pub fn check_deletable(&self, if_unused: bool, if_empty: bool) -> Result<(), Exception> {
        let obstacle = if if_empty && self.lane.ready > 0 {
            "not empty"
        } else if if_unused && self.consumers.count() > 0 {
            "in use"
        } else {
            return Ok(());
        };
        Err(ReplyCode::PreconditionFailed.because(format_args!("{} {obstacle}", self.spec.resource())))
    }

    /// Tells everyone who waits for a message that the queue is deleted.
    pub fn dismiss_clients(&mut self, context: &mut Context<'_>) {
        self.getters.drain(..).for_each(|channel| context.outbox.reply(channel, Reply::Gone));
        for consumer in std::mem::take(&mut self.consumers).addresses() {
            context.outbox.event(consumer.channel, Event::Cancelled(consumer.id));
        }
    }
}
