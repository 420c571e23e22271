//! Judges each delivery, and follows it until it is settled.

use std::time::Duration;

use super::{
    ChannelId, MessageCopy, Model, QueueId,
    holds::Serial,
    is_stored,
    order::{Arrival, Stream},
};
use crate::{
    message::{Content, Message, Number},
    topology::{DEAD, Slot},
};

/// A consumer, or one `basic.get`.
#[derive(Debug, Clone, Copy)]
pub struct Reader {
    pub channel: ChannelId,
    pub slot: Slot,
    /// What the slot had when the reader asked. It reads this queue or a later one.
    pub queue: Option<QueueId>,
    pub no_ack: bool,
    pub ack_timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy)]
pub struct Delivery {
    pub reader: Reader,
    pub serial: Serial,
    pub(super) step: u64,
    pub(super) number: Number,
    /// Where it was published to, also if it is a dead letter now.
    pub(super) source: Slot,
    /// False for a dead letter or a delayed exchange's message of an earlier run, which a restart may have doubled.
    is_unique: bool,
}

impl Delivery {
    pub fn is_dead_lettered_if_rejected(&self) -> bool {
        self.reader.slot.dead_letters()
    }
}

impl Model {
    pub fn deliver(&mut self, reader: Reader, content: &Content<'_>, is_marked: bool) -> Delivery {
        let (message, is_dead_letter) = (self.identify(content), reader.slot == DEAD);
        let source = content.died_in().unwrap_or(reader.slot);
        let is_old = message.number < self.first_of_run;
        require!(message.route.may_reach(source), Invented, "{message:?} has no way to {source:?}");
        let may_be_converted = source.is_durable && self.queues[source.0].was_conversion_asked;
        let may_last = is_stored(&message, source) || is_stored(&message, reader.slot) || may_be_converted;
        require!(!is_old || may_last || message.is_held_by_exchange(), Invented, "{message:?} was not to be stored");
        self.note_reply_address(content);
        self.coverage.count("delivery");
        self.coverage.count_if(is_dead_letter, "dead letter");

        self.note_taken(message.number);
        self.check_is_due(&message, source, content);

        let (serial, step, is_unique) =
            (self.next_serial, self.step, !(is_old && (is_dead_letter || message.is_held_by_exchange())));
        let delivery = Delivery { reader, serial, step, number: message.number, source, is_unique };
        self.next_serial += 1;
        self.last_delivery_at = self.clock.now;
        self.add_hold(delivery);
        self.copy_of(&delivery).is_dead_lettered |= is_dead_letter;
        if !is_dead_letter && is_unique {
            self.check_history(&delivery, &message, is_marked);
            self.check_retry(&delivery, content);
            self.check_key_is_stored_once(&delivery);
            self.note_group_arrival(delivery);
        }
        if delivery.is_unique {
            self.hold(&delivery);
        }
        if reader.no_ack {
            self.waive(&delivery);
            self.consume(&delivery, false);
        }
        delivery
    }

    pub fn time_since_delivery(&self) -> Duration {
        self.clock.now.since(self.last_delivery_at)
    }

    fn check_history(&mut self, delivery: &Delivery, message: &Message, is_marked: bool) {
        let (step, Reader { channel, slot, queue, .. }) = (self.step, delivery.reader);
        let copy = self.copy_of(delivery);
        require!(copy.queue.is_none() || copy.queue >= queue, Duplicated, "{message:?} has outlived its {slot:?}");
        let was_seen = *copy.first_seen_at.get_or_insert(step) < step;
        require!(is_marked || !was_seen, Marked, "{slot:?} has not marked {message:?} as redelivered");
        copy.has_come_unmarked |= !is_marked;
        let (is_new, is_owed) = (*copy.first_seen_in_run_at.get_or_insert(step) == step, copy.owed.is_some());
        self.coverage.count_if(was_seen, "redelivery");
        self.coverage.count_if(is_owed && message.number < self.first_of_run, "confirmed message that outlived a run");

        // A retry from before the restart may still have had to wait.
        if is_new && !(was_seen && slot.retry().is_some()) {
            let (number, priority) = (message.number, message.priority.filter(|_| slot.has_priorities()));
            let (publisher, group) = (self.messages[number].publisher, message.group.filter(|_| slot.has_groups()));
            let stream = Stream { reader: channel, slot, publisher, priority, delay: message.delay, group };
            self.arrivals.push(Arrival { number, stream, is_marked });
        }
    }

