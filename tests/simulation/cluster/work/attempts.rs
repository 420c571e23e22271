//! Each delivery from a queue that workers share, and the first moment at which its message may come again.

use std::{collections::BTreeMap, time::Duration};

use shardmq::internals::model::Timestamp;

use super::{
    features::{Features, Rules},
    stability::{Period, Stability},
};
use crate::{cluster::queues::Queue, coverage::Coverage, message::Number};

/// This is a client's id and its delivery tag.
pub type AttemptId = (usize, u64);

#[derive(Default)]
pub struct Attempts {
    all: BTreeMap<AttemptId, Attempt>,
    latest: BTreeMap<(Queue, Number), AttemptId>,
    /// From these times on, the broker may have taken back all that a client holds.
    ended: BTreeMap<usize, Timestamp>,
    /// Each of these returns is stored once its client has a confirm for this message or a later one.
    unstored: Vec<(AttemptId, Number)>,
    /// A stored retry holds its message until this time, whoever leads.
    stored_waits: BTreeMap<(Queue, Number), Timestamp>,
}

/// This is what a client sees of one delivery.
#[derive(Debug, Clone, Copy)]
pub struct Delivery {
    pub id: AttemptId,
    pub queue: Queue,
    pub number: Number,
    pub redelivered: bool,
    /// This is `x-delivery-count`.
    pub returns: u32,
    /// A `basic.get` has none.
    pub subscription: Option<Subscription>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Subscription {
    /// It tells a client's subscriptions apart.
    pub serial: usize,
    /// Zero means no limit. `None` means that the channel has a global one.
    pub prefetch: Option<u16>,
    pub ack_timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Answer {
    Ack,
    DeadLetter,
    /// This is `basic.reject` with `requeue`.
    Fail,
    /// This is `basic.nack` with `requeue`.
    Return,
}

struct Attempt {
    delivery: Delivery,
    rules: Rules,
    period: Option<Period>,
    /// It does not time out before this.
    deadline: Timestamp,
    extension: Option<Extension>,
    answer: Option<(Answer, Timestamp)>,
    /// Its message has been delivered again in the same period, so its queue is known to have taken it back.
    is_void: bool,
}

/// The client has had no confirm for this yet.
#[derive(Clone, Copy)]
struct Extension {
    deadline: Timestamp,
    is_too_late: bool,
}

impl Attempts {
    pub fn deliver(
        &mut self,
        delivery: Delivery,
        now: Timestamp,
        features: &Features,
        stability: &Stability,
        coverage: &mut Coverage,
    ) {
        let Delivery { id, queue, number, .. } = delivery;
        if let Some(due) = self.stored_waits.remove(&(queue, number)) {
            require!(now + features.skew_max >= due, Early, "the stored retry of message {number} is due at {due:?}");
            let earlier = &self.all[&self.latest[&(queue, number)]];
            coverage.count_if(!stability.is_still(earlier.period), "retry outlived a disturbance");
        }
        if let Some(earlier) = self.latest.insert((queue, number), id)
            && let Some(attempt) = self.all.get_mut(&earlier).filter(|it| stability.is_still(it.period))
        {
            attempt.check_repeat(&delivery, self.ended.get(&earlier.0).copied(), now, coverage);
        }
        let (rules, period) = (features.of(queue), stability.period());
        let timeout = delivery.subscription.map_or(rules.ack_timeout, |it| it.ack_timeout);
        let deadline = timeout.map_or(Timestamp::NEVER, |timeout| now + timeout);
        self.all
            .insert(id, Attempt { delivery, rules, period, deadline, extension: None, answer: None, is_void: false });

        if let Some(Subscription { prefetch: Some(prefetch @ 1..), .. }) = delivery.subscription {
            let held = self.held_by(id.0).filter(|it| stability.is_still(it.period));
            let count = held.filter(|it| it.delivery.subscription == delivery.subscription).count();
            require!(count <= prefetch.into(), Prefetch, "client {} holds {count} deliveries, of {prefetch}", id.0);
        }
    }

    /// Returns whether the answer may have any effect. `next` is the number of the next message that anybody publishes.
    pub fn answer(&mut self, id: AttemptId, answer: Answer, next: Number, now: Timestamp) -> bool {
        let Some(attempt) = self.all.get_mut(&id) else { return true };
        attempt.answer = Some((answer, now));
        if matches!(answer, Answer::Fail | Answer::Return) && attempt.rules.retry.is_some() && !attempt.is_void {
            self.unstored.push((id, next));
        }
        !attempt.is_void
    }

    /// The queue has stored the client's message `number`, and so all that the client has told it before.
    pub fn note_stored(&mut self, client: usize, queue: Queue, number: Number, stability: &Stability) {
        let is_stored = |(id, next): &mut (AttemptId, Number)| {
            id.0 == client && *next <= number && self.all[id].delivery.queue == queue
        };
        for (id, _) in self.unstored.extract_if(.., is_stored) {
            let (attempt, message) = (&self.all[&id], (queue, self.all[&id].delivery.number));
            if stability.is_still(attempt.period) && self.latest[&message] == id {
                self.stored_waits.insert(message, attempt.first_repeat(self.ended.get(&client).copied()));
            }
        }
    }

    pub fn note_client(&mut self, client: usize, may_be_ending: bool, now: Timestamp) {
        if may_be_ending {
            self.ended.entry(client).or_insert(now);
        } else {
            self.ended.remove(&client);
        }
    }

    /// A delivery without an ack time-out would get a consumer time-out, which closes its channel.
    pub fn is_extensible(&self, id: AttemptId) -> bool {
        self.has_deadline(id) && self.all[&id].extension.is_none()
    }

    pub fn has_deadline(&self, id: AttemptId) -> bool {
        self.all.get(&id).is_some_and(|attempt| attempt.deadline != Timestamp::NEVER)
    }

    pub fn extend(&mut self, id: AttemptId, deadline: Timestamp) {
        let attempt = self.all.get_mut(&id).expect("it is extensible");
        attempt.extension = Some(Extension { deadline, is_too_late: attempt.is_void });
    }

    pub fn confirm_extension(&mut self, id: AttemptId, is_acked: bool, now: Timestamp, coverage: &mut Coverage) {
        let attempt = self.all.get_mut(&id).expect("it was extended");
        let extension = attempt.extension.take().expect("it was extended");
        let number = attempt.delivery.number;
        if is_acked {
            require!(!extension.is_too_late, Confirm, "message {number} is extended after its time-out");
            attempt.deadline = extension.deadline;
        } else {
            let deadline = attempt.deadline.min(extension.deadline);
            require!(now >= deadline, Confirm, "message {number} cannot be extended before {deadline:?}");
            attempt.deadline = deadline;
        }
        coverage.count(if is_acked { "deadline extended" } else { "extension too late" });
    }

    /// Whether the client has acknowledged or dead-lettered it.
    pub fn is_settled(&self, id: AttemptId) -> bool {
        matches!(self.all[&id].answer, Some((Answer::Ack | Answer::DeadLetter, _)))
    }

    fn held_by(&self, client: usize) -> impl Iterator<Item = &Attempt> {
        self.all.range((client, 0)..(client + 1, 0)).map(|(_, attempt)| attempt).filter(|it| it.answer.is_none())
    }
}

impl Attempt {
    /// Its message has come `again` in the same period. `ended` is when its client may have begun to end.
    fn check_repeat(&mut self, again: &Delivery, ended: Option<Timestamp>, now: Timestamp, coverage: &mut Coverage) {
        let (Delivery { queue, number, returns, .. }, due) = (self.delivery, self.first_repeat(ended));
        require!(due != Timestamp::NEVER, Duplicated, "{queue:?} repeats message {number}, which nobody gave back");
        if self.answer.is_none() && ended.is_none() {
            require!(now >= due, Early, "the time-out of message {number} lets it come again at {due:?}");
            coverage.count("ack time-out");
        }
        require!(now >= due, Early, "the retry of message {number} is due at {due:?}");
        require!(again.redelivered, Marked, "message {number} has come back unmarked");
        if self.rules.retry.is_some() {
            require!(again.returns > returns, Marked, "message {number} has come back more than {returns} times");
            coverage.count("retry");
        }
        self.is_void = true;
    }

    /// Any of these may have returned the message: the time-out, the client's end, or its answer.
    fn first_repeat(&self, ended: Option<Timestamp>) -> Timestamp {
        let wait = |has_failed| self.rules.wait(has_failed, self.delivery.returns + 1);
        let failures = [Some(self.deadline), self.extension.map(|it| it.deadline), ended];
        let by_answer = match self.answer {
            Some((answer @ (Answer::Fail | Answer::Return), time)) => time + wait(answer == Answer::Fail),
            _ => Timestamp::NEVER,
        };
        failures.into_iter().flatten().map(|time| time + wait(true)).fold(by_answer, Timestamp::min)
    }
}
