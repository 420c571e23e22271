//! What has become of each message, as clients have seen it.

use std::collections::BTreeMap;

use super::queues::Queue;
use crate::{
    coverage::Coverage,
    message::{Content, Message, Number, Route},
    topology::DEAD,
};

#[derive(Default)]
pub struct Ledger {
    pub coverage: Coverage,
    /// Its node has lost its disk, or has been removed.
    pub is_classic_queue_lost: bool,
    /// A disk has refused a write, so a node that restarts may mark every message.
    pub may_lack_windows: bool,
    entries: Vec<Entry>,
    /// A node has ended while the classic queue did not store the transient messages before this one.
    transient_owed_from: Number,
    /// For each publisher, the last of its messages to come out of the backlog.
    backlog_order: BTreeMap<usize, Number>,
}

struct Entry {
    message: Message,
    publisher: usize,
    is_confirmed: bool,
    copies: BTreeMap<Queue, Copy>,
}

#[derive(Default)]
struct Copy {
    deliveries: u32,
    has_come_unmarked: bool,
    is_acknowledged: bool,
    is_rejected: bool,
}

impl Ledger {
    pub fn publish(&mut self, publisher: usize, queues: &[Queue], size: usize, priority: Option<u8>) -> Message {
        // The route is the client's business here.
        let is_persistent = queues != [Queue::Classic] || self.entries.len().is_multiple_of(2);
        let message =
            Message { priority, is_persistent, ..Message::persistent(self.entries.len(), Route::To(DEAD), size) };
        let copies = queues.iter().map(|queue| (*queue, Copy::default())).collect();
        self.entries.push(Entry { message, publisher, is_confirmed: false, copies });
        message
    }

    pub fn is_replicated(&self, number: Number) -> bool {
        self.entries[number].copies.keys().any(|queue| queue.is_replicated() && *queue != Queue::Passing)
    }

    pub fn is_confirmed(&self, number: Number) -> bool {
        self.entries[number].is_confirmed
    }

    pub fn excuse_transient_messages(&mut self) {
        self.transient_owed_from = self.entries.len();
    }

    pub fn confirm(&mut self, number: Number) {
        self.coverage.count("confirm");
        self.entries[number].is_confirmed = true;
    }

    pub fn deliver(&mut self, queue: Queue, content: &Content<'_>, redelivered: bool, may_be_late: bool) -> Number {
        let number = content.number();
        let Some(entry) = self.entries.get_mut(number).filter(|entry| entry.message.is_same_as(content)) else {
            broken!(Invented, "{queue:?} has delivered a message that nobody sent, as number {number}")
        };
        if queue == Queue::Dead {
            let is_rejected = entry.copies.get(&Queue::Work).is_some_and(|copy| copy.is_rejected);
            require!(is_rejected, Invented, "message {number} is a dead letter, and nobody rejected it");
            self.coverage.count("dead letter");
            entry.copies.entry(queue).or_default();
        }
        let Some(copy) = entry.copies.get_mut(&queue) else { broken!(Invented, "message {number} is in {queue:?}") };
        copy.deliveries += 1;
        self.coverage.count_if(copy.deliveries > 1, "redelivery");
        let is_overtaken_first = may_be_late && !copy.has_come_unmarked;
        copy.has_come_unmarked |= !redelivered;
        // A dead letter is sent again if its source loses its leader.
        let may_repeat = queue == Queue::Dead || ((redelivered || is_overtaken_first) && queue != Queue::Backlog);
        require!(copy.deliveries == 1 || may_repeat, Duplicated, "{queue:?} has message {number} twice");
        if queue == Queue::Backlog {
            require!(!redelivered || self.may_lack_windows, Marked, "nobody has had message {number} of the backlog");
            self.coverage.count_if(!self.may_lack_windows, "backlog that must come unmarked");
            let earlier = self.backlog_order.insert(entry.publisher, number);
            require!(earlier < Some(number), Order, "message {number} comes after {earlier:?}");
        }
        number
    }

    /// The messages that have never come without the mark.
    pub fn marked_only(&self, queue: Queue) -> usize {
        let copies = self.entries.iter().filter_map(|entry| entry.copies.get(&queue));
        copies.filter(|copy| copy.deliveries > 0 && !copy.has_come_unmarked).count()
    }

    pub fn settle(&mut self, queue: Queue, number: Number, is_rejected: bool) {
        let copy = self.entries[number].copies.get_mut(&queue).expect("it was delivered");
        *if is_rejected { &mut copy.is_rejected } else { &mut copy.is_acknowledged } = true;
    }

    /// Once every queue is drained.
    pub fn check_nothing_is_lost(&self) {
        for Entry { message, copies, .. } in self.entries.iter().filter(|entry| entry.is_confirmed) {
            let is_acknowledged = |queue| copies.get(&queue).is_some_and(|copy| copy.is_acknowledged);
            if !message.is_persistent && message.number < self.transient_owed_from {
                continue;
            }
            for &queue in copies.keys() {
                let is_excused = queue == Queue::Passing || (queue == Queue::Classic && self.is_classic_queue_lost);
                let has_arrived = is_acknowledged(queue) || (queue == Queue::Work && is_acknowledged(Queue::Dead));
                require!(has_arrived || is_excused, Lost, "message {} is not in {queue:?}", message.number);
            }
        }
    }
}
