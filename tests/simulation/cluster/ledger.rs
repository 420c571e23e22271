//! What has become of each message, as clients have seen it.

use std::{collections::BTreeMap, mem, ops::Range};

use shardmq::internals::model::Timestamp;

use super::{
    queues::Queue,
    work::{Answer, AttemptId, Attempts, Delivery, Duplicates, Features, Groups, Job, Sequence, Stability},
};
use crate::{
    coverage::Coverage,
    message::{Content, Message, Number, Route},
    topology::DEAD,
};

#[derive(Default)]
pub struct Ledger {
    pub coverage: Coverage,
    /// This is the world's time.
    pub now: Timestamp,
    pub features: Features,
    pub stability: Stability,
    pub attempts: Attempts,
    pub duplicates: Duplicates,
    pub deliveries: u64,
    /// Its node has lost its disk, or has been removed.
    pub is_classic_queue_lost: bool,
    /// A disk has refused a write, so a node that restarts may mark every message.
    pub may_lack_windows: bool,
    entries: Vec<Entry>,
    /// A node has ended while the classic queue did not store the transient messages before this one.
    transient_owed_from: Number,
    backlog_order: Sequence,
    groups: Groups,
}

pub struct Entry {
    pub message: Message,
    pub publisher: usize,
    /// Without one, it has gone to `amq.fanout`.
    pub only_queue: Option<Queue>,
    pub job: Job,
    sent_at: Timestamp,
    confirmed_at: Option<Timestamp>,
    copies: BTreeMap<Queue, Copy>,
}

#[derive(Default)]
struct Copy {
    deliveries: u32,
    first_delivered_at: Option<Timestamp>,
    has_come_unmarked: bool,
    is_acknowledged: bool,
    is_rejected: bool,
}

impl Ledger {
    pub fn publish(
        &mut self,
        publisher: usize,
        only_queue: Option<Queue>,
        size: usize,
        priority: Option<u8>,
        job: Job,
    ) -> Message {
        let number = self.next_number();
        // A message that is sent again is as persistent as the first.
        let is_persistent = only_queue != Some(Queue::Classic) || job.key.unwrap_or(number).is_multiple_of(2);
        // The route is the client's business here.
        let message = Message { priority, is_persistent, ..Message::persistent(number, Route::To(DEAD), size) };
        let queues = only_queue.as_ref().map_or(&Queue::FANNED[..], std::slice::from_ref);
        let copies = queues.iter().map(|queue| (*queue, Copy::default())).collect();
        self.entries.push(Entry { message, publisher, only_queue, job, sent_at: self.now, confirmed_at: None, copies });
        if let Some(key) = job.key {
            self.duplicates.add(key, number);
        }
        message
    }

    pub fn next_number(&self) -> Number {
        self.entries.len()
    }

    pub fn entry(&self, number: Number) -> &Entry {
        &self.entries[number]
    }

    pub fn is_replicated(&self, number: Number) -> bool {
        self.entries[number].copies.keys().any(|queue| queue.is_replicated() && *queue != Queue::Passing)
    }

    pub fn is_confirmed(&self, number: Number) -> bool {
        self.entries[number].confirmed_at.is_some()
    }

    pub fn is_delivered(&self, queue: Queue, number: Number) -> bool {
        self.entries[number].copies[&queue].deliveries > 0
    }

    /// Whether a client has acknowledged or dead-lettered it, perhaps too late.
    pub fn is_settled(&self, queue: Queue, number: Number) -> bool {
        let copy = &self.entries[number].copies[&queue];
        copy.is_acknowledged || copy.is_rejected
    }

    /// Whether the queue may have lost the message after it delivered it. A classic queue delivers before its sync.
    pub fn may_be_lost(&self, queue: Queue, number: Number) -> bool {
        self.is_excused(queue, number) || (queue == Queue::Classic && !self.is_confirmed(number))
    }

    /// A message with a key is delivered only after its sync, unless the disk takes no writes.
    pub fn may_lose_key(&self, queue: Queue, number: Number) -> bool {
        self.is_excused(queue, number) || (self.may_lack_windows && self.may_be_lost(queue, number))
    }

    /// If the queue has taken the message, it has done so within this time.
    pub fn time_of_intake(&self, queue: Queue, number: Number) -> Range<Timestamp> {
        let entry = &self.entries[number];
        let proofs = [entry.confirmed_at, entry.copies[&queue].first_delivered_at];
        entry.sent_at..proofs.into_iter().flatten().fold(self.now, Timestamp::min)
    }

    pub fn excuse_transient_messages(&mut self) {
        self.transient_owed_from = self.entries.len();
    }

    pub fn confirm(&mut self, number: Number) {
        self.coverage.count("confirm");
        self.entries[number].confirmed_at = Some(self.now);
    }

    /// Call it for a confirm, once it is known whether the step that made it has ended a period.
    pub fn note_stored(&mut self, number: Number) {
        let entry = &self.entries[number];
        for &queue in entry.copies.keys().filter(|_| entry.message.is_persistent) {
            self.attempts.note_stored(entry.publisher, queue, number, &self.stability);
        }
    }

