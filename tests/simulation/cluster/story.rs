//! The life of one cluster: clients at work, faults, and an end at which all is mended.

use std::time::Duration;

use rand::{RngExt, SeedableRng, seq::IteratorRandom};
use shardmq::internals::{
    amqp::method::*,
    catalog::{ClusterChange, Command},
    model::{NodeId, SecretKeys},
};

use super::{
    bad_disks::BadDisk,
    client::Awaited,
    deletions::Deletions,
    network::{TIMEOUT, pair},
    queues::Queue,
    rebalancing::Rebalancing,
    work::{Features, WorkFlaw},
    world::World,
};
use crate::{
    Random,
    coverage::Coverage,
    disk::{Health, IgnoredSync},
    history::any_limits,
    machine::{Choose, End},
    message::Number,
    plant::Plant,
    topology::short,
};

const CLIENTS_MAX: usize = 6;

/// A fault that the checks must catch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    /// The disks say that a journal is synced, and do nothing.
    NoSync,
    /// The shards never see a lease run out.
    EndlessLease,
    /// No node raises a disk alarm.
    SilentAlarm,
    /// A deletion loses its `if-empty` or `if-unused` on the way.
    IgnoredCondition,
    /// A rebalancing begins by taking a replica away.
    EarlyRemoval,
    Work(WorkFlaw),
}

/// At most one of these happens to a cluster: two could leave a queue with no copy.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Wipe,
    Replacement,
}

/// Everything else follows from the seed.
pub fn play(seed: u64, flaw: Option<Flaw>) -> Coverage {
    SecretKeys::fix();
    let mut random = Random::seed_from_u64(seed);
    let (node_count, limits) = (random.one_of(&[3, 3, 3, 3, 5]), any_limits(&mut random));
    let mut loss = random.one_of(&[None, None, Some(Loss::Wipe), Some(Loss::Replacement)]);
    let ignored_sync = (flaw == Some(Flaw::NoSync)).then_some(IgnoredSync::FilesIn("journal"));
    let mut world = World::new(random, node_count, limits, ignored_sync);
    let features = Features::of_seed(seed, if let Some(Flaw::Work(flaw)) = flaw { Some(flaw) } else { None });
    world.use_features(features);
    if flaw == Some(Flaw::EndlessLease) {
        for host in world.hosts.values_mut() {
            host.machine.plant = Some(Plant::EndlessLease);
        }
    }
    for host in world.hosts.values_mut() {
        host.disk.is_alarm_silent = flaw == Some(Flaw::SilentAlarm);
    }
    world.ledger.coverage.count_if(node_count == 5, "five nodes");
    world.ids().into_iter().for_each(|id| world.start(id));
    world.change_weather();
    let is_rebalanced = world.random.one_in(3);
    if loss.is_some() || is_rebalanced || world.random.one_in(2) {
        world.mend();
    }
    world.rebalancing = is_rebalanced.then(|| Rebalancing::new(loss.is_none(), flaw));
    // A queue that is lost with its node would look as if it had been deleted.
    let mut deletions = loss.is_none().then(|| Deletions::new(flaw));
    let fault_odds = world.random.one_of(&[8, 20, 40]);
    for _ in 0..world.random.random_range(40..260) {
        match world.random.one_in(fault_odds) {
            true if world.random.one_in(5)
                && let Some(loss) = loss.take() =>
            {
                world.suffer(loss)
            }
            true => world.disturb(),
            false if is_rebalanced && world.random.one_in(12) => world.operate(),
            false if let Some(deletions) = deletions.as_mut().filter(|_| world.random.one_in(4)) => {
                deletions.act(&mut world)
            }
            false if features.are_used && !world.random.one_in(4) => world.act_as_worker(),
            false => world.act(),
        }
        if let Some(deletions) = &mut deletions {
            deletions.check(&mut world);
        }
        if world.random.one_in(100) {
            world.convert_amid_faults();
        }
        let (steps, time) = (world.random.one_of(&[0, 5, 40, 200]), world.random.one_of(&[1, 3, 20, 150, 900]));
        match world.random.random_range(0..100) {
            0 => world.wait(Duration::from_secs(7)),
            1..30 => world.wait(Duration::from_millis(time)),
            _ => world.take_steps(steps),
        }
    }
    if is_rebalanced || deletions.is_some() {
        world.mend();
    }
    if let Some(deletions) = deletions {
        deletions.finish(&mut world);
    }
    world.finish_rebalancing();
    if world.random.one_in(3) {
        world.outlast_bad_disk();
    }
    world.finish()
}

