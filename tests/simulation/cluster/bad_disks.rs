//! Disks that stay full or hung, and what the cluster must do while they are.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use rand::RngExt;
use shardmq::internals::{
    amqp::method::{BasicGet, QueueDeclare, QueueDelete},
    model::{NodeId, Timestamp},
};

use super::{client::Awaited, node::Node, queues::Queue, regressions::three_nodes, world::World};
use crate::{
    disk::Health,
    machine::{Choose, Machine},
    message::Number,
    topology::short,
};

/// A node has given up its leads this long after its disk went bad.
const HANDOVER_TIME: Duration = Duration::from_secs(5);
/// A healthy cluster answers well within this time.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// Outlasts the alarm, the catching up, and the return of leaders to their preferred nodes.
const RETURN_TIME: Duration = Duration::from_secs(45);
/// The real watch notices a hang after this many milliseconds, and remembers it for `HANG_MEMORY`.
const HANG_NOTICE_MS: Range<u64> = 2500..3250;
const HANG_MEMORY: Duration = Duration::from_secs(4);
const REPLICATED: [Queue; 4] = [Queue::Work, Queue::Backlog, Queue::Short, Queue::Dead];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BadDisk {
    /// It is under the minimum, and takes writes.
    Low,
    /// It is too far under the minimum for any catching up.
    VeryLow,
    Full,
    Hung,
}

/// These outlast the node's process. The times are the world's.
#[derive(Default)]
pub struct DiskFaults {
    pub is_alarm_silent: bool,
    is_low_on_space: bool,
    is_very_low: bool,
    stalled_until: Timestamp,
    hang_alarm: Range<Timestamp>,
    /// Each round of work on the journals takes this long.
    sync_time: Duration,
    has_round_begun: bool,
}

#[derive(Debug, PartialEq)]
struct StoredBacklog {
    last_index: u64,
    applied: u64,
    depth: Option<u64>,
}

impl DiskFaults {
    pub fn is_stalled(&self, now: Timestamp) -> bool {
        self.stalled_until > now
    }

    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        [self.stalled_until, self.hang_alarm.start, self.hang_alarm.end].into_iter().filter(|time| *time > now).min()
    }

    /// Call it before each step of the node.
    pub fn apply_to(&mut self, node: &mut Node, now: Timestamp, machine: &Machine) {
        node.watch.is_low_on_space = self.is_low_on_space;
        node.watch.is_very_low = self.is_very_low;
        node.watch.is_hung = self.hang_alarm.contains(&now);
        node.watch.is_silent = self.is_alarm_silent;
        let has_work = !self.sync_time.is_zero() && node.has_journal_work(machine.now);
        if has_work && !self.has_round_begun {
            self.stalled_until = now + self.sync_time;
        }
        self.has_round_begun = has_work;
    }
}

impl World {
    pub(super) fn stall_disk(&mut self, id: NodeId, until: Timestamp) {
        let disk = &mut self.hosts.get_mut(&id).unwrap().disk;
        if !disk.is_stalled(self.now) {
            if until <= self.now {
                return;
            }
            if !disk.hang_alarm.contains(&self.now) {
                disk.hang_alarm.start = self.now + Duration::from_millis(self.random.random_range(HANG_NOTICE_MS));
            }
        }
        disk.stalled_until = until;
        disk.hang_alarm.end = if until > disk.hang_alarm.start { until + HANG_MEMORY } else { disk.hang_alarm.start };
    }

    /// The fault lasts until the disks are mended.
    pub(super) fn spoil_disk(&mut self, id: NodeId, fault: BadDisk) {
        trace!("{} the disk of node {id} is {fault:?}", self.now.0);
        if fault == BadDisk::Hung {
            return self.stall_disk(id, Timestamp::NEVER);
        }
        let host = self.hosts.get_mut(&id).unwrap();
        host.disk.is_low_on_space = true;
        host.disk.is_very_low = fault != BadDisk::Low;
        if fault == BadDisk::Full {
            host.machine.disk.set_health(Health::Full);
        }
    }

    pub(super) fn mend_disks(&mut self) {
        for id in self.ids() {
            let host = self.hosts.get_mut(&id).unwrap();
            host.disk.is_low_on_space = false;
            host.disk.sync_time = Duration::ZERO;
            host.machine.disk.set_health(Health::Good);
            self.stall_disk(id, self.now);
        }
    }

