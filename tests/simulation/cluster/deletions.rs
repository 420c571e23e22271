//! Queues that go only under a condition: by a deletion with `if-empty` or `if-unused`, or by `x-expires`.
//!
//! Each has a name of its own and is declared once, so whether it still exists at the end says what has happened.

use std::{collections::BTreeSet, time::Duration};

use rand::{RngExt, seq::IteratorRandom};
use shardmq::internals::{
    amqp::{TableBuf, Value, method::*},
    catalog::{ClusterChange, DEFAULT_VHOST},
    model::NodeId,
};

use super::{network::pair, probe::Probe, regressions::three_nodes, story::Flaw, world::World};
use crate::{disk::Health, machine::Choose, message::Number, topology::short};

const TRIALS_MAX: usize = 6;

#[derive(Default)]
pub struct Deletions {
    trials: Vec<Trial>,
    published: Number,
    flaw: Option<Flaw>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Condition {
    IfEmpty,
    IfUnused,
    Expires(i32),
}

struct Trial {
    name: String,
    condition: Condition,
    is_quorum: bool,
    declarer: Probe,
    publishers: Vec<Probe>,
    deleters: Vec<Probe>,
    /// A consumer counts until its own node is in trouble, which may keep it from the queue for any time.
    consumers: Vec<Probe>,
    excused: Vec<Probe>,
    /// A message was confirmed while no deletion could still succeed. Nobody consumes, so the queue is never empty again.
    must_stay: bool,
}

impl Deletions {
    pub fn new(flaw: Option<Flaw>) -> Self {
        Self { flaw, ..Self::default() }
    }

    /// Takes one step as a client of any node.
    pub fn act(&mut self, world: &mut World) {
        self.check(world);
        let ids = world.ids();
        let id = world.random.one_of(&ids);
        let may_begin = self.trials.len() < TRIALS_MAX && world.random.one_in(5);
        let declared = self.trials.iter_mut().filter(|trial| trial.declarer.is_answered);
        let Some(trial) = declared.rev().take(2).choose(&mut world.random).filter(|_| !may_begin) else {
            if self.trials.len() < TRIALS_MAX {
                self.trials.extend(Trial::begin(self.trials.len(), id, world));
            }
            return;
        };
        let Some(mut probe) = Probe::connect(id, world) else { return };
        let queue = short(&trial.name);
        let (if_empty, if_unused) = (trial.condition == Condition::IfEmpty, trial.condition == Condition::IfUnused);
        if (if_empty || if_unused) && world.random.one_in(2) {
            let [if_empty, if_unused] = [if_empty, if_unused].map(|it| it && self.flaw != Some(Flaw::IgnoredCondition));
            probe.ask(&QueueDelete { queue, if_empty, if_unused, nowait: false }, world);
            trial.deleters.push(probe);
        } else if if_empty {
            self.published += 1;
            probe.publish(&trial.name, self.published, world);
            trial.publishers.push(probe);
        } else {
            probe.ask(&BasicConsume { queue, ..Default::default() }, world);
            trial.consumers.push(probe);
        }
    }

    /// Call it after each step of the story, so that no trouble goes unnoticed.
    pub fn check(&mut self, world: &mut World) {
        for trial in &mut self.trials {
            trial.check(world);
        }
    }

    /// Call it once all is mended. It leaves none of its queues.
    pub fn finish(mut self, world: &mut World) {
        world.wait(Duration::from_secs(4));
        self.check(world);
        let id = world.ids()[0];
        for trial in &mut self.trials {
            trial.check_messages(id, world);
            let is_in_use = trial.consumers.iter().any(|consumer| consumer.is_answered);
            require!(!is_in_use || trial.exists(id, world), Lost, "{} has gone while it was in use", trial.name);
            world
                .ledger
                .coverage
                .count_if(is_in_use && trial.condition != Condition::IfUnused, "x-expires kept a queue");
            for probe in trial.probes() {
                probe.close(world);
            }
        }
        let mut probe = Probe::connect(id, world).expect("all is mended");
        for trial in self.trials.iter().filter(|trial| !matches!(trial.condition, Condition::Expires(_))) {
            probe.ask(&QueueDelete { queue: short(&trial.name), ..Default::default() }, world);
        }
        world.wait_for("a queue does not expire", |world| self.trials.iter().all(|trial| !trial.exists(id, world)));
        probe.close(world);
    }
}

impl Trial {
    fn begin(number: usize, id: NodeId, world: &mut World) -> Option<Self> {
        let expires = Condition::Expires(world.random.one_of(&[50, 200, 3000]));
        let condition = world.random.one_of(&[Condition::IfEmpty, Condition::IfEmpty, Condition::IfUnused, expires]);
        let is_quorum = world.random.random_ratio(3, 4);
        Self::declare(format!("conditional{number}"), condition, is_quorum, id, world)
    }