impl World {
    pub(super) fn any_node(&mut self) -> NodeId {
        let ids = self.ids();
        self.random.one_of(&ids)
    }

    fn change_weather(&mut self) {
        self.network.loss = self.random.one_of(&[0, 0, 5, 30]);
        self.network.delay_max = self.random.one_of(&[0, 2, 10, 80]);
        self.is_sluggish = self.random.one_in(2);
    }

    pub(super) fn disturb(&mut self) {
        let (any, other) = (self.any_node(), self.any_node());
        let queue = self.random.one_of(&Queue::LASTING);
        let id = self.leader_of(queue).filter(|_| self.random.one_in(2)).unwrap_or(any);
        let (time, coin) = (Duration::from_millis(self.random.one_of(&[50, 800, 4000, 20_000])), self.random.one_in(2));
        match self.random.random_range(0..25) {
            0..4 => self.kill(id, coin),
            4 => {
                self.ledger.coverage.count("power cut of all");
                self.ids().into_iter().for_each(|id| self.kill(id, true));
            }
            // It dies in the middle of some work on the disk.
            5 => self.hosts[&id].machine.disk.halt_after(self.random.random_range(1..30)),
            6 => self.hosts[&id].machine.disk.set_health(if coin { Health::Flaky } else { Health::Full }),
            7 => self.stall_disk(id, self.now + time),
            8 => {
                trace!("{} node {id} freezes for {time:?}", self.now.0);
                self.ledger.coverage.count("freeze");
                self.hosts.get_mut(&id).unwrap().frozen_until = self.now + time;
                if time > TIMEOUT {
                    self.cut_links(id, TIMEOUT);
                }
            }
            9..12 => {
                self.ledger.coverage.count("partition");
                for other in self.ids().into_iter().filter(|it| *it != id && (coin || *it == other)) {
                    self.network.partitioned.insert(pair(id, other));
                    self.cut(pair(id, other), TIMEOUT);
                }
            }
            12 => self.cut(pair(id, other), Duration::from_millis(4)),
            13 => {
                self.ledger.coverage.count("drain");
                let change = if coin { ClusterChange::Drain(id) } else { ClusterChange::Resume(id) };
                self.node(other).into_iter().for_each(|node| node.administer(Command::Cluster(change.clone())));
            }
            14 => self.change_weather(),
            15..18 => self.network.partitioned.clear(),
            18 => {
                let fault = self.random.one_of(&[BadDisk::Low, BadDisk::VeryLow, BadDisk::Full, BadDisk::Hung]);
                self.spoil_disk(id, fault);
            }
            _ => {
                self.mend_disks();
                self.ids().into_iter().filter(|it| coin || *it == id).for_each(|id| self.start(id));
            }
        }
    }

    fn suffer(&mut self, loss: Loss) {
        if loss == Loss::Wipe {
            self.await_conversion();
        }
        // Every cluster begins with these nodes. A later one may not be a member yet.
        let id = self.random.one_of(&[1, 2, 3]);
        let has_classic_queue = self.find(id, Queue::Classic).is_none_or(|(_, address)| !address.is_relayed());
        // A forced removal also deletes a converted queue, if the node dies before any other has a copy.
        let is_only_voter = self.converted_placement(id).is_some_and(|it| it.voters.iter().all(|it| it.node() == id));
        self.ledger.is_classic_queue_lost |= has_classic_queue || is_only_voter;
        if loss == Loss::Wipe {
            self.ledger.coverage.count("wipe");
            self.has_lost_a_disk = true;
            self.kill(id, true);
            trace!("node {id} is wiped");
            self.install(id);
            return self.start(id);
        }
        self.ledger.coverage.count("node replaced");
        let node = self.hosts.len() as NodeId + 1;
        self.leaving = Some((id, node));
        self.install(node);
        self.start(node);
        self.replace_node();
    }

