//! A proxy's consumers, and the messages that it has delivered to channels.
//!
//! The proxy gives each delivery a position of its own. After a failover a channel may hold the same message twice, and
//! settling the earlier delivery must not settle the later one.

use std::{collections::VecDeque, ops::Range};

use rangemap::RangeMap;

use super::peer_message::ToHost;
use crate::{
    mail::{ConsumerOptions, Event, MessageReply, QueueCall, Reply, Settlement, cost_of_get},
    model::{ChannelAddress, ClientKind, ConsumerAddress, ConsumerId, IdMap},
    queue::{Context, DirectConsumer},
};

/// A proxy that takes over a converted queue's clients uses these positions. No queue reaches them, so they cannot be
/// mistaken for those that the clients got from the queue itself.
pub(super) const CONVERTED_POSITIONS: Range<u64> = 1 << 55..1 << 56;

#[derive(Default)]
pub(super) struct ProxyConsumers {
    by_id: IdMap<ConsumerId, Consumer>,
    arrivals: u64,
    /// Adding the offset, with wrapping, turns a proxy position of the current session into the queue's.
    position_offsets: RangeMap<u64, u64>,
    next_position: u64,
    /// The host has not yet returned these prefetch slots. The oldest grant is first.
    grants: VecDeque<(ChannelAddress, u32)>,
}

struct Consumer {
    channel: ChannelAddress,
    options: ConsumerOptions,
    arrival: u64,
    is_leaving: bool,
    /// The channel has yet to answer requests for this much credit.
    asked: u32,
    /// Earlier sessions asked for this much of it.
    asked_earlier: u32,
    /// This many timed-out deliveries fill its prefetch, at any leader.
    timed_out: u64,
}

impl ProxyConsumers {
    pub(super) fn has_consumers(&self) -> bool {
        self.by_id.values().any(|consumer| !consumer.is_leaving)
    }

    pub(super) fn channel_of(&self, consumer: ConsumerId) -> Option<ChannelAddress> {
        self.by_id.get(&consumer).map(|consumer| consumer.channel)
    }

    /// Returns the calls that subscribe the consumers at a new leader, in their order of arrival.
    pub(super) fn subscriptions(&self) -> Vec<QueueCall> {
        let mut staying: Vec<_> = self.by_id.iter().filter(|(_, consumer)| !consumer.is_leaving).collect();
        staying.sort_unstable_by_key(|(_, consumer)| consumer.arrival);
        staying.into_iter().map(|(id, consumer)| QueueCall::Consume(*id, consumer.options)).collect()
    }

    /// Returns the items that tell a new leader of the timed-out deliveries. They must precede the subscriptions.
    pub(super) fn timed_out(&self) -> impl Iterator<Item = ToHost> {
        let late = self.by_id.iter().filter(|(_, consumer)| consumer.timed_out > 0 && !consumer.is_leaving);
        late.map(|(id, consumer)| ToHost::TimedOut { consumer: *id, count: consumer.timed_out, is_leaving: false })
    }

    /// The host needs the count of a leaving consumer too: its cancel waits for a commit, and settlements do not.
    pub(super) fn set_timed_out(&mut self, id: ConsumerId, count: u64) -> Option<ToHost> {
        let consumer = self.by_id.get_mut(&id)?;
        consumer.timed_out = count;
        Some(ToHost::TimedOut { consumer: id, count, is_leaving: consumer.is_leaving })
    }

    pub(super) fn avoid_queue_positions(&mut self) {
        self.next_position = CONVERTED_POSITIONS.start;
    }

    /// Takes over a consumer that has subscribed at the queue itself.
    pub(super) fn adopt(&mut self, DirectConsumer { address, options, is_paused, asked, timed_out }: DirectConsumer) {
        self.arrivals += 1;
        let (channel, arrival) = (address.channel, self.arrivals);
        let consumer =
            Consumer { channel, options, arrival, is_leaving: is_paused, asked, asked_earlier: 0, timed_out };
        self.by_id.insert(address.id, consumer);
    }

    pub(super) fn record_call(&mut self, call: QueueCall) {
        match call {
            QueueCall::Pause(id) | QueueCall::Cancel(id) if let Some(consumer) = self.by_id.get_mut(&id) => {
                consumer.is_leaving = true
            }
            QueueCall::SetNeedsCredit(id, needs_credit) if let Some(consumer) = self.by_id.get_mut(&id) => {
                consumer.options.needs_credit = needs_credit
            }
            _ => {}
        }
    }