    fn declare(name: String, condition: Condition, is_quorum: bool, id: NodeId, world: &mut World) -> Option<Self> {
        let mut declarer = Probe::connect(id, world)?;
        let mut arguments = TableBuf::default();
        if is_quorum {
            arguments = arguments.with("x-queue-type", Value::text("quorum"));
        }
        if let Condition::Expires(time) = condition {
            arguments = arguments.with("x-expires", Value::I32(time));
        }
        let (queue, arguments) = (short(&name), arguments.as_table());
        declarer.ask(&QueueDeclare { queue, durable: true, arguments, ..Default::default() }, world);
        let mut consumers = Vec::new();
        if !matches!(condition, Condition::IfEmpty) {
            declarer.ask(&BasicConsume { queue, ..Default::default() }, world);
            consumers.push(declarer.take_over());
        }
        let (publishers, deleters, excused) = Default::default();
        Some(Self { name, condition, is_quorum, declarer, publishers, deleters, consumers, excused, must_stay: false })
    }

    fn probes(&mut self) -> impl Iterator<Item = &mut Probe> {
        let lists = [&mut self.publishers, &mut self.deleters, &mut self.consumers, &mut self.excused];
        lists.into_iter().flatten().chain([&mut self.declarer])
    }

    fn check(&mut self, world: &mut World) {
        for probe in self.probes() {
            probe.listen(world);
        }
        self.declarer.is_answered |= self.consumers.iter().any(|consumer| consumer.is_answered);
        let are_all_refused = self.deleters.iter().all(|deleter| deleter.refusal == Some(406));
        self.must_stay |= are_all_refused && self.publishers.iter().any(|it| it.confirmed.is_some());
        let coverage = &mut world.ledger.coverage;
        for deleter in self.deleters.extract_if(.., |deleter| deleter.refusal == Some(406)) {
            coverage.count(if self.condition == Condition::IfEmpty { "if-empty refused" } else { "if-unused refused" });
            self.excused.push(deleter);
        }

        let (name, is_quorum) = (&self.name, self.is_quorum);
        for consumer in &self.consumers {
            // A classic queue's consumers end with their link to its node.
            let may_be_cancelled = !is_quorum && !consumer.is_on_host_of(name, world);
            require!(!consumer.is_cancelled || may_be_cancelled, Lost, "{name} has gone while it was in use");
        }
        let is_excused = |it: &mut Probe| it.has_ended || it.is_cancelled || is_in_trouble(it.node, world);
        self.excused.extend(self.consumers.extract_if(.., is_excused));
    }

    fn check_messages(&mut self, id: NodeId, world: &mut World) {
        let confirmed: BTreeSet<_> = self.publishers.iter().filter_map(|publisher| publisher.confirmed).collect();
        if !self.exists(id, world) {
            require!(!self.must_stay, Lost, "{} was deleted as empty, and had some of {confirmed:?}", self.name);
            world.ledger.coverage.count_if(self.condition == Condition::IfEmpty, "deleted if empty");
        } else if !confirmed.is_empty() {
            let mut reader = Probe::connect(id, world).expect("all is mended");
            reader.ask(&BasicConsume { queue: short(&self.name), no_ack: true, ..Default::default() }, world);
            world.wait(Duration::from_secs(2));
            reader.listen(world);
            let lost: Vec<_> = confirmed.difference(&reader.received).collect();
            require!(lost.is_empty(), Lost, "{} has outlived its deletions, and lacks {lost:?}", self.name);
            reader.close(world);
        }
    }