    /// An operator asks again until it has happened.
    pub(super) fn replace_node(&mut self) {
        let Some((old, new)) = self.leaving else { return };
        let add = ClusterChange::Add { node: new, address: format!("node{new}:1") };
        let changes = [add, ClusterChange::Remove { node: old, drops_queues: true }];
        let id = self.ids().into_iter().find(|id| *id != old).unwrap();
        self.node(id)
            .into_iter()
            .for_each(|node| node.administer(Command::All(changes.clone().map(Command::Cluster).into())));
    }

    /// Gives the index of a client that can still send, or else connects a new one.
    pub(super) fn choose_client(&mut self) -> Option<usize> {
        let open = (0..self.clients.len()).filter(|index| !self.clients[*index].is_ending);
        let chosen = open.clone().choose(&mut self.random);
        let index = chosen.filter(|_| open.count() >= CLIENTS_MAX || !self.random.one_in(6));
        if index.is_none() {
            let id = self.any_node();
            self.connect(id);
        }
        index
    }

    /// Notes the client's messages from the number `first` on, if its node has no link.
    pub(super) fn note_stranded(&mut self, index: usize, first: Number) {
        let (id, unconfirmed) = (self.clients[index].node, self.clients[index].unconfirmed.values());
        if self.ids().into_iter().all(|other| !self.network.is_linked(pair(id, other))) {
            self.stranded.extend(unconfirmed.filter(|number| **number >= first).map(|number| (*number, id)));
        }
    }

    pub(super) fn act(&mut self) {
        let Some(index) = self.choose_client() else { return };
        let (id, first_new) = (self.clients[index].node, self.ledger.next_number());
        let (client, random, ledger) = (&mut self.clients[index], &mut self.random, &mut self.ledger);
        let read = random.one_of(&[Queue::Work, Queue::Work, Queue::Work, Queue::Short, Queue::Classic, Queue::Dead]);
        let (passing, nowait) = (short(Queue::Passing.name()), false);
        match random.random_range(0..64) {
            0..3 if let Some(&number) = self.bindings_answered.last() => client.publish_by_binding(number, ledger),
            0..28 => {
                use Queue::*;
                let queue = random.one_of(&[
                    None,
                    Some(Work),
                    Some(Work),
                    Some(Backlog),
                    Some(Short),
                    Some(Classic),
                    Some(Passing),
                ]);
                for _ in 0..random.one_of(&[1, 1, 3, 12]) {
                    let size = if random.one_in(60) { 40_000 } else { random.one_of(&[0, 20, 300, 1500]) };
                    client.publish(queue, size, random.one_in(8), ledger);
                }
                self.note_stranded(index, first_new);
            }
            28..46 => {
                for tag in client.held.keys().copied().sample(random, 8) {
                    client.settle(tag, random.one_of(&[None, None, None, None, Some(true), Some(false)]), ledger);
                }
            }
            46..53 if client.consuming.is_none() => {
                let queue = if random.one_in(12) { Queue::Passing } else { read };
                client.consume(queue, random.one_of(&[0, 1, 5]), random.one_in(3));
            }
            46 => client.cancel(),
            47..56 => client.ask(&BasicGet { queue: short(read.name()), no_ack: false }, Awaited::Get(read)),
            56 | 57 => {
                client.bind(self.bindings_asked);
                self.bindings_asked += 1;
            }
            58 | 59 => {
                let arguments = Queue::Passing.arguments(3);
                let declare = QueueDeclare {
                    queue: passing,
                    durable: true,
                    arguments: arguments.as_table(),
                    ..Default::default()
                };
                client.ask(&declare, Awaited::Anything);
            }
            60 if random.one_in(3) => client.ask(&QueuePurge { queue: passing, nowait }, Awaited::Anything),
            60 => client.ask(&QueueDelete { queue: passing, ..Default::default() }, Awaited::Anything),
            61 => client.ask(&QueueDeclare { exclusive: true, ..Default::default() }, Awaited::Anything),
            62 => client.close(),
            _ => {
                client.is_ending = true;
                self.hosts.get_mut(&id).unwrap().machine.sockets[client.socket].client_end = End::Reset;
            }
        }
    }
}
