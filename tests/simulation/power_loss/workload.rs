//! Chooses what happens next in a run: a client's request, a step of some thread, a fault, or time passing.

use std::time::Duration;

use rand::{RngExt, seq::IndexedRandom};
use shardmq::internals::{
    mail::{DelayedCall, Outcome, QueueCall},
    model::{Delay, Timestamp},
};

use super::{
    client::{Client, Unacked},
    message::{Number, Publish},
};
use crate::{
    Random,
    disk::{Health, SimulatedDisk, Volume},
    full_disk::any_full_volume,
    machine::Choose,
};

const QUEUES_MAX: usize = 5;

pub struct Workload<'a> {
    pub random: &'a mut Random,
    pub disk: &'a SimulatedDisk,
    pub next_number: &'a mut Number,
    pub has_faults: bool,
    /// If so, it uses due times, retries and de-duplication.
    pub has_work_queues: bool,
    /// If so, it deletes and moves messages by their ids.
    pub has_operator: bool,
}

impl<'a> Workload<'a> {
    /// It begins without faults.
    pub fn new(
        random: &'a mut Random,
        disk: &'a SimulatedDisk,
        next_number: &'a mut Number,
        has_work_queues: bool,
    ) -> Self {
        Self { random, disk, next_number, has_faults: false, has_work_queues, has_operator: false }
    }

    /// The volume of a broker with a reserve fills up now and then.
    pub fn step(&mut self, client: &mut Client<'_>) {
        if self.disk.spare_size() > 0 && self.random.one_in(50) {
            let is_full = !self.random.one_in(3);
            self.disk.set_volume(if is_full { any_full_volume(self.disk, self.random) } else { Volume::Unlimited });
        }
        self.step_on_same_volume(client);
    }

    pub fn step_on_same_volume(&mut self, client: &mut Client<'_>) {
        let shard = self.random.random_range(0..client.broker.shard_count());
        match self.random.random_range(0..100) {
            0..40 => self.request(client),
            40..55 => client.broker.write_journal(shard),
            55..72 => drop(client.broker.run_job(shard)),
            72..87 => client.broker.take_reports(shard),
            87..90 => client.broker.catch_up(),
            90..92 => client.commit_catalog(),
            92..94 if self.has_faults => {
                self.disk.set_health(self.random.one_of(&[Health::Good, Health::Good, Health::Full, Health::Flaky]));
            }
            _ => self.pass_time(client),
        }
        client.read_events();
    }

    fn pass_time(&mut self, client: &mut Client<'_>) {
        client.broker.now = client.broker.now + Duration::from_millis(self.random.one_of(&[1, 20, 120, 1100, 1100]));
        // A journal's thread may be slow to take an append, but it keeps its deadlines.
        (0..client.broker.shard_count()).for_each(|shard| client.broker.write_journal(shard));
        if !client.broker.has_failing_journal() {
            client.model.pass_time(client.broker.now);
        }
    }

    fn request(&mut self, client: &mut Client<'_>) {
        let Some(&queue) = client.queues.choose(self.random) else { return self.declare(client, true) };
        if self.has_operator && self.random.one_in(3) {
            return client.operator.act(queue, self.random, &mut client.broker, client.model);
        }
        match self.random.random_range(0..100) {
            0..4 if self.has_work_queues => {
                client.ask(queue, QueueCall::Delayed(DelayedCall::Browse { skip: 0, count: 60 }))
            }
            4..12 if self.has_work_queues => self.publish_with_keys(client, queue),
            12..14 if client.model.queue(queue).retries => retry_many(client, queue),
            0..36 => self.publish(client, queue),
            36..52 => {
                (0..self.random.random_range(1..12)).for_each(|_| client.ask(queue, QueueCall::Get { no_ack: false }))
            }
            52..58 => client.toggle_consumer(queue, self.random.one_of(&[1, 5, 30, 0])),
            58..88 => self.settle(client, queue),
            88..91 => client.ask(queue, QueueCall::Count),
            91..93 => client.purge(queue),
            93 => client.delete(queue),
            94 if self.random.one_in(2) => client.convert(queue),
            _ if client.queues.len() < QUEUES_MAX => {
                let is_durable = self.random.random_bool(0.8);
                self.declare(client, is_durable);
            }
            _ => {}
        }
    }