    fn exists(&self, id: NodeId, world: &mut World) -> bool {
        let catalog = &world.node(id).expect("all is mended").catalog;
        catalog.vhost(&DEFAULT_VHOST.into()).unwrap().find_queue(short(&self.name)).is_some()
    }
}

fn is_in_trouble(id: NodeId, world: &World) -> bool {
    let host = &world.hosts[&id];
    host.frozen_until > world.now
        || host.disk.is_stalled(world.now)
        || host.machine.disk.health() != Health::Good
        || world.network.partitioned.iter().any(|pair| pair.0 == id || pair.1 == id)
}

/// The leader knows of a consumer only once its proxy has subscribed again, and the deletions race with that.
#[test]
fn a_queue_stays_in_use_while_its_consumer_finds_the_leader_again() {
    for seed in 0..6 {
        let mut world = three_nodes(seed);
        world.mend();
        let conditions = [Condition::Expires(1), Condition::IfUnused].into_iter().enumerate();
        let conditions = conditions.map(|(number, condition)| (format!("conditional{number}"), condition));
        world.network.delay_max = 0;
        let declare = |(name, condition)| Trial::declare(name, condition, true, 1, &mut world).unwrap();
        let mut trials: Vec<_> = conditions.map(declare).collect();
        // No queue expires in its first 5 s.
        world.wait(Duration::from_secs(6));
        for trial in &mut trials {
            trial.check(&mut world);
            assert!(trial.consumers[0].is_answered);
        }

        world.network.delay_max = 80;
        for id in [2, 3] {
            if seed % 2 == 0 {
                world.change(1, ClusterChange::Drain(id));
            } else {
                world.cut(pair(1, id), Duration::from_millis(4));
            }
            for step in 0..40 {
                if let Some(mut deleter) = Probe::connect(2 + step % 2, &mut world) {
                    let queue = short(&trials[1].name);
                    deleter.ask(&QueueDelete { queue, if_unused: true, ..Default::default() }, &mut world);
                    trials[1].deleters.push(deleter);
                }
                world.wait(Duration::from_millis(20));
            }
            world.change(1, ClusterChange::Resume(id));
            world.wait(Duration::from_secs(5));
        }
        for trial in &mut trials {
            trial.check(&mut world);
            assert!(trial.exists(1, &mut world));
        }
    }
}

#[test]
fn a_queue_does_not_expire_while_its_consumer_awaits_a_commit() {
    let mut world = three_nodes(0);
    world.mend();
    world.network.delay_max = 0;
    let mut trial = Trial::declare("conditional0".into(), Condition::Expires(1), true, 1, &mut world).unwrap();
    world.wait(Duration::from_secs(1));
    trial.consumers[0].close(&mut world);
    let mut consumer = Probe::connect(2, &mut world).unwrap();
    let mut publisher = Probe::connect(1, &mut world).unwrap();
    world.wait(Duration::from_millis(3500));

    for follower in [2, 3] {
        world.stall_disk(follower, world.now + Duration::from_secs(1));
    }
    publisher.publish(&trial.name, 1, &mut world);
    world.wait(Duration::from_millis(100));
    consumer.ask(&BasicConsume { queue: short(&trial.name), ..Default::default() }, &mut world);
    world.wait(Duration::from_secs(4));
    consumer.listen(&mut world);
    assert!(trial.exists(1, &mut world) && consumer.received.contains(&1));

    consumer.close(&mut world);
    world.wait_for("the queue does not expire", |world| !trial.exists(1, world));
}

#[test]
fn a_publish_behind_a_deletion_is_confirmed_only_if_the_deletion_lasts() {
    for (seed, is_cut_off) in [(0, false), (1, true), (2, true)] {
        let mut world = three_nodes(seed);
        world.mend();
        let trial = Trial::declare("conditional0".into(), Condition::IfEmpty, false, 1, &mut world).unwrap();
        world.wait(Duration::from_secs(2));
        let is_host = |id: &NodeId| Probe::connect(*id, &mut world).unwrap().is_on_host_of(&trial.name, &world);
        let host = [1, 2, 3].into_iter().find(is_host).unwrap();
        let [mut deleter, mut publisher] = [(); 2].map(|()| Probe::connect(host, &mut world).unwrap());
        world.wait(Duration::from_millis(100));
        for other in [1, 2, 3].into_iter().filter(|id| *id != host) {
            world.stall_disk(other, world.now + Duration::from_secs(1));
        }

        deleter.ask(&QueueDelete { queue: short(&trial.name), if_empty: true, ..Default::default() }, &mut world);
        world.wait(Duration::from_millis(100));
        publisher.publish(&trial.name, 1, &mut world);
        world.wait(Duration::from_millis(100));
        publisher.listen(&mut world);
        assert_eq!(publisher.confirmed, None);

        if is_cut_off {
            [1, 2, 3].into_iter().filter(|id| *id != host).for_each(|id| world.kill(id, true));
        }
        world.wait(Duration::from_secs(12));
        publisher.listen(&mut world);
        assert_eq!((publisher.confirmed.is_some(), publisher.is_nacked), (!is_cut_off, is_cut_off));
    }
}

#[test]
fn a_declaration_ends_although_its_round_trips_outlast_x_expires() {
    let mut world = three_nodes(0);
    world.mend();
    world.network.delay_max = 80;
    for (number, is_quorum) in [true, false, false, false].into_iter().enumerate() {
        let name = format!("conditional{number}");
        let mut trial = Trial::declare(name, Condition::Expires(1), is_quorum, 1, &mut world).unwrap();
        world.wait(Duration::from_secs(8));
        trial.check(&mut world);
        assert!(trial.consumers[0].is_answered && trial.exists(1, &mut world));
    }
}
