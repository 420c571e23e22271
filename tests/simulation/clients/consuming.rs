//! A channel's consumers, their prefetch, and the deliveries that it has not settled.

use std::{collections::BTreeMap, time::Duration};

use shardmq::internals::amqp::{
    ShortStr,
    method::{BasicAck, BasicDeliver, BasicNack, BasicReject},
};

use super::{Channel, Mode, Request, Wire};
use crate::{
    message::{Content, REPLY_QUEUE},
    model::{Delivery, Model, Reader, Requeue},
    topology::Slot,
};

/// What `basic.consume` asks for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Consumer {
    pub tag: u32,
    pub slot: Slot,
    pub no_ack: bool,
    pub is_exclusive: bool,
    pub has_timeout: bool,
    /// It overrides the queue's.
    pub ack_timeout: Option<Duration>,
    pub priority: i32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Ack,
    Reject,
    /// This is `basic.reject` with `requeue`. For several deliveries it becomes a nack.
    Requeue,
    Nack,
}

#[derive(Default)]
pub(super) struct Consuming {
    /// By tag, each with its prefetch.
    consumers: BTreeMap<u32, (Reader, u16)>,
    /// By delivery tag.
    held: BTreeMap<u64, Held>,
    /// Removed by frames that the broker may not have read yet, each with the serial of the next request.
    leaving: Vec<(u64, Delivery)>,
    /// These are given back in the same way.
    returning: Vec<(u64, Requeue)>,
    last_tag: u64,
    prefetch: u16,
    global_prefetch: u16,
}

struct Held {
    delivery: Delivery,
    /// None for `basic.get`.
    consumer: Option<u32>,
    uncommitted: Option<Verdict>,
}

impl Consumer {
    pub fn of(slot: Slot) -> Self {
        Self { tag: 0, slot, no_ack: false, is_exclusive: false, has_timeout: false, ack_timeout: None, priority: 0 }
    }
}

impl Channel {
    pub fn consumer_tags(&self) -> Vec<u32> {
        self.consuming.consumers.keys().copied().collect()
    }

    /// While a recover is under way, the client cannot know which tags are valid.
    pub fn may_settle(&self) -> bool {
        !self.awaits(|request| request == Request::Recover)
    }

    pub fn unsettled_tags(&self) -> Vec<u64> {
        self.consuming.held.iter().filter(|(_, held)| held.uncommitted.is_none()).map(|(tag, _)| *tag).collect()
    }

    /// Gives the delivery with this tag, if it has an ack time-out.
    pub(super) fn extendable(&self, tag: u64) -> Option<Delivery> {
        self.consuming.held.get(&tag).map(|held| held.delivery).filter(|it| it.reader.ack_timeout.is_some())
    }

    pub fn held_from(&self, slot: Slot) -> usize {
        self.consuming.held.values().filter(|held| held.delivery.reader.slot == slot).count()
    }

    /// For each consumer of `slot`, whether its limits allow another delivery.
    pub fn rooms_for(&self, slot: Slot) -> impl Iterator<Item = bool> {
        let consumers = self.consuming.consumers.iter().filter(move |(_, (reader, _))| reader.slot == slot);
        consumers
            .map(|(tag, (reader, _))| reader.no_ack || self.consuming.has_room(*tag, self.consuming.global_prefetch))
    }

    pub fn settle(&mut self, delivery_tag: u64, multiple: bool, verdict: Verdict, wire: &mut Wire<'_>) {
        trace!("  channel {} > {verdict:?} {delivery_tag}, multiple: {multiple}", self.id);
        let verdict = if multiple && verdict == Verdict::Requeue { Verdict::Nack } else { verdict };
        let requeue = verdict != Verdict::Reject;
        match verdict {
            Verdict::Ack => wire.send(self.number, &BasicAck { delivery_tag, multiple }),
            _ if multiple || verdict == Verdict::Nack => {
                wire.send(self.number, &BasicNack { delivery_tag, multiple, requeue })
            }
            _ => wire.send(self.number, &BasicReject { delivery_tag, requeue }),
        }
        for (_, held) in self.consuming.held.range_mut(if multiple { 0 } else { delivery_tag }..=delivery_tag) {
            held.uncommitted.get_or_insert(verdict);
        }
        if self.mode != Mode::Transactions {
            self.commit_verdicts(wire.model);
        }
    }

