//! What the broker owes its clients, worked out from what they have sent and heard.
//!
//! The model does not predict deliveries. It keeps, for each message and slot, what is certain: that the message
//! is owed, that a channel holds it, or that it is gone. Whatever a race leaves open, it allows.

mod clock;
mod dedup;
mod deliveries;
mod due_times;
mod groups;
mod holds;
mod order;
mod queues;
mod replies;
mod retries;

use std::collections::{BTreeMap, BTreeSet};

use shardmq::internals::{model::Timestamp, store::SyncMode};

use self::{
    clock::Clock,
    groups::Groups,
    holds::{Hold, Serial},
    order::{Arrival, Order},
    queues::Queue,
    replies::Replies,
    retries::Attempt,
};
pub use self::{
    deliveries::{Delivery, Reader},
    holds::Extension,
    queues::{Deletion, QueueId},
    retries::Requeue,
};
use crate::{
    coverage::Coverage,
    message::{Content, Delay, Key, Message, Number},
    topology::{KINDS, Slot},
};

/// Never reused.
pub type ChannelId = u64;

#[derive(Default)]
pub struct Model {
    /// The slots that this history publishes to.
    pub slots: Vec<Slot>,
    pub coverage: Coverage,
    pub clock: Clock,
    /// What a restart would find.
    pub stored_queues: BTreeMap<Slot, QueueId>,
    pub has_delayed_exchange: bool,
    next_queue: QueueId,
    queues: [Queue; KINDS.len()],
    replies: Replies,
    /// By number.
    messages: Vec<Published>,
    numbers_by_key: BTreeMap<Key, Vec<Number>>,
    copies: BTreeMap<(Number, Slot), MessageCopy>,
    holds: BTreeMap<Serial, Hold>,
    next_serial: Serial,
    last_delivery_at: Timestamp,
    groups: Groups,
    /// Copies that seem to be in two hands. One of those must be a channel that may be closing.
    contested: BTreeSet<(Number, Slot)>,
    /// Those of this step.
    arrivals: Vec<Arrival>,
    order: Order,
    /// Within one step of the broker, the order of frames on different sockets is unknown.
    step: u64,
    first_of_run: Number,
    sync: SyncMode,
    has_stopped_cleanly: bool,
}

#[derive(Clone, Copy)]
struct Published {
    message: Message,
    publisher: ChannelId,
    /// It is in a transaction that is not committed, or it came back as unroutable.
    is_in_no_queue: bool,
    /// This is the first message of its run.
    run: Number,
    sent_at: Timestamp,
    /// It has reached its queues by this time.
    taken_by: Timestamp,
    due: Timestamp,
}

/// A message in one slot. It stays the same copy when it is dead-lettered.
#[derive(Default)]
struct MessageCopy {
    owed: Option<Survives>,
    /// A client has done something that may have removed it.
    is_waived: bool,
    /// With the step in which that became certain.
    gone: Option<(Survives, u64)>,
    holders: Vec<Serial>,
    /// The queue that took it, if that is certain.
    queue: Option<QueueId>,
    /// The queue that has delivered it, if that de-duplicates.
    delivered_by: Option<QueueId>,
    attempt: Option<Attempt>,
    first_seen_at: Option<u64>,
    last_seen_at: u64,
    first_seen_in_run_at: Option<u64>,
    has_come_unmarked: bool,
    is_dead_lettered: bool,
}

/// The worst end of a run that a fact outlasts.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Survives {
    Nothing,
    Kill,
    PowerCut,
}

impl Model {
    pub fn new(slots: Vec<Slot>) -> Self {
        Self { slots, ..Self::default() }
    }

    pub fn next_number(&self) -> Number {
        self.messages.len()
    }

    pub fn publish(&mut self, message: Message, publisher: ChannelId, is_in_transaction: bool) {
        let (run, sent_at, due) = (self.first_of_run, self.clock.now, self.due_time(&message));
        let taken_by = Timestamp::NEVER;
        self.messages.push(Published {
            message,
            publisher,
            is_in_no_queue: is_in_transaction,
            run,
            sent_at,
            taken_by,
            due,
        });
        if let Some(key) = message.key {
            self.numbers_by_key.entry(key).or_default().push(message.number);
        }
    }

    pub fn begin_commit(&mut self, numbers: &[Number]) {
        numbers.iter().for_each(|number| self.messages[*number].is_in_no_queue = false);
    }

    pub fn returned(&mut self, content: &Content<'_>) {
        let message = self.identify(content);
        require!(message.is_mandatory && !message.is_held_by_exchange(), Protocol, "{message:?} was returned");
        self.messages[message.number].is_in_no_queue = true;
    }

