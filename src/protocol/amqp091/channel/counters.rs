//! Counts a channel's traffic, for the channel and for its vhost.

use std::mem;

use crate::{
    endpoint::{Deliveries, Run},
    mail::Outcome,
    model::{Flow, Meter, Name, Reading, Timestamp},
    protocol::amqp091::{Context, Publishes, Traffic, Unroutable},
};

/// A `count` method updates the meters at once. A `note` method only adds to a number, which a `flush` method then
/// counts, so that the meters cost nothing per message.
pub(super) struct Counters {
    vhost_id: u64,
    meter: Meter,
    publishes: Publishes,
    publishes_to_confirm: u64,
    confirms: u64,
    acks: u64,
}

impl Counters {
    pub(super) fn new(vhost_id: u64) -> Self {
        Self {
            vhost_id,
            meter: Meter::default(),
            publishes: Publishes::default(),
            publishes_to_confirm: 0,
            confirms: 0,
            acks: 0,
        }
    }

    pub(super) fn read(&self, now: Timestamp) -> Reading {
        self.meter.read(now)
    }

    #[inline]
    pub(super) fn count(&mut self, flow: Flow, count: u64, traffic: &mut Traffic, now: Timestamp) {
        self.meter.add(flow, count, now);
        traffic.meter(self.vhost_id).add(flow, count, now);
    }

    #[inline]
    pub(super) fn count_deliveries<Data>(
        &mut self,
        deliveries: &Deliveries<'_, '_, Data>,
        traffic: &mut Traffic,
        now: Timestamp,
    ) {
        let count = deliveries.messages.remaining().into();
        self.count(Flow::delivery(deliveries.ack_deadline.is_none()), count, traffic, now);
        if deliveries.redelivered {
            self.count(Flow::Redeliver, count, traffic, now);
        }
    }

    #[cold]
    pub(super) fn count_unroutable(
        &mut self,
        vhost: &Name,
        exchange_id: u64,
        unroutable: Unroutable<'_>,
        context: &mut Context,
    ) {
        let flow = if unroutable.is_returned { Flow::ReturnUnroutable } else { Flow::DropUnroutable };
        self.meter.add(flow, 1, context.now);
        context.traffic.add_unroutable((self.vhost_id, vhost), exchange_id, unroutable, context.now);
    }

    /// The message has gone to the queues in `context.routes`.
    #[inline(always)]
    pub(super) fn note_publish(&mut self, exchange_id: u64, body_size: usize, context: &mut Context) {
        if self.publishes.exchange != exchange_id {
            self.flush_exchange(context);
            self.publishes.exchange = exchange_id;
        }
        self.publishes.count += 1;
        self.publishes.routes += context.routes.len() as u64;
        context.traffic.body_sizes.record(body_size as u64);
    }

    /// This many more messages have gone through the last publish's exchange to one queue. Their sizes are recorded.
    pub(super) fn note_repeats(&mut self, count: u32, are_confirmed: bool) {
        self.publishes.count += u64::from(count);
        self.publishes.routes += u64::from(count);
        if are_confirmed {
            self.publishes_to_confirm += u64::from(count);
        }
    }

    #[inline(always)]
    pub(super) fn note_publish_to_confirm(&mut self) {
        self.publishes_to_confirm += 1;
    }

    #[inline]
    pub(super) fn note_confirms(&mut self, count: u64) {
        self.confirms += count;
    }

    #[inline]
    pub(super) fn note_settlement(&mut self, run: &Run, outcome: Outcome) {
        if outcome == Outcome::Acked && !run.has_timed_out() {
            self.acks += u64::from(run.count());
        }
    }

    pub(super) fn flush_publishes(&mut self, context: &mut Context) {
        self.flush_exchange(context);
        let to_confirm = mem::take(&mut self.publishes_to_confirm);
        if to_confirm > 0 {
            self.count(Flow::PublishToConfirm, to_confirm, &mut context.traffic, context.now);
        }
    }

    /// Counts the confirms that were sent, and the acks that came.
    #[inline]
    pub(super) fn flush_answers(&mut self, context: &mut Context) {
        if self.confirms > 0 {
            self.count(Flow::Confirm, self.confirms, &mut context.traffic, context.now);
            self.confirms = 0;
        }
        if self.acks > 0 {
            self.count(Flow::Ack, self.acks, &mut context.traffic, context.now);
            self.acks = 0;
        }
    }

    fn flush_exchange(&mut self, context: &mut Context) {
        if self.publishes.count == 0 {
            return;
        }
        self.meter.add(Flow::Publish, self.publishes.count, context.now);
        context.traffic.add_publishes(self.vhost_id, self.publishes, &context.catalog, context.now);
        self.publishes.count = 0;
        self.publishes.routes = 0;
    }
}