    /// Spoils one disk of a cluster that is otherwise well, while its clients work.
    pub(super) fn outlast_bad_disk(&mut self) {
        self.network.delay_max = self.network.delay_max.min(10);
        self.mend();
        self.wait(RETURN_TIME);
        let leaders = REPLICATED.map(|queue| self.leader_of(queue));
        let Some(leader) = self.random.one_of(&leaders) else { broken!(Stuck, "a queue has no leader") };
        // Only the classic queue's node blocks any publish by itself.
        let id = self.host_of_classic_queue().filter(|_| self.random.one_in(2)).unwrap_or(leader);
        let fault = self.random.one_of(&[BadDisk::Low, BadDisk::Full, BadDisk::Hung]);
        self.ledger.coverage.count(if fault == BadDisk::Hung { "lasting hung disk" } else { "lasting full disk" });
        self.spoil_disk(id, fault);
        self.work_for(HANDOVER_TIME);
        self.check_leads_have_left(id);

        let before = self.stored_backlog(id);
        for _ in 0..self.random.random_range(1..4) {
            self.check_publishes_go_on(id, fault);
            self.work_for(HANDOVER_TIME);
            self.check_leads_have_left(id);
        }
        let after = self.stored_backlog(id);
        // The node may only now have learned that entries from before its alarm are committed.
        let has_applied_late = after.last_index == before.last_index && after.applied > before.applied;
        require!(after == before || has_applied_late, Storage, "node {id} goes from {before:?} to {after:?}");
        if self.random.one_in(2) {
            self.check_queue_without_healthy_majority(id);
        }

        self.mend_disks();
        self.wait(RETURN_TIME);
        if self.ledger.features.are_used {
            // A follower counts a message that waits for its retry, and a leader does not.
            self.finish_jobs();
        }
        self.check_replicas_agree();
        for (queue, leader) in REPLICATED.into_iter().zip(leaders) {
            require!(self.leader_of(queue) == leader, Stuck, "{queue:?} has not returned to node {leader:?}");
        }
    }

    fn stored_backlog(&mut self, id: NodeId) -> StoredBacklog {
        let (node, address) = self.find(id, Queue::Backlog).unwrap();
        let report = node.shards[usize::from(address.shard())].shard.report_replica(address);
        let (last_index, applied) = report.map_or((0, 0), |it| (it.raft.last_index, it.applied));
        StoredBacklog { last_index, applied, depth: self.depth_on(id, Queue::Backlog) }
    }

    fn work_for(&mut self, time: Duration) {
        const ROUNDS: u32 = 10;
        for _ in 0..ROUNDS {
            self.act();
            self.wait(time / ROUNDS);
        }
    }

    fn check_leads_have_left(&mut self, id: NodeId) {
        for queue in REPLICATED {
            let leader = self.leader_of(queue);
            require!(
                leader.is_some_and(|it| it != id),
                Stuck,
                "{queue:?} is led by {leader:?}, with node {id} unhealthy"
            );
        }
        for other in self.ids().into_iter().filter(|other| *other != id) {
            let leader = self.node(other).unwrap().catalog_leader();
            require!(
                leader.is_some_and(|it| it != id),
                Stuck,
                "the catalog is led by {leader:?}, with node {id} unhealthy"
            );
        }
    }

    /// A node whose disk takes no writes may have lost its lease, so its own clients are left out.
    fn check_publishes_go_on(&mut self, id: NodeId, fault: BadDisk) {
        let needs_node = self.find(id, Queue::Classic).is_some_and(|(_, address)| !address.is_relayed());
        let mut expected = Vec::new();
        for node in self.ids().into_iter().filter(|node| *node != id || fault == BadDisk::Low) {
            expected.push((self.publish_once(node, Queue::Backlog), true));
            expected.push((self.publish_once(node, Queue::Classic), !needs_node));
        }
        self.wait(ANSWER_TIME);
        for (number, is_due) in expected {
            require!(self.ledger.is_confirmed(number) || !is_due, Stuck, "message {number} is not confirmed");
            require!(!self.ledger.is_confirmed(number) || is_due, Confirm, "message {number} is on an unhealthy node");
            self.ledger.coverage.count(if is_due { "confirmed beside a bad disk" } else { "blocked by a bad disk" });
        }
    }