    pub fn refused(&mut self, number: Number) {
        let message = self.messages[number].message;
        let has_cause = self.slots.iter().any(|slot| may_refuse(&message, *slot) && message.route.may_reach(*slot));
        require!(has_cause, Confirm, "no queue had cause to refuse {message:?}");
        self.coverage.count("refused publish");
    }

    /// By `basic.ack` or `tx.commit-ok`.
    pub fn confirmed(&mut self, number: Number) {
        self.coverage.count("confirm");
        self.owe(number, true);
        self.owe_reply(number);
    }

    /// Its channel, which had no confirms, has closed in good order.
    pub fn taken_in(&mut self, number: Number) {
        self.owe(number, false);
    }

    fn owe(&mut self, number: Number, is_confirmed: bool) {
        self.note_taken(number);
        let message = self.messages[number].message;
        for &slot in &self.slots {
            let Some(queue) = self.queues[slot.0].certain_target(slot, &message) else { continue };
            let may_vanish = slot.may_drop() || (message.expiration.is_some() && !slot.dead_letters());
            // A dead letter is stored by its own delivery mode, even if it comes from a quorum queue.
            let is_converted = self.queues[slot.0].converted_since.is_some_and(|since| since <= number);
            let stays_stored =
                (is_stored(&message, slot) || is_converted) && (message.is_persistent || !slot.dead_letters());
            let survives = self.survival(is_confirmed && stays_stored);
            let copy = self.copies.entry((number, slot)).or_default();
            copy.queue = Some(queue).filter(|_| !message.is_held_by_exchange());
            copy.owed = (!may_vanish && (is_confirmed || !may_refuse(&message, slot))).then_some(survives);
        }
    }

    fn note_taken(&mut self, number: Number) {
        let published = &mut self.messages[number];
        published.taken_by = published.taken_by.min(self.clock.now);
    }

    fn survival(&self, is_stored: bool) -> Survives {
        match self.sync {
            _ if !is_stored => Survives::Nothing,
            SyncMode::Interval => Survives::Kill,
            SyncMode::Always => Survives::PowerCut,
        }
    }

    /// Every session had ended, and every journal was closed.
    pub fn stopped_cleanly(&mut self) {
        for copy in self.copies.values_mut() {
            copy.gone.iter_mut().for_each(|(survives, _)| *survives = Survives::PowerCut);
        }
        self.note_synced();
        self.has_stopped_cleanly = true;
    }

    /// Forgets the facts that do not outlast `end`.
    pub fn suffer(&mut self, end: Survives) {
        for (&(_, slot), copy) in &mut self.copies {
            let is_in_doubt = self.queues[slot.0].is_in_doubt(slot);
            copy.owed.take_if(|survives| *survives < end || is_in_doubt);
            // The source of a dead letter lets go of it later than its target takes it.
            copy.gone.take_if(|(survives, _)| *survives < end || is_in_doubt || copy.is_dead_lettered);
            copy.first_seen_in_run_at = None;
        }
        self.groups = Groups::default();
    }

    /// Recovery has synced all that it found.
    fn note_synced(&mut self) {
        for copy in self.copies.values_mut() {
            let facts = copy.owed.iter_mut().chain(copy.gone.as_mut().map(|(survives, _)| survives));
            facts.filter(|survives| **survives == Survives::Kill).for_each(|it| *it = Survives::PowerCut);
        }
    }

    /// Call it once every queue is drained.
    pub fn check_nothing_is_owed(&mut self) {
        for (&(number, slot), copy) in &self.copies {
            let is_owed =
                copy.owed.is_some() && !copy.is_waived && !self.queues[slot.0].may_lack(&self.messages[number].message);
            let is_duplicate = is_owed && self.is_duplicate(number, slot);
            require!(!is_owed || is_duplicate, Lost, "{slot:?} has lost {:?}", self.messages[number].message);
            self.coverage.count_if(is_duplicate, "duplicate");
        }
    }

    fn identify(&self, content: &Content<'_>) -> Message {
        match self.messages.get(content.number()) {
            Some(Published { message, is_in_no_queue: false, .. }) if message.is_same_as(content) => *message,
            _ => broken!(Invented, "nobody has sent {:?} with this body to a queue", content.properties),
        }
    }
}

/// A length limit does not apply to a message while it is delayed. Keys have a limit of their own.
fn may_refuse(message: &Message, slot: Slot) -> bool {
    let is_delayed = matches!(message.delay, Some(Delay::After(time) | Delay::InExchange(time)) if !time.is_zero());
    (slot.may_refuse() && !is_delayed) || (slot.deduplicates() && message.key.is_some())
}

fn is_stored(message: &Message, slot: Slot) -> bool {
    slot.is_durable && (message.is_persistent || slot.is_quorum())
}