    fn declare(&mut self, client: &mut Client<'_>, is_durable: bool) {
        let [retries, deduplicates] = [(); 2].map(|()| self.has_work_queues && !self.random.one_in(3));
        client.declare(is_durable, retries, deduplicates);
    }

    fn publish(&mut self, client: &mut Client<'_>, queue: u64) {
        let fan_out = self.random.one_of(&[0.0, 0.0, 0.6]);
        let queues = client.queues.iter().copied().filter(|it| *it == queue || self.random.random_bool(fan_out));
        let queues = Vec::from_iter(queues);
        let messages = self.any_messages(client.broker.now);
        client.publish(&messages, &queues, self.random.random_bool(0.8));
    }

    /// Publishes new keys, and then repeats a few that the queue has taken.
    fn publish_with_keys(&mut self, client: &mut Client<'_>, queue: u64) {
        let mut messages = self.any_messages(client.broker.now);
        messages.iter_mut().for_each(|message| message.key = Some(message.number));
        client.publish(&messages, &[queue], self.random.random_bool(0.8));
        let taken = Vec::from_iter(client.model.queue(queue).keys.iter().flat_map(|keys| keys.all()));
        for message in self.any_messages(client.broker.now).into_iter().take(3) {
            client.read_events();
            let key = taken[taken.len().saturating_sub(self.random.one_of(&[3, 100]))..].choose(self.random).copied();
            client.publish(&[Publish { key, ..message }], &[queue], true);
        }
    }

    fn any_messages(&mut self, now: Timestamp) -> Vec<Publish> {
        let (first, persistence) = (*self.next_number, self.random.one_of(&[1.0, 1.0, 0.7, 0.0]));
        *self.next_number += self.random.one_of(&[1, 1, 3, 8, 20]);
        let spread = if self.has_work_queues { self.random.one_of(&[0, 0, 2000, 8000, 40_000, 40_000]) } else { 0 };
        let is_fixed = spread > 0 && self.random.one_in(4);
        let message = |number| {
            let delay = match spread {
                0 => None,
                _ if is_fixed => Some(Delay::For(Duration::from_millis(spread))),
                // Rounding makes many times equal, and a few past.
                _ => Some(Delay::Until(Timestamp((now.0 + self.random.random_range(0..spread)) / 400 * 400))),
            };
            Publish { delay, ..Publish::plain(number, self.random.random_bool(persistence)) }
        };
        (first..*self.next_number).map(message).collect()
    }

    fn settle(&mut self, client: &mut Client<'_>, queue: u64) {
        // Every other queue keeps its oldest delivery unacknowledged, which must pin nothing else.
        let oldest = client.unacked.iter().filter(|it| it.queue == queue).map(|it| it.number).min();
        let (kept, share) = (oldest.filter(|_| queue % 2 == 1), self.random.one_of(&[0.2, 0.7, 1.0]));
        let is_chosen =
            |it: &mut Unacked| it.queue == queue && Some(it.number) != kept && self.random.random_bool(share);
        let mut deliveries = Vec::from_iter(client.unacked.extract_if(.., is_chosen));
        if self.random.random_bool(0.3) {
            deliveries.reverse();
        }
        let outcomes = [Outcome::Acked, Outcome::Acked, Outcome::Rejected, Outcome::Requeued, Outcome::Unsent];
        client.settle(deliveries, self.random.one_of(&outcomes));
    }
}

/// Each retry gets a time of its own, so that the queue has more runs than it keeps in place.
fn retry_many(client: &mut Client<'_>, queue: u64) {
    for _ in 0..40 {
        client.ask(queue, QueueCall::Get { no_ack: false });
        client.broker.catch_up();
        client.read_events();
        let delivery = client.unacked.pop_if(|last| last.queue == queue);
        client.settle(Vec::from_iter(delivery), Outcome::Requeued);
        client.broker.now = client.broker.now + Duration::from_millis(1);
    }
    client.ask(queue, QueueCall::Delayed(DelayedCall::Browse { skip: 0, count: 200 }));
}
