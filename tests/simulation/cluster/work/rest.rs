//! What must become of delayed, timed-out and blocked messages, and of keys, once the faults have stopped.

use std::time::Duration;

use shardmq::internals::{model::QueueAddress, queue::QueueReport};

use super::features::Features;
use crate::cluster::{queues::Queue, world::World};

impl World {
    /// Call it while the clients are idle.
    pub fn check_nothing_is_held_back(&mut self) {
        for queue in Queue::WORKED {
            self.wait_for("a delivery does not time out", |world| {
                let untimed = world.clients.iter().flat_map(|client| {
                    let held = client.held.iter().filter(move |(_, (from, _))| *from == queue);
                    held.filter(|(tag, _)| !world.ledger.attempts.has_deadline((client.id, **tag)))
                });
                untimed.count() as u64 >= world.report_of(queue).unacked
            });
            let rules = self.ledger.features.of(queue);
            if rules.is_grouped && rules.ack_timeout.is_none() {
                self.check_free_groups_go_on(queue);
            }
        }
    }

    /// A consumer without a prefetch gets all but the messages that wait behind an unsettled one of their group.
    fn check_free_groups_go_on(&mut self, queue: Queue) {
        let id = self.any_node();
        let Some(client) = self.connect(id) else { broken!(Stuck, "node {id} takes no client") };
        client.consume(queue, 0, false);
        self.wait(Duration::from_secs(2));
        self.wait_for("a queue keeps back a message whose group is free", |world| {
            let QueueReport { ready, unacked, work, .. } = world.report_of(queue);
            ready == work.blocked && (ready == 0 || unacked > 0)
        });
        let is_any_stuck = self.report_of(queue).ready > 0;
        self.ledger.coverage.count_if(is_any_stuck, "others passed a stuck group");
    }

    /// Acknowledges each delivery at once, until no more come and no queue has a delayed message.
    pub fn finish_jobs(&mut self) {
        self.acks_at_once = true;
        self.acknowledge_held();
        self.wait_for("a delayed message does not become due", |world| {
            let (was_delayed, deliveries) = (world.has_delayed_messages(), world.ledger.deliveries);
            world.wait(Duration::from_secs(2));
            !was_delayed && !world.has_delayed_messages() && world.ledger.deliveries == deliveries
        });
        self.acks_at_once = false;
    }

    pub fn has_delayed_messages(&self) -> bool {
        self.hosts.values().filter_map(|host| host.node.as_ref()).any(|node| {
            let report = |queue| node.shards[usize::from(QueueAddress::shard(queue))].shard.report_queue(queue);
            node.catalog.queue_addresses().filter_map(report).any(|report| report.work.delayed > 0)
        })
    }

    /// The time passes at one stroke, because a cluster renews its leases every second.
    pub fn outlast_keys(&mut self) {
        self.now = self.now + 2 * Features::DEDUP_WINDOWS[0];
    }

    /// This is the leader's report, or the host's. A classic queue that was lost has an empty one.
    fn report_of(&mut self, queue: Queue) -> QueueReport {
        let id = self.leader_of(queue).or_else(|| self.host_of_classic_queue().filter(|_| queue == Queue::Classic));
        id.and_then(|id| self.report_on(id, queue)).unwrap_or_default()
    }
}
