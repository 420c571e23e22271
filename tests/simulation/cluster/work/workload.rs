//! What clients do in a story that has the features.

use std::time::Duration;

use rand::{RngExt, seq::IteratorRandom};
use shardmq::internals::model::Timestamp;

use super::{
    attempts::Answer,
    features::any_timeout,
    flaws::WorkFlaw,
    job::{Due, Job},
};
use crate::{
    cluster::{queues::Queue, world::World},
    machine::Choose,
};

/// Due times are multiples of this many milliseconds, so that many are equal.
const DUE_STEP: u64 = 250;
/// These are in milliseconds.
const DELAYS_MAX: [u64; 4] = [30, 800, 5000, 25_000];
const REPUBLISHED_MAX: usize = 12;

impl World {
    pub fn act_as_worker(&mut self) {
        let Some(index) = self.choose_client() else { return };
        let first_new = self.ledger.next_number();
        match self.random.random_range(0..20) {
            0..5 => self.publish_jobs(index),
            5..8 => self.republish(index),
            8 | 9 if self.ledger.features.has_delayed_exchange => self.publish_to_exchange(index),
            _ if self.clients[index].consuming.is_none() && self.random.one_in(2) => {
                let (queue, prefetch) = (self.random.one_of(&Queue::WORKED), self.random.one_of(&[0, 1, 5]));
                let timeout = self.random.one_in(3).then(|| any_timeout(&mut self.random));
                self.clients[index].consume_with(queue, prefetch, self.random.one_in(5), timeout);
            }
            _ => self.work(),
        }
        self.note_stranded(index, first_new);
    }

    fn publish_jobs(&mut self, index: usize) {
        use Queue::*;
        let queue = self.random.one_of(&[None, Some(Work), Some(Work), Some(Classic), Some(Backlog), Some(Short)]);
        let count = self.random.one_of(&[1, 1, 1, 3, 3, 8, 24]);
        // Times in no order make a queue flush and merge its delay logs.
        let is_scattered = count > 8 || self.random.one_in(4);
        let (delay_max, groups) = (self.random.one_of(&DELAYS_MAX), self.random.one_of(&[1, 3, 8]));
        let mut due = self.random.one_in(2).then(|| self.any_due(delay_max));
        for _ in 0..count {
            if is_scattered {
                due = Some(self.any_due(delay_max));
            }
            let group = (!self.random.one_in(8)).then(|| self.random.random_range(0..groups));
            let key = self.random.one_in(2).then_some(self.ledger.next_number());
            let (size, is_urgent) = (self.random.one_of(&[0, 20, 20, 300, 1500]), self.random.one_in(8));
            self.clients[index].publish_job(queue, size, is_urgent, Job { due, group, key }, &mut self.ledger);
        }
    }

    /// Like a dead letter, such a message is sent again if the exchange loses its leader. So it goes to their queue.
    fn publish_to_exchange(&mut self, index: usize) {
        if self.clients[index].consuming.is_none() {
            // Only a consumer that is waiting can tell that a message is early.
            self.clients[index].consume(Queue::Dead, 0, false);
        }
        let delay_max = self.random.one_of(&DELAYS_MAX);
        for _ in 0..self.random.one_of(&[1, 3, 12]) {
            let due = Some(Due::InExchange(Duration::from_millis(self.random.random_range(1..=delay_max))));
            let (size, job) = (self.random.one_of(&[20, 1500]), Job { due, ..Job::default() });
            self.clients[index].publish_job(Some(Queue::Dead), size, false, job, &mut self.ledger);
        }
    }

    fn any_due(&mut self, delay_max: u64) -> Due {
        let delay = Duration::from_millis(self.random.random_range(1..=delay_max));
        if self.random.one_in(3) {
            return Due::After(delay);
        }
        let skew = self.random.one_of(&[Duration::ZERO, self.ledger.features.skew_max]);
        let Timestamp(time) = self.now + skew + delay;
        Due::At(Timestamp(time - time % DUE_STEP))
    }

    /// Sends again what has had no confirm, as a publisher does after a failover, and one message that may have had one.
    fn republish(&mut self, index: usize) {
        let latest = || self.ledger.duplicates.latest();
        let mut numbers =
            latest().filter(|it| !self.ledger.is_confirmed(*it)).sample(&mut self.random, REPUBLISHED_MAX);
        numbers.extend(latest().choose(&mut self.random));
        for number in numbers {
            let entry = self.ledger.entry(number);
            let (queue, size, job) = (entry.only_queue, entry.message.size, entry.job);
            self.clients[index].publish_job(queue, size, false, job, &mut self.ledger);
        }
    }

    /// One of the clients that hold any deliveries answers or extends some.
    fn work(&mut self) {
        let workers = self.clients.iter_mut().filter(|client| !client.is_ending && !client.held.is_empty());
        let Some(client) = workers.choose(&mut self.random) else { return };
        let (random, ledger) = (&mut self.random, &mut self.ledger);
        // Without an ack time-out, an extension would close the channel before the planted fault could show.
        let may_extend = ledger.features.flaw != Some(WorkFlaw::EndlessTimeout);
        for (tag, (queue, _)) in client.held.clone().into_iter().sample(random, 6) {
            match random.random_range(0..10) {
                0..3 if may_extend && ledger.attempts.is_extensible((client.id, tag)) => {
                    client.extend(tag, 2 * any_timeout(random), ledger);
                }
                3..5 => client.answer(tag, Answer::Return, ledger),
                5..7 => client.settle(tag, Some(true), ledger),
                _ => client.settle(tag, None, ledger),
            }
            // Its confirm shows that a retry is stored.
            if Queue::WORKED.contains(&queue) && random.one_in(8) {
                client.publish(Some(queue), 0, false, ledger);
            }
        }
    }
}
