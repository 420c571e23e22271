//! Which queue has each slot, what is bound to it, and who may have emptied it.
//!
//! Clients race to declare, bind and delete, so the model reads the winner from the published catalog. It then
//! demands a cause for every queue that goes.

use shardmq::internals::{
    catalog::{Catalog, DEFAULT_VHOST, Destination},
    model::Timestamp,
    store::SyncMode,
};

use super::Model;
use crate::{
    message::{Message, Number, Route},
    topology::{DEAD, Exchange, Slot, short},
};

/// A later queue has a higher one.
pub type QueueId = u64;

/// What was certain when a client asked to delete a queue.
#[derive(Default)]
pub struct Deletion {
    /// This is the first queue that is too new to be the one that is meant.
    first_newer: QueueId,
    /// `if-empty` must refuse before this time, unless the slot sees another removal.
    is_refused_until: Timestamp,
    removals_begun: u64,
}

#[derive(Default)]
pub struct Queue {
    /// With the first message that was sent after it appeared.
    current: Option<(QueueId, Number)>,
    /// By [`Exchange`]: the first message that was sent after it was bound.
    bound_since: [Option<Number>; Exchange::ALL.len()],
    /// A purge or a deletion may have taken the messages before this one.
    pub(super) waived_before: Number,
    /// The delayed exchange may have had no binding for the messages before this one when they were due.
    unbound_before: Number,
    /// A channel may have handed messages before this one back unseen, after later ones had gone to others.
    pub(super) unordered_before: Number,
    /// A crash may have marked the messages before this one, also those that nobody has had.
    pub(super) may_be_marked_before: Number,
    /// The current queue is a converted one, and stores every message from this one on.
    pub(super) converted_since: Option<Number>,
    /// Somebody has asked to convert a queue in this slot, so a transient message may outlive its run.
    pub(super) was_conversion_asked: bool,
    has_had_a_reader: bool,
    deletions_asked: usize,
    purges_asked: usize,
    /// This counts all purges and deletions.
    removals_begun: u64,
    was_deletion_asked: bool,
    /// Channels that have ever asked for its messages, and are still there.
    readers: usize,
    last_read_at: u64,
}

impl Queue {
    /// The queue that `message` reached, if the way there was open from before it was sent until now.
    pub(super) fn certain_target(&self, slot: Slot, message: &Message) -> Option<QueueId> {
        let (id, mut since) = self.current.filter(|_| message.route.may_reach(slot))?;
        if let Route::Through(exchange, _) = message.route {
            since = since.max(self.bound_since[exchange as usize]?);
        }
        (since <= message.number).then_some(id)
    }

    /// Whether a purge, a deletion or an unbinding explains why `message` never came.
    pub(super) fn may_lack(&self, message: &Message) -> bool {
        message.number < self.waived_before || (message.is_held_by_exchange() && message.number < self.unbound_before)
    }

    /// A queue that is being deleted ignores publishes and acks, and yet a crash may bring it back.
    pub(super) fn is_in_doubt(&self, slot: Slot) -> bool {
        self.was_deletion_asked || slot.is_temporary()
    }
}

impl Model {
    pub fn queue_in(&self, slot: Slot) -> Option<QueueId> {
        self.queues[slot.0].current.map(|(id, _)| id)
    }

    pub fn begin_run(&mut self, catalog: &Catalog, sync: SyncMode) {
        self.follow(catalog, |queue, slot| !slot.is_durable || queue.is_in_doubt(slot));
        for queue in &mut self.queues {
            (queue.was_deletion_asked, queue.unordered_before) = (false, 0);
        }
        (self.first_of_run, self.sync) = (self.next_number(), sync);
        self.note_synced();
    }

    /// For the end of a run. A crash may mark the messages of a queue that has had a reader, or all of them if the
    /// disk has refused to store the windows.
    pub fn allow_marks(&mut self, may_lack_windows: bool) {
        let (is_crash, next_number) = (!std::mem::take(&mut self.has_stopped_cleanly), self.next_number());
        for queue in &mut self.queues {
            if is_crash && (queue.has_had_a_reader || may_lack_windows) {
                queue.may_be_marked_before = next_number;
            }
        }
        // Nothing confirms a requeue, so a crash may undo its count and its wait.
        self.copies.values_mut().filter(|_| is_crash).for_each(|copy| copy.attempt = None);
    }

    pub fn follow_catalog(&mut self, catalog: &Catalog) {
        self.follow(catalog, |queue, slot| queue.deletions_asked > 0 || slot.is_temporary());
    }

