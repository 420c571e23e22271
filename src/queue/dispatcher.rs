//! A queue's clients. It hands ready messages to the consumers in turn, and skips those with no room.

use std::mem;

use super::{
    Context, Wanted,
    consumers::{ActiveMode, Consumers},
    deliveries::Deliveries,
    delivery_window::DeliveryWindow,
    getters::Getters,
    held::{HeldMail, Mail},
    level::Front,
    levels::Levels,
};
use crate::{
    mail::{Delivery, Event, Reply, Request},
    model::{ConsumerAddress, ConsumerId},
};

#[repr(C)]
pub(super) struct Dispatcher {
    pub(super) getters: Getters,
    pub(super) consumers: Consumers,
    pub(super) deliveries: Deliveries,
}

impl Dispatcher {
    pub(super) fn new(active_mode: ActiveMode) -> Self {
        Self { consumers: Consumers::new(active_mode), getters: Getters::default(), deliveries: Deliveries::default() }
    }

    /// Stops or restarts deliveries to consumers and to `basic.get`. An operator can still take messages.
    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.consumers.are_paused = is_paused;
        self.getters.are_paused = is_paused;
    }

    /// Serves the next consumer. Returns whether there was one with room, and a message for it.
    #[inline]
    pub(super) fn give_turn(&mut self, levels: &mut Levels, context: &mut Context<'_>) -> bool {
        let unclaimed = levels.deliverable().saturating_sub(self.consumers.asked());
        let Some(next) = self.consumers.next().filter(|_| unclaimed > 0) else { return false };
        if let Some(size) = levels.first(Front::Deliverable).and_then(|level| level.paged_out_size(Front::Deliverable))
        {
            return self.load_front(next, size, levels, context);
        }
        let Some((id, is_alone)) = self.consumers.take_turn() else { return false };
        let share = if is_alone { unclaimed.try_into().unwrap_or(u32::MAX) } else { 1 };
        self.consumers.update(id, |consumer| {
            let count = share.min(consumer.room());
            if consumer.options.needs_credit {
                consumer.asked += count;
                context.outbox.event(consumer.address.channel, Event::CreditRequest { consumer: id, slots: count });
            } else {
                self.deliveries.deliver(levels, consumer, count, context);
            }
        });
        true
    }

    /// Loads nothing for a consumer that could not take it, or a connection with a thousand queues would have them all
    /// loaded for each window. Returns whether dispatch can go on.
    #[cold]
    fn load_front(&mut self, id: ConsumerId, size: usize, levels: &mut Levels, context: &mut Context<'_>) -> bool {
        let mut is_blocked = false;
        self.consumers.update(id, |consumer| {
            let permit = context.flow_control.permit(levels.queue(), consumer.address, size, &context.store.limits);
            is_blocked = permit.is_none();
            consumer.is_blocked = is_blocked;
        });
        is_blocked
            || levels
                .first(Front::Deliverable)
                .is_some_and(|level| level.front(Front::Deliverable, context.store).is_some())
    }

    /// Uses what it can of the credit that the consumer's channel has granted, and gives the rest back.
    pub(super) fn use_credit(
        &mut self,
        address: ConsumerAddress,
        asked: u32,
        granted: u32,
        levels: &mut Levels,
        context: &mut Context<'_>,
    ) {
        let usable = if self.consumers.are_paused { 0 } else { granted };
        let mut stays = false;
        self.consumers.update(address.id, |consumer| {
            consumer.asked -= asked;
            consumer.was_refused_credit = false;
            self.deliveries.deliver(levels, consumer, usable.min(consumer.room()), context);
            consumer.was_refused_credit = granted < asked && consumer.options.needs_credit;
            stays = !consumer.is_paused;
        });
        if !stays {
            // Its channel may be closing, and does not wait for held mail.
            self.recall_held_for(address.id, levels, context);
        }
        let held = &mut self.deliveries.held;
        if held.is_empty() || !stays {
            context.outbox.event(address.channel, Event::CreditReturn { slots: granted });
        } else {
            held.push(HeldMail { to: address.channel, last: None, mail: Mail::CreditReturn { slots: granted } });
        }
    }

    /// Call it before an answer that must follow a consumer's last delivery. If the consumer has held mail, that of the
    /// others goes back too, so that they get its messages in order. Otherwise theirs stays, where it cannot expire.
    pub(super) fn recall_held_for(&mut self, consumer: ConsumerId, levels: &mut Levels, context: &mut Context<'_>) {
        if self.deliveries.held.may_be_for(consumer) {
            self.recall_held(levels, context);
        }
    }

    /// Takes back the messages that wait for the delivery window, as no client has seen them.
    pub(super) fn recall_held(&mut self, levels: &mut Levels, context: &mut Context<'_>) {
        let mut getters = Vec::new();
        for HeldMail { to, mail, .. } in self.deliveries.held.take() {
            let (positions, cost) = match mail {
                Mail::Delivery(Delivery { consumer, span, cost, .. }, _) => {
                    self.consumers.settled(consumer, span.count);
                    (span.positions(), cost)
                }
                Mail::Got { position, no_ack, cost, .. } => {
                    getters.push((to, Wanted::One { no_ack }));
                    (position..position + 1, cost)
                }
                Mail::CreditReturn { slots } => {
                    context.outbox.event(to, Event::CreditReturn { slots });
                    continue;
                }
            };
            levels.holding(positions.start).requeue(positions);
            if cost > 0 {
                context.outbox.request(context.outbox.shard(), Request::Drained { connection: to.connection, cost });
            }
        }
        for getter in getters.into_iter().rev() {
            self.getters.waiting.push_front(getter);
        }
    }

    /// Tells the getters and the consumers that the queue is deleted.
    pub(super) fn dismiss_clients(&mut self, context: &mut Context<'_>) {
        for (channel, _) in self.getters.waiting.drain(..) {
            context.outbox.reply(channel, Reply::Gone);
        }
        for consumer in mem::replace(&mut self.consumers, Consumers::new(ActiveMode::All)).addresses() {
            context.outbox.event(consumer.channel, Event::Cancelled(consumer.id));
        }
    }

    /// Forgets the clients without telling them. They come back to the next leader.
    pub(super) fn forget_clients(&mut self) {
        let is_paused = self.consumers.are_paused;
        self.consumers = Consumers::new(self.consumers.active_mode());
        self.getters = Getters::default();
        self.set_paused(is_paused);
        self.deliveries.window = DeliveryWindow::default();
    }
}
