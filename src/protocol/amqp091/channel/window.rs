//! Prefetch. A consumer's own limit is kept by its queue. The global limit spans queues on many shards, so
//! the channel keeps it, and lends its slots in turn to the queues that report work.

use std::collections::VecDeque;

use super::{Channel, ConnectionState, Context, Operation};
use crate::{
    amqp::{
        Exception, Method, ReplyCode,
        method::{BasicQos, BasicQosOk},
    },
    mail::{QueueCall, Request},
    model::{ConsumerAddress, ConsumerId, IdMap},
};

#[derive(Default)]
pub(super) struct Window {
    /// For each consumer that starts from now on. 0 is no limit.
    pub(super) consumer_limit: u16,
    pub(super) global_limit: u16,
    /// Consumers' unacknowledged deliveries, and slots on loan.
    used: u64,
    /// Consumers that were refused a slot, longest waiting first.
    waiting: VecDeque<ConsumerId>,
    is_waiting: IdMap<ConsumerId, ()>,
}

impl Window {
    pub(super) fn is_limited(&self) -> bool {
        self.global_limit > 0
    }

    #[inline]
    pub(super) fn occupy(&mut self, slots: u32) {
        self.used += u64::from(slots);
    }

    #[inline]
    pub(super) fn release(&mut self, slots: u32) {
        self.used -= u64::from(slots);
    }

    fn free(&self) -> u32 {
        u64::from(self.global_limit).saturating_sub(self.used) as u32
    }
}

impl Channel {
    pub(super) fn set_qos(
        &mut self,
        qos: BasicQos,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if qos.prefetch_size != 0 {
            return Err(ReplyCode::NotImplemented.because(format_args!("prefetch_size!=0 ({})", qos.prefetch_size)));
        }
        let (was_limited, old_limit) = (self.window.is_limited(), self.window.global_limit);
        if qos.global {
            self.window.global_limit = qos.prefetch_count;
        } else {
            // RabbitMQ, too, lifts the global limit here.
            (self.window.consumer_limit, self.window.global_limit) = (qos.prefetch_count, 0);
        }
        let (limited, mut replies) = (self.window.is_limited(), 0);
        // Slots that were lent under a higher limit must be used or returned before the answer.
        if limited != was_limited || self.window.global_limit < old_limit {
            (self.window.waiting, self.window.is_waiting) = Default::default();
            for (consumer, queue) in self.subscriptions.with_manual_acks() {
                self.ask(queue, QueueCall::SetNeedsCredit(consumer, limited), context);
                replies += 1;
            }
        }
        match replies {
            0 => self.send(&BasicQosOk {}, link),
            _ => {
                self.wait(BasicQos::ID, false, Operation::Await { replies, answer: Method::BasicQosOk(BasicQosOk {}) })
            }
        }
        Ok(())
    }

    pub(super) fn answer_credit_request(&mut self, consumer: ConsumerId, asked: u32, context: &mut Context) {
        let (free, window) = (self.slots_to_grant(), &mut self.window);
        let granted = match window.is_limited() {
            true if window.waiting.is_empty() => asked.min(free),
            _ => 0,
        };
        if window.is_limited() && granted < asked && window.is_waiting.insert(consumer, ()).is_none() {
            window.waiting.push_back(consumer);
            if window.waiting.len() > 2 * self.subscriptions.len() {
                window.is_waiting.retain(|id, ()| self.subscriptions.queue_of(*id).is_some());
                window.waiting.retain(|id| window.is_waiting.contains_key(id));
            }
        }
        self.lend(consumer, asked, granted, context);
    }

    /// Shares the free slots among the consumers that wait for one.
    #[inline]
    pub(super) fn offer_credit(&mut self, context: &mut Context) {
        while let free @ 1.. = self.slots_to_grant()
            && let Some(consumer) = self.window.waiting.pop_front()
        {
            self.window.is_waiting.remove(&consumer);
            self.lend(consumer, 0, free.div_ceil(self.window.waiting.len() as u32 + 1), context);
        }
    }

    /// There are none until every queue has heard of a new limit, as its earlier deliveries may still be on their way.
    #[inline]
    fn slots_to_grant(&self) -> u32 {
        if self.pending.as_ref().is_some_and(|pending| pending.method == BasicQos::ID) { 0 } else { self.window.free() }
    }

    fn lend(&mut self, id: ConsumerId, asked: u32, granted: u32, context: &mut Context) {
        let Some(queue) = self.subscriptions.queue_of(id) else { return };
        self.window.occupy(granted);
        let consumer = ConsumerAddress { channel: self.address, id };
        context.outbox.request(queue.shard(), Request::CreditGrant { queue, consumer, asked, granted });
        self.receipts.involve(queue, &context.catalog);
    }
}