    fn follow(&mut self, catalog: &Catalog, may_go: impl Fn(&Queue, Slot) -> bool) {
        let (vhost, now) = (catalog.vhost(&DEFAULT_VHOST.into()).unwrap(), self.next_number());
        self.next_queue = catalog.next_queue_id();
        self.has_delayed_exchange = vhost.find_exchange(short(Exchange::Delayed.name())).is_some();
        let is_relay_fed = vhost.bindings_to(&Destination::Exchange(Exchange::Relay.name().into())).next().is_some();
        for slot in self.slots.iter().copied().chain([DEAD]) {
            let (queue, id) = (&mut self.queues[slot.0], vhost.find_queue(short(slot.name)).map(|it| it.address.id()));
            if queue.current.take_if(|(known, _)| Some(*known) != id).is_some() {
                require!(may_go(queue, slot), Lost, "the queue {slot:?} has gone, though nobody deleted it");
                (queue.waived_before, queue.bound_since) = (now, Default::default());
                queue.converted_since = None;
                self.coverage.count("queue deleted");
            }
            if vhost.find_queue(short(slot.name)).is_some_and(|it| it.spec.is_converted()) {
                let may_convert = slot.is_durable && !slot.is_auto_delete && queue.was_conversion_asked;
                require!(may_convert, Protocol, "the queue {slot:?} has been converted");
                self.coverage.count_if(queue.converted_since.is_none(), "queue converted");
                queue.converted_since.get_or_insert(now);
            }
            queue.current = queue.current.or(id.map(|id| (id, now)));
            let bindings = Vec::from_iter(vhost.bindings_to(&Destination::Queue(slot.name.into())));
            for (exchange, since) in Exchange::ALL.into_iter().zip(&mut queue.bound_since) {
                let is_bound = bindings.iter().any(|binding| binding.source.as_short() == exchange.name());
                *since = since.or(Some(now)).filter(|_| is_bound && (exchange != Exchange::Relay || is_relay_fed));
            }
            if queue.bound_since[Exchange::Delayed as usize].is_none() {
                queue.unbound_before = now;
            }
        }
    }

    /// Whether a request may fail to find a queue in `slot`, which had `earlier` when it was sent.
    pub fn may_be_missing(&self, slot: Slot, earlier: Option<QueueId>) -> bool {
        earlier.is_none() || earlier != self.queue_in(slot) || self.queues[slot.0].is_in_doubt(slot)
    }

    pub fn begin_reading(&mut self, slot: Slot) {
        let queue = &mut self.queues[slot.0];
        (queue.readers, queue.last_read_at) = (queue.readers + 1, self.step);
        queue.has_had_a_reader = true;
    }

    pub fn end_reading(&mut self, slot: Slot) {
        let (now, queue) = (self.next_number(), &mut self.queues[slot.0]);
        (queue.readers, queue.last_read_at, queue.unordered_before) = (queue.readers - 1, self.step, now);
    }

    pub fn begin_conversion(&mut self, slot: Slot) {
        self.queues[slot.0].was_conversion_asked = true;
    }

    pub fn declared(&self, slot: Slot) {
        let is_stored = !slot.is_durable || self.stored_queues.contains_key(&slot);
        require!(
            is_stored || self.queues[slot.0].is_in_doubt(slot),
            Protocol,
            "a crash would undo the declared {slot:?}"
        );
    }

    pub fn begin_deletion(&mut self, slot: Slot, if_empty: bool) -> Deletion {
        let (delayed_until, queue) = (self.holds_delayed_until(slot), &mut self.queues[slot.0]);
        let is_alone = queue.deletions_asked + queue.purges_asked == 0 && !slot.is_temporary();
        let is_refused_until = if if_empty && is_alone { delayed_until } else { Timestamp::default() };
        self.coverage.count_if(self.clock.now < is_refused_until, "if-empty with a delayed message");
        queue.removals_begun += 1;
        (queue.deletions_asked, queue.was_deletion_asked) = (queue.deletions_asked + 1, true);
        Deletion { first_newer: self.next_queue, is_refused_until, removals_begun: queue.removals_begun }
    }

    pub fn deleted(&self, slot: Slot, &Deletion { first_newer, is_refused_until, removals_begun }: &Deletion) {
        let may_be_empty = is_refused_until <= self.clock.now || self.queues[slot.0].removals_begun > removals_begun;
        require!(may_be_empty, Lost, "if-empty has deleted {slot:?} with a delayed message");
        let is_gone = self.queue_in(slot).iter().chain(self.stored_queues.get(&slot)).all(|id| *id >= first_newer);
        require!(is_gone, Protocol, "delete-ok for {slot:?}, which a crash would still bring back");
    }

    /// However it ended.
    pub fn end_deletion(&mut self, slot: Slot) {
        self.queues[slot.0].deletions_asked -= 1;
    }

    /// Gives the step, and the messages that the purge is sure to find unless somebody reads them.
    pub fn begin_purge(&mut self, slot: Slot) -> (u64, Vec<Number>) {
        self.queues[slot.0].purges_asked += 1;
        self.queues[slot.0].removals_begun += 1;
        let present = self.copies.iter().filter(|((_, of), copy)| *of == slot && copy.queue.is_some());
        (self.step, present.map(|((number, _), _)| *number).collect())
    }

    pub fn purged(&mut self, slot: Slot, (began_at, present): &(u64, Vec<Number>)) {
        let (queue, survives) = (&self.queues[slot.0], self.survival(slot.is_durable));
        if queue.readers == 0 && queue.last_read_at < *began_at && !slot.dead_letters() {
            for number in present {
                self.copies.entry((*number, slot)).or_default().gone.get_or_insert((survives, self.step));
            }
        }
    }

    /// However it ended.
    pub fn end_purge(&mut self, slot: Slot) {
        self.queues[slot.0].purges_asked -= 1;
        self.queues[slot.0].waived_before = self.next_number();
    }
}
