//! The life of one data folder: runs that end in every way, each checked by the start of the next.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use shardmq::internals::{
    catalog::Catalog,
    mail::{Outcome, QueueCall},
    model::Timestamp,
    store::{self, Limits, SyncMode},
};
use shardmq_shards::Placement;

use super::{
    audit,
    broker::{Broker, Settings},
    client::Client,
    message::{Number, Publish},
    model::Model,
    workload::Workload,
};
use crate::{
    Random,
    coverage::Coverage,
    disk::{Health, IgnoredSync, SimulatedDisk, Volume},
    full_disk::{FREEING_TIME, any_full_volume, check_space_is_back},
};

const SHARDS_MAX: u16 = 4;
/// Three blocks hold an empty journal's header, its checkpoint and its last mark.
const EMPTY_JOURNAL_SIZE_MAX: usize = 3 * 4096;

pub struct Simulation {
    pub disk: SimulatedDisk,
    pub catalog: Catalog,
    pub coverage: Coverage,
    pub has_work_queues: bool,
    has_operator: bool,
    random: Random,
    model: Model,
    settings: Settings,
    now: Timestamp,
    next_number: Number,
    stopped_cleanly: bool,
}

impl Simulation {
    pub fn new(seed: u64, ignored: Option<IgnoredSync>) -> Self {
        let mut random = Random::seed_from_u64(seed);
        let memory_soft = 1 << random.random_range(11..16);
        let limits = Limits {
            memory_soft,
            memory_hard: 2 * memory_soft,
            page: 1 << random.random_range(10..13),
            segment_min: 1 << random.random_range(6..12),
            journal: 1 << random.random_range(13..16),
        };
        Self {
            disk: SimulatedDisk::new(random.random(), ignored),
            catalog: Catalog::new(Placement::new(1)),
            coverage: Coverage::default(),
            has_work_queues: false,
            has_operator: false,
            random,
            model: Model::default(),
            settings: Settings { run: 0, shard_count: 1, sync: SyncMode::Always, limits },
            now: Timestamp(1 << 40),
            next_number: 0,
            stopped_cleanly: false,
        }
    }

    /// Its runs with faults also delete and move messages by their ids.
    pub fn with_operator(seed: u64) -> Self {
        Self { has_operator: true, ..Self::new(seed, None) }
    }

    /// A run that ends in a clean stop, a kill or a power cut, at any disk operation from its start on.
    pub fn run_with_faults(&mut self) {
        let (steps, has_faults) = ([3, 30, 200, 400][self.random.random_range(0..4)], self.random.random_bool(0.3));
        if self.random.random_bool(0.15) {
            self.disk.halt_after(self.random.random_range(1..60));
        } else if has_faults && self.random.random_bool(0.2) {
            self.disk.set_health(Health::Flaky);
        }
        let last_operations = self.random.random_bool(0.7).then(|| self.random.random_range(1..40));
        self.run(steps, has_faults, last_operations);
        if self.disk.resume() {
            self.model.lose_page_cache();
        }
        if self.random.random_bool(0.6) {
            self.coverage.count("power cut");
            self.disk.cut_power();
            self.model.lose_page_cache();
        } else {
            self.coverage.count_if(!self.stopped_cleanly, "kill");
        }
    }

    pub fn run_and_stop(&mut self, steps: usize) {
        self.run(steps, false, None);
        assert!(self.stopped_cleanly);
    }

    /// The process dies once all that it has taken in is synced.
    pub fn run_and_kill(&mut self, steps: usize) {
        let broker = self.start().expect("the disk is healthy");
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        let mut workload = Workload::new(&mut self.random, &self.disk, &mut self.next_number, self.has_work_queues);
        for _ in 0..steps {
            workload.step(&mut client);
        }
        for _ in 0..3 {
            client.broker.now = client.broker.now + Duration::from_millis(100);
            client.broker.catch_up();
        }
        self.catalog = client.broker.catalog;
    }

