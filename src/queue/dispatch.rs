//! Hands ready messages to a queue's consumers: in turn, skipping those with no room.

use std::{borrow::Cow, time::Duration};

use super::{
    Context, Queue, Wanted,
    consumers::Consumer,
    delivery_window::DeliveryWindow,
    held::{Held, HeldMail, Mail},
    lanes::Lanes,
};
use crate::{
    mail::{Delivery, Event, Found, Reply, Request, Span, cost_of_get},
    model::{ChannelAddress, ClientKind, ConsumerAddress, ConsumerId, Flow, Meter, Timestamp, for_consumer},
    store::Entry,
};

/// What a delivery's frames add to the message, roughly, so that empty messages are not free.
const DELIVERY_OVERHEAD: usize = 64;

/// The parts of a queue that a delivery changes, besides its consumer.
struct Source<'a> {
    lanes: &'a mut Lanes,
    meter: &'a mut Meter,
    window: &'a mut DeliveryWindow,
    held: &'a mut Held,
}

impl Queue {
    pub fn dispatch(&mut self, context: &mut Context<'_>) {
        self.resume_at = Timestamp::NEVER;
        while self.expire(context.now, context) && (self.answer_getter(context) || self.give_turn(context)) {}
        if self.may_expire && self.consumers.asked() == 0 {
            // What expires in this very millisecond has had its one chance, which is all that a TTL of 0 gives.
            self.is_expiring = !self.expire(context.now + Duration::from_millis(1), context);
        }
        self.drop_overflow(context);
        self.send_dead_letters(context);
        if !self.browsers.is_empty() {
            self.answer_browsers(context);
        }
        if self.consumers.count() > 0 || self.last_get == context.now {
            self.lanes.first_ready().into_iter().for_each(|lane| lane.read_ahead(context.store));
        }
        if self.address.is_durable() {
            self.maintain_metadata(context);
        }
    }

    /// Uses what it can of the slots that the consumer's channel has lent, and gives the rest back.
    pub fn use_credit(&mut self, address: ConsumerAddress, asked: u32, granted: u32, context: &mut Context<'_>) {
        let Self { lanes, meter, window, held, .. } = self;
        let mut stays = false;
        self.consumers.update(address.id, |consumer| {
            consumer.asked -= asked;
            consumer.was_refused_credit = false;
            deliver(Source { lanes, meter, window, held }, consumer, granted.min(consumer.room()), context);
            consumer.was_refused_credit = granted < asked && consumer.options.needs_credit;
            stays = !consumer.is_paused;
        });
        if !stays {
            // Its channel may be closing, and does not wait for held mail.
            self.recall_held_for(address.id, context);
        }
        if self.held.is_empty() || !stays {
            context.outbox.event(address.channel, Event::CreditReturn { slots: granted });
        } else {
            self.held.push(HeldMail { to: address.channel, last: None, mail: Mail::CreditReturn { slots: granted } });
        }
    }

    /// Call it before an answer that must follow a consumer's last delivery. If it has mail waiting, that of the others
    /// goes back too, so that they get its messages in order. Otherwise theirs stays, where it cannot expire.
    pub(super) fn recall_held_for(&mut self, consumer: ConsumerId, context: &mut Context<'_>) {
        if self.held.may_be_for(consumer) {
            self.recall_held(context);
        }
    }

    /// Takes back the messages that wait for the delivery window, as no client has seen them.
    pub fn recall_held(&mut self, context: &mut Context<'_>) {
        let mut getters = Vec::new();
        for HeldMail { to, mail, .. } in self.held.take() {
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
            self.lanes.holding(positions.start).requeue(positions);
            if cost > 0 {
                context.outbox.request(context.outbox.shard(), Request::Drained { connection: to.connection, cost });
            }
        }
        for getter in getters.into_iter().rev() {
            self.getters.push_front(getter);
        }
    }

