//! No message comes before its due time, and until then its queue holds it.

use std::time::Duration;

use shardmq::internals::model::Timestamp;

use super::{Model, Published};
use crate::{
    message::{Content, Delay, Message},
    topology::{POLICY_TTL, Slot},
};

impl Model {
    /// Gives the earliest time at which a message that is sent now can be due.
    pub(super) fn due_time(&self, message: &Message) -> Timestamp {
        match message.delay {
            Some(Delay::At(time)) => self.clock.convert(time),
            Some(Delay::After(time) | Delay::InExchange(time)) => self.clock.now + time,
            None => Timestamp::default(),
        }
    }

    pub(super) fn check_is_due(&mut self, message: &Message, source: Slot, content: &Content<'_>) {
        let (Published { due, sent_at, .. }, now) = (self.messages[message.number], self.clock.now);
        require!(due <= now, Early, "{message:?} has come {:?} before its time", due.since(now));
        if due <= sent_at {
            return;
        }
        self.coverage.count(if message.is_held_by_exchange() {
            "delivery from the delayed exchange"
        } else {
            "delayed delivery"
        });
        self.coverage.count_if(message.number < self.first_of_run, "delayed message that outlived a run");
        if content.has_expired() {
            let own = message.expiration.map(|text| Duration::from_millis(text.parse().unwrap()));
            let shortest = own.into_iter().chain(source.duration("x-message-ttl")).fold(POLICY_TTL, Duration::min);
            require!(due + shortest <= now, Early, "the time to live of {message:?} has begun before it was due");
            self.coverage.count("delayed message that expired");
        }
    }

    /// The queue in `slot` is not empty before this time, unless somebody purges or deletes it.
    pub(super) fn holds_delayed_until(&self, slot: Slot) -> Timestamp {
        let (queue, first) = (self.queue_in(slot), self.first_of_run.max(self.queues[slot.0].waived_before));
        let copies = self.copies.range((first, Slot(0))..).filter(|((_, of), _)| *of == slot && !slot.deduplicates());
        let present = copies.filter(|(_, copy)| copy.owed.is_some() && queue.is_some() && copy.queue == queue);
        present.map(|((number, _), _)| self.messages[*number].due).max().unwrap_or_default()
    }
}