    pub fn run_and_cut_power(&mut self, play: impl FnOnce(&mut Client<'_>, &SimulatedDisk)) {
        let broker = self.start().expect("the disk is healthy");
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        play(&mut client, &self.disk);
        self.coverage.add(client.broker.coverage);
        self.now = client.broker.now;
        self.catalog = client.broker.catalog;
        self.disk.resume();
        self.disk.cut_power();
        self.disk.set_volume(Volume::Unlimited);
        self.model.lose_page_cache();
    }

    /// Converts a queue that has transient messages in every kind of page. The power fails after this many operations.
    pub fn convert_and_cut_power(&mut self, operations: u64) {
        let broker = self.start().expect("the disk is healthy");
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        client.declare(true, false, false);
        let queue = client.queues[0];
        for persistence in [0.0, 0.5, 0.0, 0.5] {
            let first = self.next_number;
            self.next_number += self.settings.limits.memory_soft as u64 / 200;
            let messages =
                (first..self.next_number).map(|number| Publish::plain(number, self.random.random_bool(persistence)));
            client.publish(&Vec::from_iter(messages), &[queue], true);
            client.broker.catch_up();
        }
        client.toggle_consumer(queue, 3);
        client.broker.catch_up();
        client.read_events();
        client.convert(queue);
        self.disk.halt_after(operations);
        client.broker.catch_up();
        client.read_events();
        self.coverage.count_if(!client.broker.is_converting(queue), "finished conversion");
        self.coverage.add(client.broker.coverage);
        self.catalog = client.broker.catalog;
        self.disk.resume();
        self.disk.cut_power();
        self.model.lose_page_cache();
    }

    /// Fills the volume in the middle of a run, and then empties every queue. That must be answered, free the space and
    /// survive a power cut.
    pub fn purge_on_full_volume(&mut self) {
        self.disk.set_volume(Volume::Unlimited);
        let broker = self.start().expect("the disk is healthy");
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        let mut workload = Workload::new(&mut self.random, &self.disk, &mut self.next_number, self.has_work_queues);
        for step in 0..200 {
            if step == 150 {
                self.disk.set_volume(any_full_volume(&self.disk, workload.random));
            }
            workload.step_on_same_volume(&mut client);
        }
        client.cancel_consumers();
        client.wait(FREEING_TIME);
        let deliveries = std::mem::take(&mut client.unacked);
        client.settle(deliveries, Outcome::Acked);
        for queue in client.queues.clone() {
            client.purge(queue);
        }
        client.wait(FREEING_TIME);
        assert!(!client.has_unanswered_purge(), "a purge gets no answer");
        check_space_is_back(&self.disk, client.broker.shard_count());
        self.coverage.add(client.broker.coverage);
        self.now = client.broker.now;
        self.catalog = client.broker.catalog;
        self.disk.cut_power();
        self.disk.set_volume(Volume::Unlimited);
        self.model.lose_page_cache();
    }

    /// Takes and acknowledges everything, after which the broker must hold nothing and go to sleep.
    pub fn drain(&mut self) {
        let broker = self.start().expect("the disk is healthy");
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        for queue in client.queues.clone() {
            client.toggle_consumer(queue, 0);
        }
        for turn in 0.. {
            assert!(turn < 10_000, "the broker never goes to sleep");
            client.broker.catch_up();
            client.read_events();
            if client.unacked.is_empty() {
                let Some(deadline) = client.broker.deadline() else { break };
                client.broker.now = client.broker.now.max(deadline);
            }
            let deliveries = std::mem::take(&mut client.unacked);
            client.settle(deliveries, Outcome::Acked);
        }
        for queue in client.queues.clone() {
            client.ask(queue, QueueCall::Count);
            assert_eq!(client.model.queue(queue).ready().next(), None, "the consumer got everything");
        }
        assert_eq!(client.broker.resident(), 0);
        self.coverage.add(std::mem::take(&mut client.broker.coverage));
        self.now = client.broker.now;
        client.broker.stop().unwrap();
        let mut sizes = self.disk.sizes();
        sizes.retain(|path, size| !(path.starts_with("reserve/") || (path.starts_with("windows/") && *size == 0)));
        // A checkpoint also has the end of each internal log.
        let size_max = EMPTY_JOURNAL_SIZE_MAX + if self.has_work_queues { 4096 } else { 0 };
        let is_small = |(path, size): (&String, &usize)| !path.ends_with(".segment") && *size <= size_max;
        assert!(sizes.len() <= usize::from(self.settings.shard_count) + 2 && sizes.iter().all(is_small), "{sizes:?}");
        self.model.stop_cleanly();
        self.model.restart(&audit::contents(&self.disk, &self.catalog).unwrap(), &Default::default(), true, self.now);
    }

    fn run(&mut self, steps: usize, has_faults: bool, last_operations: Option<u64>) {
        let Some(broker) = self.start() else { return };
        let mut client = Client::new(broker, &mut self.model, self.settings.sync);
        let mut workload = Workload::new(&mut self.random, &self.disk, &mut self.next_number, self.has_work_queues);
        workload.has_faults = has_faults;
        workload.has_operator = self.has_operator;
        let mut work = |steps| {
            for _ in 0..steps {
                if self.disk.has_halted() {
                    break;
                }
                workload.step(&mut client);
            }
        };
        work(steps);
        if let Some(operations) = last_operations.filter(|_| !self.disk.has_halted()) {
            // Some of these fall into the stop.
            self.disk.halt_after(operations);
            work(60);
        }
        let mut broker = client.broker;
        self.catalog = broker.catalog.clone();
        self.now = broker.now;
        self.coverage.add(std::mem::take(&mut broker.coverage));
        if !self.disk.has_halted() && broker.stop().is_ok() {
            self.coverage.count("clean stop");
            self.model.stop_cleanly();
            self.stopped_cleanly = true;
        }
    }

    /// None if recovery was cut short.
    fn start(&mut self) -> Option<Broker> {
        let findings = store::check(&self.disk.copy()).unwrap();
        assert!(findings.damaged.is_empty(), "a crash has damaged {}", findings.damaged[0].path);
        assert!(findings.missing.is_empty(), "a crash has lost {:?}", findings.missing);
        self.coverage.count_if(!findings.torn_tails.is_empty(), "torn tail");
        let found = audit::contents(&self.disk, &self.catalog).expect("a crash does no damage");
        let known = audit::known_keys(&self.disk, &self.catalog, self.model.keys(), self.now);
        self.coverage.count_if(known.values().any(|keys| !keys.is_empty()), "key that outlived a run");

        self.settings.run = self.random.random();
        self.settings.shard_count =
            (self.settings.shard_count + self.random.random_range(0..SHARDS_MAX - 1)) % SHARDS_MAX + 1;
        self.settings.sync = if self.random.random_bool(0.7) { SyncMode::Always } else { SyncMode::Interval };
        trace!("a run starts at {:?}, and finds {found:?} and the keys {known:?}", self.now);
        let was_clean = std::mem::take(&mut self.stopped_cleanly);
        let started = Broker::start(&self.disk, &self.catalog, self.settings, self.now);
        match &started {
            Ok(_) => self.model.restart(&found, &known, was_clean, self.now),
            Err(error) => assert!(!error.is_damage(), "{error}"),
        }
        self.coverage.count_if(self.disk.has_halted(), "halt in recovery");
        started.ok()
    }
}
