//! Mends everything, and checks what must then be true.

use std::{collections::BTreeSet, time::Duration};

use shardmq::internals::{
    broker::InFlight,
    catalog::{ClusterChange, Command, MemberState},
    model::{NodeId, Timestamp},
    queue::QueueReport,
};

use super::{queues::Queue, world::World};
use crate::{coverage::Coverage, machine::Choose};

/// Outlasts every timeout, and the return of leaders to their preferred nodes.
const SETTLING_TIME: Duration = Duration::from_secs(70);

impl World {
    pub(super) fn mend(&mut self) {
        trace!("{} all is mended", self.now.0);
        (self.network.loss, self.is_sluggish) = (0, false);
        self.network.partitioned.clear();
        self.mend_disks();
        for id in self.ids() {
            let host = self.hosts.get_mut(&id).unwrap();
            host.machine.disk.resume();
            host.frozen_until = Timestamp::default();
            self.start(id);
        }
        self.wait(Duration::from_secs(8));
        if self.has_lost_a_disk {
            // Its group may have had only two logs by then, and cannot go on with one. An operator deletes it.
            self.delete_passing_queue();
        }
        // A node that has been removed can ask for nothing.
        let stays = |id: &NodeId| self.leaving.is_none_or(|(old, _)| old != *id);
        self.add_nodes(self.ids().into_iter().find(stays).unwrap());
        self.replace_node();
        self.wait(Duration::from_secs(8));
        if let Some((old, new)) = self.leaving.take() {
            // A snapshot takes a round trip for each segment, and these may hold a single message.
            let deadline = self.now + SETTLING_TIME;
            while !self.node(new).is_some_and(|it| it.cluster().has_joined() && it.cluster().member(old).is_none()) {
                self.trace_replicas();
                require!(self.now < deadline, Stuck, "node {new} has not replaced node {old}");
                self.wait(Duration::from_secs(2));
            }
            self.kill(old, true);
            self.hosts.remove(&old);
        }
        for id in self.ids() {
            let node = self.node(id).unwrap();
            require!(node.cluster().has_joined(), Stuck, "node {id} has not joined");
            node.administer(Command::Cluster(ClusterChange::Resume(id)));
        }
        self.wait(Duration::from_secs(2));
    }

    pub(super) fn finish(mut self) -> Coverage {
        self.mend();
        self.wait(SETTLING_TIME);
        self.check_clients_are_served();
        self.clients.iter_mut().for_each(|client| client.close());
        self.wait(Duration::from_secs(5));
        self.check_nodes_agree();
        if self.random.one_in(2) {
            // So that what is drained next comes from the disk of some follower.
            let leader = self.leader_of(Queue::Backlog).expect("the nodes agree on one");
            self.ids().into_iter().for_each(|id| self.kill(id, true));
            self.ids().into_iter().filter(|id| *id != leader).for_each(|id| self.start(id));
            self.wait(Duration::from_secs(8));
            self.drain(Queue::Backlog);
            self.mend();
        }
        Queue::LASTING.into_iter().for_each(|queue| self.drain(queue));
        self.ledger.check_nothing_is_lost();
        self.delete_passing_queue();
        if self.ledger.features.are_used {
            self.outlast_keys();
        }
        self.wait(SETTLING_TIME);
        self.check_nodes_agree();
        self.check_nothing_is_left();
        self.check_given_up_replicas_are_gone();

        let mut coverage = self.ledger.coverage;
        self.hosts.into_values().for_each(|host| coverage.add(host.machine.coverage));
        coverage.count("seed");
        coverage
    }

    fn delete_passing_queue(&mut self) {
        let id = self.ids()[0];
        self.find(id, Queue::Passing).into_iter().for_each(|(node, it)| node.administer(Command::DeleteQueue(it)));
    }

    /// Also those that have outlived a leader, without their asking again.
    fn check_clients_are_served(&mut self) {
        if self.ledger.features.are_used {
            self.check_nothing_is_held_back();
        }
        self.acknowledge_all();
        self.trace_replicas();
        for index in 0..self.clients.len() {
            let client = &self.clients[index];
            require!(!client.is_ending, Stuck, "client {} cannot close", client.id);
            let is_answered =
                client.awaited.is_empty() && client.unconfirmed.is_empty() && client.extensions.is_empty();
            require!(
                is_answered,
                Stuck,
                "client {} awaits {:?} and {:?}",
                client.id,
                client.awaited,
                client.unconfirmed
            );
            if let Some(queue) = client.consuming.filter(|queue| *queue != Queue::Passing) {
                let depths = self.depths(queue);
                require!(depths.iter().all(|depth| *depth == 0), Stuck, "{queue:?} has {depths:?} for its consumer");
            }
        }
    }

    fn acknowledge_all(&mut self) {
        if self.ledger.features.are_used {
            return self.finish_jobs();
        }
        loop {
            self.acknowledge_held();
            self.wait(Duration::from_secs(2));
            if self.clients.iter().all(|client| client.is_ending || client.held.is_empty()) {
                return;
            }
        }
    }