    pub fn deliver(&mut self, queue: Queue, content: &Content<'_>, redelivered: bool, may_be_late: bool) -> Number {
        let number = content.number();
        let Some(entry) = self.entries.get_mut(number).filter(|entry| entry.message.is_same_as(content)) else {
            broken!(Invented, "{queue:?} has delivered a message that nobody sent, as number {number}")
        };
        let is_dead_letter = queue == Queue::Dead && !entry.job.is_for_exchange();
        if is_dead_letter {
            let is_rejected = entry.copies.get(&Queue::Work).is_some_and(|copy| copy.is_rejected);
            require!(is_rejected, Invented, "message {number} is a dead letter, and nobody rejected it");
            self.coverage.count("dead letter");
            entry.copies.entry(queue).or_default();
        }
        let Some(copy) = entry.copies.get_mut(&queue) else { broken!(Invented, "message {number} is in {queue:?}") };
        copy.deliveries += 1;
        copy.first_delivered_at.get_or_insert(self.now);
        self.deliveries += 1;
        self.coverage.count_if(copy.deliveries > 1, "redelivery");
        let is_overtaken_first = may_be_late && !copy.has_come_unmarked;
        copy.has_come_unmarked |= !redelivered;
        // A dead letter is sent again if its source loses its leader.
        let may_repeat = queue == Queue::Dead || ((redelivered || is_overtaken_first) && queue != Queue::Backlog);
        require!(copy.deliveries == 1 || may_repeat, Duplicated, "{queue:?} has message {number} twice");
        if copy.deliveries == 1 && !is_dead_letter {
            self.check_job(queue, number);
        }
        if queue == Queue::Backlog {
            require!(!redelivered || self.may_lack_windows, Marked, "nobody has had message {number} of the backlog");
            self.coverage.count_if(!self.may_lack_windows, "backlog that must come unmarked");
            let mut order = mem::take(&mut self.backlog_order);
            order.add(number, self);
            self.backlog_order = order;
        }
        number
    }

    /// Call it at the message's first delivery.
    fn check_job(&mut self, queue: Queue, number: Number) {
        let Entry { job, sent_at, .. } = self.entries[number];
        let due = job.due_time(sent_at);
        require!(self.now + self.features.skew_max >= due, Early, "message {number} is not due before {due:?}");
        self.coverage.count_if(due > sent_at, "delayed message");
        self.coverage.count_if(job.is_for_exchange(), "held by an exchange");
        let has_outlived_a_leader = self.stability.has_lost_leader_within(queue, sent_at..due);
        self.coverage.count_if(has_outlived_a_leader, "delayed message outlived a leader");
        let is_stored_again = self.duplicates.check_first_delivery(queue, number, self);
        self.coverage.count_if(is_stored_again, "key forgotten");
    }

    /// Call it for a delivery, once it is known whether the step that made it has ended a period or a client.
    pub fn check_attempt(&mut self, delivery: Delivery) {
        if !self.features.are_used || !Queue::WORKED.contains(&delivery.queue) {
            return;
        }
        let mut groups = mem::take(&mut self.groups);
        let has_gone_on = groups.deliver(delivery, self);
        self.groups = groups;
        self.coverage.count_if(has_gone_on, "group went on");
        self.attempts.deliver(delivery, self.now, &self.features, &self.stability, &mut self.coverage);
    }

    /// The messages that have never come without the mark.
    pub fn marked_only(&self, queue: Queue) -> usize {
        let copies = self.entries.iter().filter_map(|entry| entry.copies.get(&queue));
        copies.filter(|copy| copy.deliveries > 0 && !copy.has_come_unmarked).count()
    }

    pub fn settle(&mut self, id: AttemptId, queue: Queue, number: Number, answer: Answer) {
        if !self.attempts.answer(id, answer, self.entries.len(), self.now) {
            return self.coverage.count("answer after a time-out");
        }
        let copy = self.entries[number].copies.get_mut(&queue).expect("it was delivered");
        copy.is_acknowledged |= answer == Answer::Ack;
        copy.is_rejected |= answer == Answer::DeadLetter;
    }

    /// Once every queue is drained.
    pub fn check_nothing_is_lost(&mut self) {
        for (number, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.confirmed_at.is_some()) {
            for &queue in entry.copies.keys() {
                if self.has_arrived(queue, number) || self.is_excused(queue, number) {
                    continue;
                }
                let mut originals = self.duplicates.originals(queue, number, self).into_iter();
                let original = originals.find(|it| self.has_arrived(queue, *it) && !self.is_delivered(queue, number));
                let Some(original) = original else { broken!(Lost, "message {number} is not in {queue:?}") };
                let Entry { sent_at, confirmed_at, .. } = self.entries[original];
                let has_failed_over = self.stability.has_lost_leader_within(queue, sent_at..entry.sent_at);
                self.coverage.count_if(has_failed_over, "duplicate dropped after a change of leader");
                self.coverage.count_if(confirmed_at.is_none(), "duplicate of an unconfirmed publish");
            }
        }
    }

    fn has_arrived(&self, queue: Queue, number: Number) -> bool {
        let is_acknowledged = |queue| self.entries[number].copies.get(&queue).is_some_and(|copy| copy.is_acknowledged);
        is_acknowledged(queue) || (queue == Queue::Work && is_acknowledged(Queue::Dead))
    }

    /// Whether the queue may have lost the message even after its confirm.
    fn is_excused(&self, queue: Queue, number: Number) -> bool {
        let is_lost_transient = !self.entries[number].message.is_persistent && number < self.transient_owed_from;
        is_lost_transient || queue == Queue::Passing || (queue == Queue::Classic && self.is_classic_queue_lost)
    }
}
