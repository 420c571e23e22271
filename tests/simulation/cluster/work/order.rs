//! The order in which the backlog, and each ordered group, must give its messages.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    attempts::{AttemptId, Delivery},
    stability::Period,
};
use crate::{
    cluster::{ledger::Ledger, queues::Queue},
    message::Number,
};

/// These messages have had their first deliveries. Each comes after its publisher.
#[derive(Default)]
pub struct Sequence(BTreeSet<(usize, Number)>);

#[derive(Default)]
pub struct Groups(BTreeMap<(Queue, u8), Group>);

#[derive(Default)]
struct Group {
    sequence: Sequence,
    /// These are in the order of their first deliveries.
    messages: Vec<Number>,
    /// The last delivery was of the message at this index.
    last: Option<(usize, AttemptId, Option<Period>)>,
}

impl Sequence {
    pub fn add(&mut self, number: Number, ledger: &Ledger) {
        let entry = ledger.entry(number);
        for &(_, later) in self.0.range((entry.publisher, number)..(entry.publisher + 1, 0)) {
            let job = ledger.entry(later).job;
            let may_overtake = job.may_overtake(entry.job, ledger.features.skew_max);
            require!(may_overtake || job.due.is_none(), Order, "{job:?} of message {later} is ahead of {number}");
            require!(may_overtake, Order, "message {number} comes after {later}");
        }
        self.0.insert((entry.publisher, number));
    }
}

impl Groups {
    /// Returns whether the group has had an earlier message.
    pub fn deliver(&mut self, Delivery { id, queue, number, .. }: Delivery, ledger: &Ledger) -> bool {
        let Some(name) = ledger.entry(number).job.group.filter(|_| ledger.features.of(queue).is_grouped) else {
            return false;
        };
        let group = self.0.entry((queue, name)).or_default();
        let index = group.messages.iter().position(|it| *it == number).unwrap_or(group.messages.len());
        // No leader, however stale, may go on before a settlement is committed.
        if index == group.messages.len() {
            for &earlier in &group.messages {
                let is_out_of_the_way = ledger.is_settled(queue, earlier) || ledger.may_be_lost(queue, earlier);
                require!(is_out_of_the_way, Group, "group {name} gives message {number} while {earlier} is unsettled");
            }
            group.sequence.add(number, ledger);
            group.messages.push(number);
        }
        if let Some((last, attempt, period)) = group.last.replace((index, id, ledger.stability.period()))
            && ledger.stability.is_still(period)
            && index != last
        {
            let earlier = group.messages[last];
            require!(index > last, Group, "group {name} goes back from message {earlier} to {number} under one leader");
            let is_settled = ledger.attempts.is_settled(attempt);
            require!(is_settled, Group, "group {name} gives message {number} while {earlier} is unsettled");
        }
        index > 0
    }
}