    /// Returns whether it did.
    #[inline]
    fn answer_getter(&mut self, context: &mut Context<'_>) -> bool {
        let Some(&(channel, wanted)) = self.getters.front() else { return false };
        if let Wanted::Parked(count) = wanted {
            return self.hand_out_parked(channel, count, context);
        }
        if !self.drop_overflow(context) {
            return false;
        }
        let Some(lane) = self.lanes.first_ready() else {
            self.meter.add(Flow::GetEmpty, matches!(wanted, Wanted::One { .. }).into(), context.now);
            self.getters.pop_front();
            context.outbox.reply(channel, Reply::Empty);
            return true;
        };
        // The operator, at the address after the last shard, has no window.
        let is_client = context.outbox.kind_of(channel.connection) == ClientKind::Connection;
        let size = lane.size_of_front_on_disk().or_else(|| Some(lane.front(context.store)?.first_size()));
        if is_client && size.map_or(0, cost_of_get) > 0 {
            self.getter_is_blocked =
                self.getter_is_blocked || !context.flow_control.has_room_to_get(self.address, &context.store.limits);
            if self.getter_is_blocked {
                return false;
            }
        }
        let Some(front) = lane.front(context.store) else { return false };
        let (redelivered, is_durable) = (front.returns.is_some(), front.is_durable);
        match wanted {
            Wanted::One { no_ack } => {
                let Some(entry) = front.entries().next() else { return false };
                let message = for_consumer(&entry.message, front.returns.unwrap_or(0)).into_owned();
                let cost = if is_client { cost_of_get(message.view().size()) } else { 0 };
                if cost > 0 {
                    context.flow_control.spend(channel.connection, cost);
                }
                self.meter.add(Flow::get(no_ack), 1, context.now);
                self.meter.add(Flow::Redeliver, redelivered.into(), context.now);
                let position = lane.take(1).start;
                if is_durable {
                    self.window.hand_out(&mut lane.window, position + 1);
                }
                let must_wait = is_durable && !lane.window.covers(position + 1);
                let reply = Reply::Got { message, position, redelivered, remaining: self.lanes.ready() };
                if must_wait || !self.held.is_empty() {
                    let mail = Mail::Got { reply, position, no_ack, cost };
                    self.held.push(HeldMail { to: channel, last: is_durable.then_some(position), mail });
                } else {
                    context.outbox.reply(channel, reply);
                }
            }
            // No client sees what an operator moves, so that needs no delivery window.
            Wanted::UpTo(count) | Wanted::Parked(count) => {
                let found =
                    |(position, entry): (_, &Entry)| Found { message: entry.message.clone(), position, redelivered };
                let fresh = (front.first..).zip(front.unexpired(context.now));
                let messages: Vec<_> = fresh.take(count as usize).map(found).collect();
                lane.take(messages.len() as u32);
                context.outbox.reply(channel, Reply::Found { messages, ready: self.lanes.ready() });
            }
        }
        self.getters.pop_front();
        true
    }

    /// Answers the first getter with the parked messages of one page. Returns false if that is on its way from the disk.
    #[cold]
    fn hand_out_parked(&mut self, channel: ChannelAddress, count: u32, context: &mut Context<'_>) -> bool {
        let mut messages = Vec::new();
        if let Some(lane) = self.lanes.iter_mut().find(|lane| lane.parked.count() > 0) {
            let first = lane.parked.waiting().first().map_or(0, |positions| positions.start);
            if lane.entry(first, context.store).is_none() {
                return false;
            }
            let page = &lane.pages[lane.page_index(first)];
            let parked = page.entries().filter(|(position, _)| lane.parked.waiting().contains(position));
            for (position, entry) in parked.take(count as usize) {
                messages.push(Found { message: entry.message.clone(), position, redelivered: true });
            }
            for found in &messages {
                lane.parked.take(found.position..found.position + 1);
            }
        }
        self.getters.pop_front();
        context.outbox.reply(channel, Reply::Found { messages, ready: self.lanes.parked() });
        true
    }

