//! Sends a queue's messages to its clients, or holds them until the delivery window covers them.

use super::{
    Context,
    consumers::Consumer,
    delivery_window::DeliveryWindow,
    held::{Held, HeldMail, Mail},
    level::Front,
    levels::Levels,
};
use crate::{
    mail::{Delivery, Span},
    model::{Flow, MessageCow, Meter, Timestamp, for_consumer},
};

/// This is roughly what a delivery's frames add to the message, so that empty messages are not free.
const DELIVERY_OVERHEAD: usize = 64;

// The meter comes last, because most of it is rarely touched.
#[derive(Default)]
#[repr(C)]
pub(super) struct Deliveries {
    pub(super) window: DeliveryWindow,
    pub(super) held: Held,
    pub(super) meter: Meter,
}

impl Deliveries {
    /// Whether nothing waits for the window, and the window needs no change.
    #[inline]
    pub(super) fn are_at_rest(&self, now: Timestamp) -> bool {
        self.held.is_empty() && self.window.is_at_rest(now)
    }

    /// Delivers up to `count` messages, as far as flow control allows and until one has expired.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        levels: &mut Levels,
        consumer: &mut Consumer,
        mut count: u32,
        context: &mut Context<'_>,
    ) {
        let (queue, channel, id) = (levels.queue(), consumer.address.channel, consumer.address.id);
        while count > 0
            && let Some(level) = levels.first(Front::Deliverable)
            && let deliverable_end = level.deliverable_end()
            && let Some(front) = level.front(Front::Deliverable, context.store)
        {
            let size = front.first_size();
            let Some(permit) = context.flow_control.permit(queue, consumer.address, size, &context.store.limits) else {
                consumer.is_blocked = true;
                return;
            };
            let is_durable = front.run.is_durable;
            let (mut span, mut cost) = take_within(front.run.first, front.packed_sizes(), count, permit.room);
            let is_packed = span.count > 0;
            if !is_packed {
                let sizes = front.unexpired(context.now).map(|entry| entry.message.size());
                (span, cost) = take_within(front.run.first, sizes, count, permit.room);
            }
            if span.count == 0 {
                return;
            }
            let delivery = Delivery { queue, consumer: id, span, redelivered: front.returns.is_some(), cost };
            let messages = || {
                let entries = front.run.entries().take(span.count as usize);
                entries.map(move |entry| for_consumer(entry.message, front.returns.unwrap_or(0)))
            };
            let end = span.positions().end;
            if !self.held.is_empty() || (is_durable && end > deliverable_end) {
                let mail = Mail::Delivery(delivery, messages().map(MessageCow::into_owned).collect());
                self.held.push(HeldMail { to: channel, last: is_durable.then_some(end - 1), mail });
            } else if is_packed {
                context.outbox.deliver_packed(channel, delivery, front.run.packed_pieces(span.count as usize));
            } else {
                context.outbox.deliver(channel, delivery, messages());
            }
            if is_durable {
                self.window.hand_out(&mut level.window, end);
            }
            permit.spend(cost);
            self.meter.add(Flow::delivery(consumer.options.no_ack), span.count.into(), context.now);
            if delivery.redelivered {
                self.meter.add(Flow::Redeliver, span.count.into(), context.now);
            }
            level.take(Front::Deliverable, span.count);
            count -= span.count;
            consumer.unacked += u64::from(span.count);
        }
    }
}

/// Gives as many messages of these `sizes` as `count_max` allows, and their cost. The last may overdraw the `room`.
#[inline(always)]
fn take_within(first: u64, sizes: impl Iterator<Item = usize>, count_max: u32, room: usize) -> (Span, usize) {
    let (mut count, mut cost) = (0, 0);
    for size in sizes {
        count += 1;
        cost += size + DELIVERY_OVERHEAD;
        if count == count_max || cost >= room {
            break;
        }
    }
    (Span { first, count }, cost)
}
