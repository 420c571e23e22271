//! Hands ready messages to a queue's consumers: in turn, skipping those with no room.

use std::{borrow::Cow, time::Duration};

use super::{Context, Queue, Wanted, consumers::Consumer, lanes::Lanes, limits::expiry_of};
use crate::{
    amqp::{Properties, Value},
    mail::{Delivery, Event, Found, Reply, Span, cost_of_get},
    model::{ConsumerId, Draft, Flow, Marks, Message, Meter, Timestamp},
    store::Entry,
};

/// What a delivery's frames add to the message, roughly, so that empty messages are not free.
const DELIVERY_OVERHEAD: usize = 64;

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
    }

    /// Uses what it can of the slots that the consumer's channel has lent.
    pub fn use_loan(&mut self, id: ConsumerId, asked: u32, granted: u32, context: &mut Context<'_>) {
        let ttl = self.settings.message_ttl;
        self.consumers.update(id, |consumer| {
            consumer.asked -= asked;
            consumer.refused_loan = false;
            deliver(&mut self.lanes, &mut self.meter, ttl, consumer, granted.min(consumer.room()), context);
            consumer.refused_loan = granted < asked && consumer.options.needs_loans;
        });
    }

    /// Returns whether it did.
    #[inline]
    fn answer_getter(&mut self, context: &mut Context<'_>) -> bool {
        let Some(&(channel, wanted)) = self.getters.front() else { return false };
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
        let is_client = usize::from(channel.session.shard()) < context.outbox.shard_count();
        let size = lane.size_of_front_on_disk().or_else(|| Some(lane.front(context.store)?.first_size()));
        if is_client && size.map_or(0, cost_of_get) > 0 {
            self.getter_is_blocked =
                self.getter_is_blocked || !context.outlets.has_room_to_get(self.address, &context.store.limits);
            if self.getter_is_blocked {
                return false;
            }
        }
        let Some(front) = lane.front(context.store) else { return false };
        let redelivered = front.returns.is_some();
        let reply = match wanted {
            Wanted::One { no_ack } => {
                let Some(entry) = front.entries().next() else { return false };
                let message = outgoing(&entry.message, front.returns).into_owned();
                if let (true, cost @ 1..) = (is_client, cost_of_get(message.view().size())) {
                    context.outlets.spend(channel.session, cost);
                }
                self.meter.add(Flow::get(no_ack), 1, context.now);
                self.meter.add(Flow::Redeliver, redelivered.into(), context.now);
                Reply::Got { message, position: lane.take(1).start, redelivered, remaining: self.lanes.ready() }
            }
            Wanted::UpTo(count) => {
                let fresh =
                    front.entries().take_while(|entry| expiry_of(entry, self.settings.message_ttl) >= context.now);
                let found =
                    |(position, entry): (_, &Entry)| Found { message: entry.message.clone(), position, redelivered };
                let messages: Vec<_> = (front.first..).zip(fresh).take(count as usize).map(found).collect();
                lane.take(messages.len() as u32);
                Reply::Found { messages, ready: self.lanes.ready() }
            }
        };
        self.getters.pop_front();
        context.outbox.reply(channel, reply);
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
        let (share, ttl) =
            (if alone { unclaimed.try_into().unwrap_or(u32::MAX) } else { 1 }, self.settings.message_ttl);
        self.consumers.update(id, |consumer| {
            let count = share.min(consumer.room());
            if consumer.options.needs_loans {
                consumer.asked += count;
                context.outbox.event(consumer.address.channel, Event::LoanWanted { consumer: id, slots: count });
            } else {
                deliver(&mut self.lanes, &mut self.meter, ttl, consumer, count, context);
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
            is_blocked = context.outlets.open(self.address, consumer.address, size, &context.store.limits).is_none();
            consumer.outlet_full = is_blocked;
        });
        is_blocked || self.lanes.first_ready().is_some_and(|lane| lane.front(context.store).is_some())
    }
}

/// Delivers up to `count` messages, as far as the connection's window allows and until one has expired.
#[inline]
fn deliver(
    lanes: &mut Lanes,
    meter: &mut Meter,
    ttl: Option<Duration>,
    consumer: &mut Consumer,
    mut count: u32,
    context: &mut Context<'_>,
) {
    let (channel, id) = (consumer.address.channel, consumer.address.id);
    while count > 0
        && let Some(lane) = lanes.first_ready()
        && let queue = lane.queue
        && let Some(front) = lane.front(context.store)
    {
        let Some(opening) = context.outlets.open(queue, consumer.address, front.first_size(), &context.store.limits)
        else {
            consumer.outlet_full = true;
            return;
        };
        let (mut span, mut cost) = (Span { first: front.first, count: 0 }, 0);
        for entry in front.entries().take_while(|entry| expiry_of(entry, ttl) >= context.now) {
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
        let entries = front.entries().take(span.count as usize);
        context.outbox.deliver(channel, delivery, entries.map(|entry| outgoing(&entry.message, front.returns)));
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

/// The message as a consumer sees it. Nearly always that is the publisher's own bytes.
#[inline]
pub(super) fn outgoing(message: &Message, returns: Option<u32>) -> Cow<'_, Message> {
    match returns.unwrap_or(0) {
        0 if !message.view().marks().contains(Marks::BLIND_COPIES) => Cow::Borrowed(message),
        returns => Cow::Owned(rewrite_headers(message, returns)),
    }
}

#[cold]
fn rewrite_headers(message: &Message, returns: u32) -> Message {
    let properties = message.view().properties();
    let is_dropped = |name: &[u8]| name == b"BCC" || (returns > 0 && name == b"x-delivery-count");
    let mut headers = properties.headers.unwrap_or_default().without(is_dropped);
    if returns > 0 {
        headers = headers.with("x-delivery-count", Value::I64(returns.into()));
    }
    let properties = &Properties { headers: Some(headers.as_table()), ..properties }.to_bytes();
    Message::new(&Draft { properties, ..message.view().parts() })
}
