//! Hands ready messages to a queue's consumers: in turn, skipping those with no room.

use super::{Context, Queue, consumers::Consumer, lane::Lane};
use crate::{
    mail::{Delivery, Event, Reply, Span},
    model::{ConsumerId, QueueAddress},
};

/// What a delivery's frames add to the message, roughly, so that empty messages are not free.
const DELIVERY_OVERHEAD: usize = 64;

impl Queue {
    pub fn dispatch(&mut self, context: &mut Context<'_>) {
        self.answer_getters(context);
        while let unclaimed @ 1.. = self.lane.ready.saturating_sub(self.consumers.asked())
            && self.consumers.any_has_room()
            && self.lane.front(context.store).is_some()
            && let Some((id, alone)) = self.consumers.take_turn()
        {
            let share = if alone { unclaimed.try_into().unwrap_or(u32::MAX) } else { 1 };
            self.consumers.update(id, |consumer| {
                let count = share.min(consumer.room());
                if consumer.options.needs_loans {
                    consumer.asked += count;
                    context.outbox.event(consumer.address.channel, Event::LoanWanted { consumer: id, slots: count });
                } else {
                    deliver(self.address, &mut self.lane, consumer, count, context);
                }
            });
        }
        if self.consumers.count() > 0 {
            self.lane.read_ahead(context.store);
        }
    }

    fn answer_getters(&mut self, context: &mut Context<'_>) {
        while let Some(&channel) = self.getters.front() {
            let front = self.lane.front(context.store);
            let reply = match front.and_then(|it| Some((it.messages().next()?.clone(), it.first, it.redelivered))) {
                Some((message, position, redelivered)) => {
                    self.lane.take(1);
                    self.lane.read_ahead(context.store);
                    Reply::Got { message, position, redelivered, remaining: self.lane.ready }
                }
                None if self.lane.ready == 0 => Reply::Empty,
                None => return,
            };
            self.getters.pop_front();
            context.outbox.reply(channel, reply);
        }
    }

    /// Uses what it can of the slots that the consumer's channel has lent.
    pub fn use_loan(&mut self, id: ConsumerId, asked: u32, granted: u32, context: &mut Context<'_>) {
        self.consumers.update(id, |consumer| {
            consumer.asked -= asked;
            consumer.refused_loan = false;
            deliver(self.address, &mut self.lane, consumer, granted.min(consumer.room()), context);
            consumer.refused_loan = granted < asked && consumer.options.needs_loans;
        });
    }
}

/// Delivers up to `count` messages, as far as the connection's window allows.
#[inline]
fn deliver(queue: QueueAddress, lane: &mut Lane, consumer: &mut Consumer, mut count: u32, context: &mut Context<'_>) {
    let channel = consumer.address.channel;
    while count > 0
        && let Some(front) = lane.front(context.store)
    {
        let outlet = context.outlets.of(channel.session);
        let room = outlet.room();
        if room == 0 {
            consumer.outlet_full = true;
            return outlet.block(queue, consumer.address.id);
        }
        let (mut span, mut cost) = (Span { first: front.first, count: 0 }, 0);
        for message in front.messages() {
            span.count += 1;
            cost += message.view().size() + DELIVERY_OVERHEAD;
            if span.count == count || cost >= room {
                break;
            }
        }
        let delivery = Delivery { queue, consumer: consumer.address.id, span, redelivered: front.redelivered, cost };
        context.outbox.deliver(channel, delivery, front.messages().take(span.count as usize));
        outlet.spend(cost);
        lane.take(span.count);
        count -= span.count;
        if consumer.options.prefetch > 0 {
            consumer.unacked += u64::from(span.count);
        }
    }
}
