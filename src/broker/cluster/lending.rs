//! A relay's consumers, and the messages that it has handed to channels.
//!
//! A channel gets positions of the relay's own making. After a change of leader it may have the same message twice,
//! and the settlement of the earlier delivery must not pass for that of the later one.

use std::{collections::VecDeque, ops::Range};

use rangemap::RangeMap;

use super::notes::ToHost;
use crate::{
    mail::{ConsumerOptions, Event, QueueCall, Reply, Settlement, cost_of_get},
    model::{ChannelAddress, ConsumerAddress, ConsumerId, IdMap},
    queue::Context,
};

#[derive(Default)]
pub(super) struct Lending {
    consumers: IdMap<ConsumerId, Consumer>,
    arrivals: u64,
    /// What to add to each position of the present tie's deliveries, with wrapping, to get the queue's.
    handed: RangeMap<u64, u64>,
    next_position: u64,
    /// The slots that the host has not given back, oldest first.
    loans: VecDeque<(ChannelAddress, u32)>,
}

struct Consumer {
    channel: ChannelAddress,
    options: ConsumerOptions,
    arrival: u64,
    is_leaving: bool,
    /// The requests for a loan that the channel has yet to answer, and how many of them are of earlier ties.
    credit_requests: u32,
    grants_void: u32,
}

impl Lending {
    pub(super) fn has_consumers(&self) -> bool {
        self.consumers.values().any(|consumer| !consumer.is_leaving)
    }

    pub(super) fn channel_of(&self, consumer: ConsumerId) -> Option<ChannelAddress> {
        self.consumers.get(&consumer).map(|consumer| consumer.channel)
    }

    /// What a new leader must be asked, in order of arrival.
    pub(super) fn subscriptions(&self) -> Vec<QueueCall> {
        let mut staying: Vec<_> = self.consumers.iter().filter(|(_, consumer)| !consumer.is_leaving).collect();
        staying.sort_unstable_by_key(|(_, consumer)| consumer.arrival);
        staying.into_iter().map(|(id, consumer)| QueueCall::Consume(*id, consumer.options)).collect()
    }

    pub(super) fn note_question(&mut self, call: QueueCall) {
        match call {
            QueueCall::Pause(id) | QueueCall::Cancel(id) if let Some(consumer) = self.consumers.get_mut(&id) => {
                consumer.is_leaving = true
            }
            QueueCall::SetNeedsCredit(id, needs_credit) if let Some(consumer) = self.consumers.get_mut(&id) => {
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
                    Consumer { channel, options, arrival, is_leaving: false, credit_requests: 0, grants_void: 0 };
                self.consumers.insert(id, consumer);
            }
            (QueueCall::Consume(..), Reply::Done, None) => {}
            (QueueCall::Consume(id, _), _, None) => self.cancel(id, context),
            (QueueCall::Cancel(id), ..) => drop(self.consumers.remove(&id)),
            (QueueCall::Get { .. }, Reply::Got { message, position, .. }, Some(channel)) => {
                *position = self.hand_out(*position..*position + 1);
                let is_client = usize::from(channel.connection.shard()) < context.outbox.shard_count();
                if let (true, cost @ 1..) = (is_client, cost_of_get(message.view().size())) {
                    context.flow_control.spend(channel.connection, cost);
                }
            }
            (QueueCall::Take(_) | QueueCall::TakeParked(_), Reply::Found { messages, .. }, _) => {
                messages.iter_mut().for_each(|found| found.position = self.hand_out(found.position..found.position + 1))
            }
            _ => {}
        }
        if let Some(channel) = from {
            context.outbox.reply(channel, reply);
        }
    }

    /// Gives the position that the channel gets for the first.
    pub(super) fn hand_out(&mut self, positions: Range<u64>) -> u64 {
        let first = self.next_position;
        self.next_position += positions.end - positions.start;
        self.handed.insert(first..self.next_position, positions.start.wrapping_sub(first));
        first
    }

    /// Leaves out what an earlier tie has delivered. That is back in the queue already.
    pub(super) fn settle(&mut self, Settlement { span, outcome, .. }: Settlement) -> Vec<ToHost> {
        let own = span.positions();
        let translate = |(range, offset): (&Range<u64>, &u64)| {
            let (start, end) = (range.start.max(own.start), range.end.min(own.end));
            ToHost::Settle { positions: start.wrapping_add(*offset)..end.wrapping_add(*offset), outcome }
        };
        let items = self.handed.overlapping(&own).map(translate).collect();
        self.handed.remove(own);
        items
    }

    pub(super) fn request_credit(&mut self, id: ConsumerId, slots: u32, context: &mut Context<'_>) {
        if let Some(consumer) = self.consumers.get_mut(&id) {
            consumer.credit_requests += 1;
            context.outbox.event(consumer.channel, Event::CreditRequest { consumer: id, slots });
        }
    }

    /// None if the host has no use for the slots. The channel then has them back.
    pub(super) fn lend(
        &mut self,
        ConsumerAddress { channel, id }: ConsumerAddress,
        (asked, granted): (u32, u32),
        mut is_useful: bool,
        context: &mut Context<'_>,
    ) -> Option<ToHost> {
        if let Some(consumer) = self.consumers.get_mut(&id).filter(|_| asked > 0) {
            is_useful &= consumer.grants_void == 0;
            consumer.credit_requests -= 1;
            consumer.grants_void = consumer.grants_void.saturating_sub(1);
        }
        match is_useful {
            true => self.loans.push_back((channel, granted)),
            false => context.outbox.event(channel, Event::CreditReturn { slots: granted }),
        }
        is_useful.then_some(ToHost::CreditGrant { consumer: id, asked, granted })
    }

    pub(super) fn return_credit(&mut self, context: &mut Context<'_>) {
        if let Some((channel, slots)) = self.loans.pop_front() {
            context.outbox.event(channel, Event::CreditReturn { slots });
        }
    }

    pub(super) fn forget_tie(&mut self, context: &mut Context<'_>) {
        self.handed.clear();
        (0..self.loans.len()).for_each(|_| self.return_credit(context));
        self.consumers.values_mut().for_each(|consumer| consumer.grants_void = consumer.credit_requests);
    }

    pub(super) fn cancel(&mut self, id: ConsumerId, context: &mut Context<'_>) {
        if let Some(consumer) = self.consumers.remove(&id).filter(|consumer| !consumer.is_leaving) {
            context.outbox.event(consumer.channel, Event::Cancelled(id));
        }
    }

    pub(super) fn cancel_all(&mut self, context: &mut Context<'_>) {
        Vec::from_iter(self.consumers.keys().copied()).into_iter().for_each(|id| self.cancel(id, context));
    }
}