    /// With every other node low on space too, the queue takes nothing and can still be consumed.
    fn check_queue_without_healthy_majority(&mut self, id: NodeId) {
        let others = Vec::from_iter(self.ids().into_iter().filter(|other| *other != id));
        // Clients that are still at work would take the message first.
        self.clients.iter_mut().for_each(|client| client.cancel());
        self.wait(ANSWER_TIME);
        let node = self.random.one_of(&others);
        self.publish_once(node, Queue::Work);
        self.wait(ANSWER_TIME);
        others.iter().for_each(|other| self.spoil_disk(*other, BadDisk::Low));
        self.wait(HANDOVER_TIME);

        let blocked = self.publish_once(node, Queue::Work);
        let getter = self.connect(node).expect("the node takes clients");
        getter.ask(&BasicGet { queue: short(Queue::Work.name()), no_ack: false }, Awaited::Get(Queue::Work));
        let getter = getter.id;
        self.wait(ANSWER_TIME);
        require!(!self.ledger.is_confirmed(blocked), Confirm, "message {blocked} is on unhealthy nodes");
        let Some(leader) = self.leader_of(Queue::Work) else { broken!(Stuck, "no leader without a healthy majority") };
        let stored = self.depth_on(leader, Queue::Work);
        let may_change = self.has_delayed_messages() || self.ledger.features.of(Queue::Work).ack_timeout.is_some();
        let getter = self.clients.iter_mut().find(|client| client.id == getter).expect("it is connected");
        require!(getter.awaited.is_empty(), Stuck, "a get has no answer without a healthy majority");
        let Some(&tag) = getter.held.keys().next().filter(|_| !may_change) else { return };
        getter.settle(tag, None, &mut self.ledger);
        self.wait(ANSWER_TIME);
        require!(self.depth_on(leader, Queue::Work) < stored, Stuck, "an acknowledgement has freed nothing");
        self.ledger.coverage.count("acknowledged without a healthy majority");
    }

    fn publish_once(&mut self, id: NodeId, queue: Queue) -> Number {
        require!(self.connect(id).is_some(), Stuck, "node {id} takes no client");
        let client = self.clients.last_mut().unwrap();
        client.publish(Some(queue), 20, false, &mut self.ledger);
        *client.unconfirmed.values().next().unwrap()
    }
}

/// Gives a cluster at rest, with the leader and the term of a queue.
fn at_rest(seed: u64) -> (World, (NodeId, u64)) {
    let mut world = three_nodes(seed);
    world.mend();
    world.wait(RETURN_TIME);
    let leader = leader_and_term(&mut world).unwrap();
    (world, leader)
}

fn leader_and_term(world: &mut World) -> Option<(NodeId, u64)> {
    let id = world.leader_of(Queue::Work)?;
    let (node, address) = world.find(id, Queue::Work)?;
    Some((id, node.shards[usize::from(address.shard())].shard.report_replica(address)?.term))
}

#[test]
fn a_slow_disk_keeps_its_leads() {
    let (mut world, leader) = at_rest(0);
    for _ in 0..10 {
        world.stall_disk(leader.0, world.now + Duration::from_secs(2));
        world.publish_once(leader.0, Queue::Work);
        world.wait(Duration::from_secs(2));
    }
    assert_eq!(leader_and_term(&mut world), Some(leader));
    world.finish();
}

#[test]
fn an_election_ends_although_every_sync_takes_seconds() {
    for seed in 0..4 {
        let (mut world, (leader, _)) = at_rest(seed);
        world.network.delay_max = 2;
        world.kill(leader, false);
        for host in world.hosts.values_mut() {
            host.disk.sync_time = Duration::from_secs(4);
        }
        world.wait(Duration::from_secs(90));
        let survivors = world.ids().into_iter().filter(|id| *id != leader);
        for id in survivors {
            assert!(world.node(id).unwrap().catalog_leader().is_some(), "seed {seed}");
        }
        world.wait(Duration::from_secs(90));
        assert!(world.leader_of(Queue::Work).is_some(), "seed {seed}");
        world.finish();
    }
}

#[test]
fn disks_that_hang_together_keep_their_leads() {
    for seed in 0..4 {
        let (mut world, leader) = at_rest(seed);
        world.ids().into_iter().for_each(|id| world.spoil_disk(id, BadDisk::Hung));
        world.publish_once(1, Queue::Work);
        world.wait(Duration::from_secs(20));
        assert_eq!(leader_and_term(&mut world), Some(leader));
        world.mend_disks();
        world.wait(Duration::from_secs(20));
        assert_eq!(leader_and_term(&mut world), Some(leader));
        world.finish();
    }
}

/// `wait` fails if the dead letter and the queue's front evict each other without end.
#[test]
fn dead_letters_that_wait_for_space_are_not_loaded_over_and_over() {
    for seed in 0..8 {
        let (mut world, (leader, _)) = at_rest(seed);
        world.connect(leader).unwrap();
        for size in [20, 300, 1500].repeat(20) {
            world.clients[0].publish(Some(Queue::Work), size, false, &mut world.ledger);
        }
        world.clients[0].consume(Queue::Work, 5, false);
        world.wait(Duration::from_secs(2));
        world.ids().into_iter().for_each(|id| world.spoil_disk(id, BadDisk::VeryLow));
        world.wait(Duration::from_secs(2));
        for round in 0..30 {
            let tag = *world.clients[0].held.keys().next_back().unwrap();
            world.clients[0].settle(tag, (round == 0).then_some(false), &mut world.ledger);
            world.wait(Duration::from_millis(100));
        }
        world.finish();
    }
}