    pub(super) fn commit_verdicts(&mut self, model: &mut Model) {
        let settled = self.consuming.held.extract_if(.., |_, held| held.uncommitted.is_some());
        for (_, Held { delivery, uncommitted, .. }) in settled {
            match uncommitted {
                Some(verdict @ (Verdict::Requeue | Verdict::Nack)) => {
                    self.consuming
                        .returning
                        .push((self.asked, model.begin_requeue(delivery, verdict == Verdict::Nack)));
                }
                Some(Verdict::Reject) if delivery.is_dead_lettered_if_rejected() => model.release(&delivery),
                _ => {
                    model.waive(&delivery);
                    self.consuming.leaving.push((self.asked, delivery));
                }
            }
        }
    }

    pub(super) fn roll_verdicts_back(&mut self) {
        self.consuming.held.values_mut().for_each(|held| held.uncommitted = None);
    }

    /// The request with this serial is answered, so the broker has read all frames before it.
    pub(super) fn note_verdicts_done(&mut self, serial: u64, model: &mut Model) {
        for (_, delivery) in self.consuming.leaving.extract_if(.., |(next_request, _)| *next_request <= serial) {
            model.consume(&delivery, self.mode == Mode::Transactions);
        }
        for (_, requeue) in self.consuming.returning.extract_if(.., |(next_request, _)| *next_request <= serial) {
            model.end_requeue(requeue);
        }
    }

    pub(super) fn set_prefetch(&mut self, count: u16, global: bool) {
        let it = &mut self.consuming;
        (it.prefetch, it.global_prefetch) = if global { (it.prefetch, count) } else { (count, 0) };
    }

    pub(super) fn start_consumer(&mut self, tag: u32, reader: Reader) {
        self.consuming.consumers.insert(tag, (reader, self.consuming.prefetch));
    }

    pub(super) fn stop_consumer(&mut self, tag: u32) {
        self.consuming.consumers.remove(&tag);
    }

    pub(super) fn lose_consumer(&mut self, tag: ShortStr<'_>, model: &Model) {
        let lost = self.consuming.consumers.remove(&parse(tag));
        let has_cause = lost.is_some_and(|(reader, _)| model.may_be_missing(reader.slot, reader.queue));
        require!(has_cause, Protocol, "consumer {tag} is cancelled, though its queue is there");
    }

    pub(super) fn take_delivery(&mut self, method: BasicDeliver<'_>, content: &Content<'_>, model: &mut Model) {
        if method.consumer_tag == REPLY_QUEUE {
            self.count_tag(method.delivery_tag);
            return model.deliver_reply(self.id, content);
        }
        let tag = parse(method.consumer_tag);
        let Some(&(reader, _)) = self.consuming.consumers.get(&tag) else {
            broken!(Protocol, "no one asks for {method:?}")
        };
        let is_changing = self.awaits(|request| matches!(request, Request::Qos { .. }));
        let has_room = self.consuming.has_room(tag, if is_changing { 0 } else { self.consuming.global_prefetch });
        require!(reader.no_ack || has_room, Prefetch, "channel {} has no room for {method:?}", self.id);
        self.keep(method.delivery_tag, model.deliver(reader, content, method.redelivered), Some(tag));
    }

    pub(super) fn keep(&mut self, tag: u64, delivery: Delivery, consumer: Option<u32>) {
        self.count_tag(tag);
        if !delivery.reader.no_ack {
            self.consuming.held.insert(tag, Held { delivery, consumer, uncommitted: None });
        }
    }

    fn count_tag(&mut self, tag: u64) {
        self.consuming.last_tag += 1;
        require!(tag == self.consuming.last_tag, Protocol, "delivery tag {tag} is out of turn");
    }

    pub(super) fn give_up_unsettled(&mut self, model: &mut Model) {
        let unsettled = self.consuming.held.extract_if(.., |_, held| held.uncommitted.is_none());
        unsettled.for_each(|(_, held)| model.release(&held.delivery));
    }

    pub(super) fn give_up_all(&mut self, model: &mut Model) {
        self.roll_verdicts_back();
        self.give_up_unsettled(model);
        self.consuming.leaving.drain(..).for_each(|(_, delivery)| model.release(&delivery));
    }
}

impl Consuming {
    /// A limit of 0 is none.
    fn has_room(&self, tag: u32, global_limit: u16) -> bool {
        let consumers = || self.held.values().filter_map(|held| held.consumer);
        let (_, own_limit) = self.consumers[&tag];
        (own_limit == 0 || consumers().filter(|it| *it == tag).count() < own_limit.into())
            && (global_limit == 0 || consumers().count() < global_limit.into())
    }
}

fn parse(tag: ShortStr<'_>) -> u32 {
    tag.to_string().parse().unwrap_or_else(|_| broken!(Protocol, "nobody chose the consumer tag {tag}"))
}
