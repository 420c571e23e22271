//! Converts the classic queue to a quorum queue, with faults in the middle.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use shardmq::internals::{
    catalog::{Command, DEFAULT_VHOST, QueuePlacement},
    model::NodeId,
    store::DiskSpace,
};

use super::{bad_disks::BadDisk, network::pair, queues::Queue, regressions::three_nodes, world::World};
use crate::{Random, history::any_limits, machine::Choose};

const GROWING_TIME_MAX: Duration = Duration::from_secs(120);

impl World {
    /// Asks for the conversion amid traffic on the queue. Its node may then end at any step of it.
    pub(super) fn convert_amid_faults(&mut self) {
        let Some(host) = self.host_of_classic_queue() else { return };
        for id in [host, self.any_node()] {
            let (prefetch, global) = (self.random.one_of(&[0, 1, 5]), self.random.one_in(2));
            if self.random.one_in(2)
                && let Some(client) = self.connect(id)
            {
                client.consume(Queue::Classic, prefetch, global);
            }
        }
        self.use_classic_queue();
        let steps = self.random.one_of(&[0, 50, 2000]);
        self.take_steps(steps);
        let id = self.any_node();
        self.convert(id);
        for _ in 0..self.random.random_range(0..40) {
            self.use_classic_queue();
            let steps = self.random.random_range(0..60);
            self.take_steps(steps);
            if self.random.one_in(4) {
                let time = Duration::from_millis(self.random.one_of(&[1, 5, 40]));
                self.wait(time);
            }
            if self.converted_placement(host).is_some() && self.random.one_in(4) {
                break;
            }
        }
        let is_midway = self.converted_placement(host).is_some_and(|placement| placement.voters.len() < 3);
        let fault = self.random.random_range(0..6);
        self.ledger.coverage.count_if(is_midway && fault < 3, "conversion cut short");
        match fault {
            0 => self.kill(host, false),
            1 => self.kill(host, true),
            2 => self.hosts[&host].machine.disk.halt_after(self.random.random_range(1..12)),
            3 => self.disturb(),
            _ => {}
        }
    }

    /// An operator does this before a disk is lost, or the queue could lose its only log.
    pub(super) fn await_conversion(&mut self) {
        if !self.was_conversion_asked {
            return;
        }
        self.mend();
        let deadline = self.now + GROWING_TIME_MAX;
        while self.ids().into_iter().any(|id| self.converted_placement(id).is_some_and(|it| it.voters.len() < 3)) {
            require!(self.now < deadline, Stuck, "the converted queue does not get its replicas");
            self.wait(Duration::from_secs(1));
        }
    }

    /// Whether some node knows that the queue has stored its earlier transient messages.
    pub(super) fn is_conversion_stored(&mut self) -> bool {
        self.ids().into_iter().any(|id| self.converted_placement(id).is_some_and(|it| it.is_bootstrapped))
    }

    fn convert(&mut self, through: NodeId) {
        trace!("{} node {through} is asked to convert the classic queue", self.now.0);
        self.was_conversion_asked = true;
        if let Some(node) = self.node(through) {
            node.administer(Command::ConvertQueue { vhost: DEFAULT_VHOST.into(), name: Queue::Classic.name().into() });
        }
    }

    fn use_classic_queue(&mut self) {
        for client in self.clients.iter_mut().filter(|client| !client.is_ending) {
            let queue = self.random.one_of(&[None, Some(Queue::Classic), Some(Queue::Classic)]);
            for _ in 0..self.random.one_of(&[0, 0, 1, 3]) {
                client.publish(queue, self.random.one_of(&[20, 300, 1500]), false, &mut self.ledger);
            }
            if let Some(&tag) = client.held.keys().next().filter(|_| self.random.one_in(2)) {
                client.settle(tag, self.random.one_of(&[None, None, Some(true)]), &mut self.ledger);
            }
        }
    }

    pub(super) fn host_of_classic_queue(&mut self) -> Option<NodeId> {
        self.ids().into_iter().find(|id| self.find(*id, Queue::Classic).is_some_and(|(_, it)| !it.is_relayed()))
    }

    pub(super) fn converted_placement(&mut self, id: NodeId) -> Option<QueuePlacement> {
        let (node, address) = self.find(id, Queue::Classic).filter(|(_, address)| address.is_replicated())?;
        node.cluster().placement(address.id()).cloned()
    }
}