    /// Returns whether there was a consumer with room, and a message for it.
    #[inline]
    fn give_turn(&mut self, context: &mut Context<'_>) -> bool {
        let unclaimed = self.lanes.ready().saturating_sub(self.consumers.asked());
        let Some(next) = self.consumers.next().filter(|_| unclaimed > 0) else { return false };
        if let Some(size) = self.lanes.first_ready().and_then(|lane| lane.size_of_front_on_disk()) {
            return self.fetch_front(next, size, context);
        }
        let Some((id, alone)) = self.consumers.take_turn() else { return false };
        let share = if alone { unclaimed.try_into().unwrap_or(u32::MAX) } else { 1 };
        let Self { lanes, meter, window, held, .. } = self;
        self.consumers.update(id, |consumer| {
            let count = share.min(consumer.room());
            if consumer.options.needs_credit {
                consumer.asked += count;
                context.outbox.event(consumer.address.channel, Event::CreditRequest { consumer: id, slots: count });
            } else {
                deliver(Source { lanes, meter, window, held }, consumer, count, context);
            }
        });
        true
    }

    /// Loads nothing for a consumer that could not take it: a connection with a thousand queues would have them all
    /// loaded for each window. Returns whether dispatch can go on.
    #[cold]
    fn fetch_front(&mut self, id: ConsumerId, size: usize, context: &mut Context<'_>) -> bool {
        let mut is_blocked = false;
        self.consumers.update(id, |consumer| {
            is_blocked =
                context.flow_control.open(self.address, consumer.address, size, &context.store.limits).is_none();
            consumer.outlet_full = is_blocked;
        });
        is_blocked || self.lanes.first_ready().is_some_and(|lane| lane.front(context.store).is_some())
    }
}

/// Delivers up to `count` messages, as far as the connection's window allows and until one has expired.
#[inline]
fn deliver(source: Source<'_>, consumer: &mut Consumer, mut count: u32, context: &mut Context<'_>) {
    let Source { lanes, meter, window, held } = source;
    let (channel, id) = (consumer.address.channel, consumer.address.id);
    while count > 0
        && let Some(lane) = lanes.first_ready()
        && let queue = lane.queue
        && let stored = lane.window
        && let Some(front) = lane.front(context.store)
    {
        let Some(opening) =
            context.flow_control.open(queue, consumer.address, front.first_size(), &context.store.limits)
        else {
            consumer.outlet_full = true;
            return;
        };
        let (mut span, mut cost) = (Span { first: front.first, count: 0 }, 0);
        for entry in front.unexpired(context.now) {
            span.count += 1;
            cost += entry.message.view().size() + DELIVERY_OVERHEAD;
            if span.count == count || cost >= opening.room {
                break;
            }
        }
        if span.count == 0 {
            return;
        }
        let delivery = Delivery { queue, consumer: id, span, redelivered: front.returns.is_some(), cost };
        let messages = front
            .entries()
            .take(span.count as usize)
            .map(|entry| for_consumer(&entry.message, front.returns.unwrap_or(0)));
        let (end, is_durable) = (span.positions().end, front.is_durable);
        if held.is_empty() && (!is_durable || stored.covers(end)) {
            context.outbox.deliver(channel, delivery, messages);
        } else {
            let mail = Mail::Delivery(delivery, messages.map(Cow::into_owned).collect());
            held.push(HeldMail { to: channel, last: is_durable.then_some(end - 1), mail });
        }
        if is_durable {
            window.hand_out(&mut lane.window, end);
        }
        opening.spend(cost);
        meter.add(Flow::delivery(consumer.options.no_ack), span.count.into(), context.now);
        if delivery.redelivered {
            meter.add(Flow::Redeliver, span.count.into(), context.now);
        }
        lane.take(span.count);
        count -= span.count;
        consumer.unacked += u64::from(span.count);
    }
}
