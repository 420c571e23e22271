//! A channel's figures.

use std::mem;

use super::{Channel, Context, State};
use crate::{
    model::{Flow, Timestamp},
    protocol::amqp091::{ChannelReport, Publishes},
};

impl Channel {
    /// Counts for the channel and for its vhost.
    #[inline]
    pub(super) fn count(&mut self, flow: Flow, count: u64, context: &mut Context) {
        self.meter.add(flow, count, context.now);
        context.traffic.meter(self.vhost_id).add(flow, count, context.now);
    }

    #[inline(always)]
    pub(super) fn note_publish(&mut self, exchange: u64, context: &mut Context) {
        if self.uncounted.exchange != exchange {
            self.count_publishes(context);
            self.uncounted.exchange = exchange;
        }
        self.uncounted.count += 1;
        self.uncounted.routes += context.routes.len() as u64;
    }

    pub(super) fn count_publishes(&mut self, context: &mut Context) {
        let next = Publishes { exchange: self.uncounted.exchange, ..Publishes::default() };
        let publishes @ Publishes { count: 1.., .. } = mem::replace(&mut self.uncounted, next) else { return };
        self.meter.add(Flow::Publish, publishes.count, context.now);
        context.traffic.add_publishes(self.vhost_id, publishes, &context.catalog, context.now);
    }

    #[inline]
    pub(super) fn count_acks(&mut self, context: &mut Context) {
        if let acks @ 1.. = mem::take(&mut self.uncounted_acks) {
            self.count(Flow::Ack, acks, context);
        }
    }

    /// None unless it is open.
    pub(in crate::protocol::amqp091) fn describe(&self, now: Timestamp) -> Option<ChannelReport> {
        let (uncommitted, uncommitted_acks) = self.transaction.as_ref().map_or((0, 0), |open| open.counts());
        matches!(self.state, State::Open).then(|| ChannelReport {
            number: self.address.number,
            confirms: self.receipts.confirms(),
            is_transactional: self.transaction.is_some(),
            prefetch: self.window.consumer_limit,
            global_prefetch: self.window.global_limit,
            unacked: self.ledger.unacked(),
            unconfirmed: self.receipts.unconfirmed(),
            uncommitted,
            uncommitted_acks,
            flows: self.meter.read(now),
            consumers: self.subscriptions.describe(),
        })
    }
}