    pub(super) fn acknowledge_held(&mut self) {
        for client in self.clients.iter_mut().filter(|client| !client.is_ending) {
            for tag in Vec::from_iter(client.held.keys().copied()) {
                client.settle(tag, None, &mut self.ledger);
            }
        }
    }

    pub(super) fn drain(&mut self, queue: Queue) {
        let running: Vec<_> = self.ids().into_iter().filter(|id| self.hosts[id].node.is_some()).collect();
        let id = self.random.one_of(&running);
        let Some(client) = self.connect(id) else { broken!(Stuck, "node {id} takes no client") };
        client.consume(queue, 0, false);
        self.acknowledge_all();
        self.clients.iter_mut().for_each(|client| client.close());
        self.wait(Duration::from_secs(2));
    }

    /// On each node that has it.
    fn depths(&mut self, queue: Queue) -> Vec<u64> {
        self.ids().into_iter().filter_map(|id| self.depth_on(id, queue)).collect()
    }

    pub(super) fn depth_on(&mut self, id: NodeId, queue: Queue) -> Option<u64> {
        self.report_on(id, queue).map(|it| it.ready + it.unacked)
    }

    pub(super) fn report_on(&mut self, id: NodeId, queue: Queue) -> Option<QueueReport> {
        let (node, address) = self.find(id, queue)?;
        node.shards[usize::from(address.shard())].shard.report_queue(address)
    }

    fn trace_replicas(&self) {
        for (id, node) in self.hosts.iter().filter_map(|(id, host)| Some((id, host.node.as_ref()?))) {
            for queue in BTreeSet::from_iter(node.catalog.queue_addresses()) {
                let report = node.shards[usize::from(queue.shard())].shard.report_replica(queue);
                trace!("node {id}, queue {}: {report:?}", queue.id());
            }
        }
    }

    fn check_nodes_agree(&mut self) {
        self.trace_replicas();
        let mut catalogs = BTreeSet::new();
        for id in self.ids() {
            let node = self.node(id).unwrap();
            let (cluster, records) = (node.cluster(), node.catalog.records().map(|record| record.encode()));
            let placements = cluster
                .placements()
                .map(|placement| (placement.address.id(), placement.nodes.clone(), placement.voters.clone()));
            catalogs.insert((BTreeSet::from_iter(records), BTreeSet::from_iter(placements)));
            require!(
                cluster.membership.members.values().all(|it| it.state == MemberState::Active),
                Stuck,
                "a node is out of service"
            );
            for placement in cluster.placements().filter(|placement| placement.address.is_replicated()) {
                let wanted = BTreeSet::from_iter(cluster.wanted_voters(placement));
                let is_whole = wanted.len() >= 3 && wanted.iter().eq(&placement.voters);
                require!(
                    is_whole,
                    Stuck,
                    "queue {} has the voters {:?}, not {wanted:?}",
                    placement.address.id(),
                    placement.voters
                );
            }
            require!(
                node.catalog.queue_addresses().all(|queue| queue.is_durable()),
                Leftover,
                "an exclusive queue is left"
            );
        }
        require!(catalogs.len() == 1, Storage, "the nodes have different catalogs");
        self.check_replicas_agree();
    }

    pub(super) fn check_replicas_agree(&mut self) {
        let is_converted = self.is_conversion_stored();
        self.ledger.coverage.count_if(is_converted, "converted queue");
        self.ledger.coverage.count_if(is_converted && self.ledger.features.are_used, "jobs in a converted queue");
        for queue in Queue::LASTING.into_iter().filter(|queue| queue.is_replicated() || is_converted) {
            require!(self.leader_of(queue).is_some(), Stuck, "{queue:?} has no leader");
            let depths = self.depths(queue);
            require!(
                depths.len() >= 3 && depths.iter().all(|it| *it == depths[0]),
                Storage,
                "{queue:?} has {depths:?}"
            );
        }
    }

    fn check_nothing_is_left(&mut self) {
        require!(self.clients.is_empty(), Stuck, "a client cannot close");
        for queue in Queue::LASTING {
            let depths = self.depths(queue);
            require!(depths.iter().all(|depth| *depth == 0), Leftover, "{queue:?} has {depths:?} after its drain");
        }
        for (id, host) in &mut self.hosts {
            let node = host.node.as_mut().unwrap();
            require!(
                node.shards.iter().all(|it| it.deadline().is_none()),
                Stuck,
                "a shard of node {id} does not sleep"
            );
            require!(node.catalog.has_lease(host.machine.boot_time()), Stuck, "node {id} has no lease");
            require!(node.is_asleep(&host.machine), Stuck, "node {id} does not sleep");
            for shard in &mut node.shards {
                let in_flight = shard.shard.in_flight();
                require!(in_flight == InFlight::default(), Leftover, "node {id} has {in_flight:?}");
                let keys = shard.shard.store().dedup_keys;
                require!(keys == 0, Leftover, "node {id} has {keys} keys after their windows");
            }
        }
    }
}