    fn hold(&mut self, delivery: &Delivery) {
        let (step, copy) = (self.step, self.copy_of(delivery));
        let is_gone = copy.gone.is_some_and(|(_, since)| since < step || delivery.reader.no_ack);
        require!(!is_gone, Duplicated, "{delivery:?} was gone for good");
        copy.holders.push(delivery.serial);
        copy.last_seen_at = step;
        if copy.holders.len() > 1 || copy.gone.is_some() {
            self.contested.insert((delivery.number, delivery.source));
        }
        let holders = &self.copies[&(delivery.number, delivery.source)].holders;
        let has_timed_out = holders.iter().any(|it| self.deadline_of(&self.holds[it].delivery) <= self.clock.now);
        self.coverage.count_if(has_timed_out, "ack time-out");
    }

    /// The client has sent what removes it. That has no effect if the message has timed out and gone out again.
    pub fn waive(&mut self, delivery: &Delivery) {
        self.holds.entry(delivery.serial).and_modify(|hold| hold.is_leaving = true);
        let copy = self.copy_of(delivery);
        let is_late = delivery.is_unique && copy.last_seen_at > delivery.step;
        copy.is_waived |= !is_late;
        self.coverage.count_if(is_late && delivery.reader.ack_timeout.is_some(), "late settlement");
    }

    /// The broker has certainly acted on that.
    pub fn consume(&mut self, delivery: &Delivery, is_committed: bool) {
        let is_in_time = self.clock.now < self.deadline_of(delivery);
        self.release(delivery);
        let gone = (self.survival(is_committed && delivery.source.is_durable), self.step);
        if delivery.is_unique && is_in_time {
            require!(
                self.copy_of(delivery).gone.replace(gone).is_none(),
                Duplicated,
                "{delivery:?} was consumed twice"
            );
        }
    }

    /// Others may get it from now on.
    pub fn release(&mut self, delivery: &Delivery) {
        self.holds.remove(&delivery.serial);
        self.copy_of(delivery).holders.retain(|serial| *serial != delivery.serial);
    }

    /// Judges what the clients heard in one step of the broker. A channel gives its messages back before its client
    /// hears of that, so only one that `is_steady` is sure to hold them.
    pub fn end_step(&mut self, is_steady: impl Fn(ChannelId) -> bool, may_hand_back: impl Fn(Slot, ChannelId) -> bool) {
        self.contested.retain(|key @ (number, slot)| {
            let MessageCopy { holders, gone, .. } = &self.copies[key];
            let firm = holders.iter().map(|it| &self.holds[it]).filter(|hold| hold.is_firm(self.clock.now, &is_steady));
            let (firm, gone) = (Vec::from_iter(firm.map(|it| it.delivery.reader.channel)), usize::from(gone.is_some()));
            require!(
                firm.len() + gone <= 1,
                Duplicated,
                "message {number} of {slot:?} is held by {firm:?} and another"
            );
            // A hold that has timed out is judged again only if its extension is confirmed.
            let running = holders.iter().filter(|it| self.holds[it].deadline > self.clock.now).count();
            running + gone > 1
        });
        self.check_groups(&is_steady);
        for Arrival { number, stream: Stream { slot, reader, .. }, .. } in self.order.overtaken(&self.arrivals) {
            let has_cause = number < self.queues[slot.0].unordered_before || may_hand_back(slot, reader);
            require!(has_cause, Order, "message {number} of {slot:?} came after a later one of its publisher");
        }
        for arrival in std::mem::take(&mut self.arrivals) {
            self.check_mark_has_cause(arrival);
        }
        self.step += 1;
    }

    /// It waits for the end of the step, because a repeat may be read before the first delivery.
    fn check_mark_has_cause(&mut self, Arrival { number, stream: Stream { slot, .. }, .. }: Arrival) {
        let copy = &self.copies[&(number, slot)];
        // A crash may tear a queue's first write, and keep a message without the window. Nobody was promised that one.
        if copy.first_seen_at == Some(self.step) && (copy.owed.is_some() || number >= self.first_of_run) {
            let has_cause = number < self.queues[slot.0].may_be_marked_before;
            require!(copy.has_come_unmarked || has_cause, Marked, "nobody has had message {number} of {slot:?}");
            self.coverage.count_if(!copy.has_come_unmarked, "marked by a crash");
            self.coverage.count_if(copy.has_come_unmarked && has_cause, "beyond the window of a crash");
        }
    }

    pub(super) fn copy_of(&mut self, delivery: &Delivery) -> &mut MessageCopy {
        self.copies.entry((delivery.number, delivery.source)).or_default()
    }
}