#[test]
fn an_idle_leader_seldom_wakes_for_a_hung_follower() {
    let (mut world, (leader, _)) = at_rest(0);
    world.spoil_disk(leader % 3 + 1, BadDisk::Hung);
    world.publish_once(leader, Queue::Work);
    world.wait(RETURN_TIME);
    let mut wake_ups = BTreeSet::new();
    for _ in 0..100 {
        let (node, address) = world.find(leader, Queue::Work).unwrap();
        wake_ups.extend(node.shards[usize::from(address.shard())].deadline());
        world.wait(Duration::from_millis(100));
    }
    assert!(wake_ups.len() < 20, "{wake_ups:?}");
    world.finish();
}

#[test]
fn a_follower_under_an_alarm_drops_what_is_settled_and_takes_nothing_new() {
    let (mut world, (leader, _)) = at_rest(0);
    let follower = leader % 3 + 1;
    for _ in 0..5 {
        world.publish_once(leader, Queue::Work);
    }
    world.wait(ANSWER_TIME);
    world.spoil_disk(follower, BadDisk::VeryLow);
    world.wait(ANSWER_TIME);
    world.publish_once(leader, Queue::Work);
    world.connect(leader).unwrap().consume(Queue::Work, 0, false);
    world.wait(ANSWER_TIME);
    // The last of them is one that the follower never had.
    for tag in [1, 3, 6] {
        world.clients.last_mut().unwrap().settle(tag, None, &mut world.ledger);
    }
    world.publish_once(leader, Queue::Work);
    world.wait(2 * ANSWER_TIME);
    assert_eq!([leader, follower].map(|id| world.depth_on(id, Queue::Work)), [Some(4), Some(3)]);
    world.finish();
}

#[test]
fn a_queue_whose_needed_follower_has_no_room_to_catch_up_can_be_deleted() {
    let (mut world, _) = at_rest(0);
    let (queue, arguments) = (short(Queue::Passing.name()), Queue::Passing.arguments(3));
    let declare = QueueDeclare { queue, durable: true, arguments: arguments.as_table(), ..Default::default() };
    world.connect(1).unwrap().ask(&declare, Awaited::Anything);
    world.wait(ANSWER_TIME);
    let leader = world.leader_of(Queue::Passing).unwrap();
    let (full, lost) = (leader % 3 + 1, (leader + 1) % 3 + 1);
    world.spoil_disk(full, BadDisk::VeryLow);
    world.wait(ANSWER_TIME);
    let number = world.publish_once(leader, Queue::Passing);
    world.wait(ANSWER_TIME);
    assert!(world.ledger.is_confirmed(number));

    world.kill(lost, false);
    world.wait(HANDOVER_TIME);
    assert_eq!(world.depth_on(full, Queue::Passing), Some(0));
    world.connect(leader).unwrap().ask(&QueueDelete { queue, ..Default::default() }, Awaited::Anything);
    world.wait(Duration::from_secs(20));
    assert!(world.clients.last().unwrap().awaited.is_empty());
    assert!(world.find(full, Queue::Passing).is_none());
    world.finish();
}

#[test]
fn an_acknowledgement_behind_more_blocked_publishes_than_can_be_held_gets_through() {
    let (mut world, _) = at_rest(0);
    let host = (1..=3).find(|id| !world.find(*id, Queue::Classic).unwrap().1.is_relayed()).unwrap();
    let other = host % 3 + 1;
    world.spoil_disk(host, BadDisk::Low);
    world.publish_once(other, Queue::Work);
    world.clients[0].consume(Queue::Work, 0, false);
    world.wait(ANSWER_TIME);
    for _ in 0..20 {
        world.clients[0].publish(Some(Queue::Classic), 40_000, false, &mut world.ledger);
    }
    world.clients[0].settle(1, None, &mut world.ledger);
    world.wait(Duration::from_secs(10));
    assert_eq!(world.depth_on(other, Queue::Work), Some(1));
    world.wait(Duration::from_secs(10));
    assert_eq!(world.depth_on(other, Queue::Work), Some(0));
    assert!(world.depth_on(host, Queue::Classic).is_none_or(|depth| depth < 8));
    world.finish();
}