    pub(super) fn answer(
        &mut self,
        from: Option<ChannelAddress>,
        call: QueueCall,
        mut reply: Reply,
        context: &mut Context<'_>,
    ) {
        match (call, &mut reply, from) {
            (QueueCall::Consume(id, options), Reply::Done, Some(channel)) => {
                self.arrivals += 1;
                let arrival = self.arrivals;
                let consumer =
                    Consumer { channel, options, arrival, is_leaving: false, asked: 0, asked_earlier: 0, timed_out: 0 };
                self.by_id.insert(id, consumer);
            }
            (QueueCall::Consume(..), Reply::Done, None) => {}
            (QueueCall::Consume(id, _), _, None) => self.cancel(id, context),
            (QueueCall::Cancel(id), ..) => {
                self.by_id.remove(&id);
            }
            (QueueCall::Get { .. }, Reply::Got { message, position, .. }, Some(channel)) => {
                *position = self.assign_positions(*position..*position + 1);
                let is_client = context.outbox.kind_of(channel.connection) == ClientKind::Connection;
                let cost = cost_of_get(message.view().size());
                if is_client && cost > 0 {
                    context.flow_control.spend(channel.connection, cost);
                }
            }
            (QueueCall::Take(_) | QueueCall::TakeParked(_), Reply::Found { messages, .. }, _) => {
                for found in messages {
                    found.position = self.assign_positions(found.position..found.position + 1);
                }
            }
            (_, Reply::Message(reply), _) => {
                if let MessageReply::Taken(found, _) = &mut **reply {
                    found.position = self.assign_positions(found.position..found.position + 1);
                }
            }
            _ => {}
        }
        if let Some(channel) = from {
            context.outbox.reply(channel, reply);
        }
    }

    /// Assigns proxy positions to these queue positions, and returns the first.
    pub(super) fn assign_positions(&mut self, positions: Range<u64>) -> u64 {
        let first = self.next_position;
        self.next_position += positions.end - positions.start;
        self.position_offsets.insert(first..self.next_position, positions.start.wrapping_sub(first));
        first
    }

    /// Skips the deliveries of earlier sessions, since those messages are already back in the queue.
    pub(super) fn settle(&mut self, Settlement { span, outcome, .. }: Settlement) -> Vec<ToHost> {
        let own = span.positions();
        let translate = |(range, offset): (&Range<u64>, &u64)| {
            let (start, end) = (range.start.max(own.start), range.end.min(own.end));
            ToHost::Settle { positions: start.wrapping_add(*offset)..end.wrapping_add(*offset), outcome }
        };
        let items = self.position_offsets.overlapping(&own).map(translate).collect();
        self.position_offsets.remove(own);
        items
    }

    pub(super) fn request_credit(&mut self, id: ConsumerId, slots: u32, context: &mut Context<'_>) {
        if let Some(consumer) = self.by_id.get_mut(&id) {
            consumer.asked += slots;
            context.outbox.event(consumer.channel, Event::CreditRequest { consumer: id, slots });
        }
    }

    /// Returns `None`, and gives the slots back to the channel, if the host has no use for them.
    pub(super) fn grant_credit(
        &mut self,
        ConsumerAddress { channel, id }: ConsumerAddress,
        asked: u32,
        granted: u32,
        mut is_useful: bool,
        context: &mut Context<'_>,
    ) -> Option<ToHost> {
        if let Some(consumer) = self.by_id.get_mut(&id).filter(|_| asked > 0) {
            is_useful &= consumer.asked_earlier == 0;
            consumer.asked -= asked;
            consumer.asked_earlier = consumer.asked_earlier.saturating_sub(asked);
        }
        if !is_useful {
            context.outbox.event(channel, Event::CreditReturn { slots: granted });
            return None;
        }
        self.grants.push_back((channel, granted));
        Some(ToHost::CreditGrant { consumer: id, asked, granted })
    }

    pub(super) fn return_credit(&mut self, context: &mut Context<'_>) {
        if let Some((channel, slots)) = self.grants.pop_front() {
            context.outbox.event(channel, Event::CreditReturn { slots });
        }
    }

    pub(super) fn forget_session(&mut self, context: &mut Context<'_>) {
        self.position_offsets.clear();
        while !self.grants.is_empty() {
            self.return_credit(context);
        }
        for consumer in self.by_id.values_mut() {
            consumer.asked_earlier = consumer.asked;
        }
    }

    pub(super) fn cancel(&mut self, id: ConsumerId, context: &mut Context<'_>) {
        if let Some(consumer) = self.by_id.remove(&id).filter(|consumer| !consumer.is_leaving) {
            context.outbox.event(consumer.channel, Event::Cancelled(id));
        }
    }

    pub(super) fn cancel_all(&mut self, context: &mut Context<'_>) {
        let ids: Vec<_> = self.by_id.keys().copied().collect();
        for id in ids {
            self.cancel(id, context);
        }
    }
}