#[test]
fn no_client_notices_a_conversion_and_the_old_node_can_then_be_wiped() {
    for seed in 0..6 {
        let mut world = three_nodes(seed);
        world.mend();
        world.network.delay_max = 10;
        let host = world.host_of_classic_queue().unwrap();
        for (id, global) in world.ids().into_iter().flat_map(|id| [(id, false), (id, true)]) {
            world.connect(id).unwrap().consume(Queue::Classic, 2, global);
        }
        world.wait(Duration::from_secs(1));
        for round in 0..40 {
            if round == 5 {
                world.convert(seed as NodeId % 3 + 1);
            }
            for client in &mut world.clients {
                client.publish(Some(Queue::Classic), 300, false, &mut world.ledger);
                if let Some(&tag) = client.held.keys().next().filter(|_| round % 2 == 0) {
                    client.settle(tag, None, &mut world.ledger);
                }
            }
            world.take_steps(60);
            world.now = world.now + Duration::from_millis(3);
        }
        world.await_conversion();
        assert!(world.is_conversion_stored());
        for client in &world.clients {
            assert_eq!((client.consuming, client.held.len()), (Some(Queue::Classic), 2));
        }
        let coverage = &world.ledger.coverage;
        assert_eq!(["confirm", "publish refused", "redelivery"].map(|what| coverage.of(what)), [240, 0, 0]);

        world.kill(host, true);
        world.install(host);
        world.finish();
    }
}

/// Gives the classic queue's node, after a client of that node has published some messages to it.
fn fill_classic_queue(world: &mut World) -> NodeId {
    world.mend();
    let host = world.host_of_classic_queue().unwrap();
    world.connect(host).unwrap();
    for _ in 0..20 {
        world.clients[0].publish(Some(Queue::Classic), 300, false, &mut world.ledger);
    }
    world.wait(Duration::from_secs(1));
    host
}

fn set_disk_space(world: &mut World, id: NodeId, space: DiskSpace) {
    for shard in &mut world.node(id).unwrap().shards {
        shard.shard.set_disk_space(space);
    }
}

#[test]
fn a_conversion_that_waits_for_disk_space_can_be_consumed_after_an_election() {
    for seed in 0..3 {
        let mut world = three_nodes(seed);
        let host = fill_classic_queue(&mut world);
        set_disk_space(&mut world, host, DiskSpace { is_low: true, ..DiskSpace::default() });
        world.convert(host);
        world.wait(Duration::from_secs(2));
        for other in world.ids().into_iter().filter(|other| *other != host) {
            world.network.partitioned.insert(pair(host, other));
        }
        world.cut_links(host, Duration::ZERO);
        world.wait(Duration::from_secs(8));
        assert_eq!(world.leader_of(Queue::Classic), None);
        world.network.partitioned.clear();
        world.wait(Duration::from_secs(8));

        world.drain(Queue::Classic);
        assert!(!world.is_conversion_stored());
        assert_eq!((world.leader_of(Queue::Classic), world.depth_on(host, Queue::Classic)), (Some(host), Some(0)));
        set_disk_space(&mut world, host, DiskSpace::default());
        world.finish();
    }
}

#[test]
fn a_converted_queue_gets_its_replicas_on_healthy_nodes() {
    for seed in 0..4 {
        let mut random = Random::seed_from_u64(seed);
        let limits = any_limits(&mut random);
        let mut world = World::new(random, 5, limits, None);
        let host = fill_classic_queue(&mut world);
        let mut others = Vec::from_iter(world.ids().into_iter().filter(|other| *other != host));
        others.rotate_left(seed as usize);
        for id in &others[..2] {
            world.spoil_disk(*id, BadDisk::Low);
        }
        world.wait(Duration::from_secs(5));
        world.convert(host);
        world.wait(Duration::from_secs(10));
        assert_eq!(world.converted_placement(host).unwrap().voters.len(), 3);
    }
}

#[test]
fn a_queue_that_loses_its_disk_before_it_has_a_copy_comes_back_empty() {
    for seed in 0..3 {
        let mut world = three_nodes(seed);
        let host = fill_classic_queue(&mut world);
        // The others can take no copy.
        for id in world.ids().into_iter().filter(|other| *other != host) {
            world.spoil_disk(id, BadDisk::VeryLow);
        }
        world.wait(Duration::from_secs(5));
        world.convert(host);
        world.wait(Duration::from_secs(5));
        let placement = world.converted_placement(host).unwrap();
        assert_eq!((placement.nodes.len(), placement.voters.len()), (3, 1));

        world.ledger.is_classic_queue_lost = true;
        world.kill(host, true);
        world.install(host);
        world.finish();
    }
}
