//! Short scripts for replicas that move, come back to a node, or outlive their majority.

use std::time::Duration;

use shardmq::internals::{
    catalog::{Catalog, ClusterChange, Command, GroupChange, LogEnd, QueuePlacement, RebalanceChange, ReplicaMove},
    model::{FeatureLevel, NodeId, ReplicaId},
};

use super::{
    bad_disks::BadDisk,
    network::pair,
    queues::{Queue, first_commands},
    rebalancing::{REPLICATED, Rebalancing},
    regressions::three_nodes,
    work::Features,
    world::World,
};

#[test]
fn a_move_is_undone_when_its_target_dies() {
    for seed in 0..4 {
        let mut world = with_a_backlog(seed);
        world.rebalancing = Some(Rebalancing::new(true, None));
        add_node(&mut world, 4);
        world.change(1, ClusterChange::Rebalance(RebalanceChange::Start));
        let is_moving = |world: &mut World| {
            REPLICATED.into_iter().any(|queue| world.placement(1, queue).unwrap().group().current_move.is_some())
        };
        while !is_moving(&mut world) {
            world.wait(Duration::from_millis(1));
        }
        world.kill(4, true);
        world.wait_for("the rebalancing waits", |world| !world.node(1).unwrap().cluster().rebalance.is_active);
        for queue in REPLICATED {
            let voters = world.placement(1, queue).unwrap().voters;
            assert!(voters.len() == 3 && voters.iter().all(|voter| voter.node() != 4), "{queue:?} has {voters:?}");
        }
        world.finish();
    }
}

#[test]
fn a_rebalancing_goes_on_after_a_slow_restart_of_a_node_that_has_every_queue() {
    let mut world = with_a_backlog(0);
    add_node(&mut world, 4);
    world.change(2, ClusterChange::Rebalance(RebalanceChange::Start));
    world.kill(3, false);
    world.wait(Duration::from_secs(20));
    world.start(3);
    world.wait_for("the rebalancing does not end", |world| !world.node(2).unwrap().cluster().rebalance.is_active);
    world.check_replicas_are_even(2);
}

#[test]
fn a_target_whose_disk_ran_low_gets_no_replica_until_an_operator_asks_again() {
    let mut world = with_a_backlog(0);
    add_node(&mut world, 4);
    for node in 1..=3 {
        world.network.congested_until.insert(pair(node, 4), world.now + Duration::from_secs(4));
    }
    world.change(1, ClusterChange::Rebalance(RebalanceChange::Start));
    world.wait(Duration::from_secs(1));
    world.spoil_disk(4, BadDisk::Low);
    world.wait(Duration::from_secs(10));
    world.mend_disks();
    world.wait(Duration::from_secs(60));
    assert_eq!(world.node(1).unwrap().cluster().rebalance.replicas_moved, 0);
    world.rebalance(1);
    world.check_replicas_are_even(1);
}

#[test]
fn the_source_stays_if_the_target_dies_just_after_it_has_become_a_voter() {
    for seed in 0..3 {
        let mut world = with_a_backlog(seed);
        add_node(&mut world, 4);
        // A leader cannot remove itself, so the group still has the source when the target dies.
        let source = world.leader_of(Queue::Backlog).unwrap();
        let revision = world.placement(1, Queue::Backlog).unwrap().group().revision;
        let replica_move = ReplicaMove { from: Some(source), to: 4 };
        world.change_group(1, Queue::Backlog, GroupChange::BeginMove { revision, replica_move });
        await_placement(&mut world, source, |placement| placement.nodes.contains(&4));
        world.kill(4, false);
        world.wait(Duration::from_secs(20));
        assert_eq!(world.placement(1, Queue::Backlog).unwrap().voters.len(), 4);
        world.finish();
    }
}

#[test]
fn a_replica_comes_back_whole_to_a_node_that_lost_power_while_it_discarded_one() {
    for seed in 0..12 {
        let mut world = with_a_backlog(seed);
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(3));
        await_discard(&mut world, 3);
        world.wait(Duration::from_millis(seed * 120));
        world.kill(3, true);
        world.mend();
        add_replica_again(&mut world, 3);
        check_replica_is_whole(&mut world, 3);
    }
}

/// Both replicas have the same id, so each end could take the packets of the first for those of the second.
#[test]
fn a_replica_comes_back_whole_while_the_last_ones_packets_are_on_their_way() {
    for seed in 0..3 {
        let mut world = with_a_backlog(seed);
        let leader = world.leader_of(Queue::Backlog).unwrap();
        let follower = leader % 3 + 1;
        world.network.congested_until.insert(pair(leader, follower), world.now + Duration::from_secs(8));
        // The follower now lags, so the leader sends it heartbeats.
        world.connect(leader).unwrap();
        world.clients[1].publish(Some(Queue::Backlog), 1500, false, &mut world.ledger);
        world.wait(Duration::from_secs(1));
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(follower));
        await_discard(&mut world, follower);
        add_replica_again(&mut world, follower);
        world.wait(Duration::from_secs(8));
        check_replica_is_whole(&mut world, follower);
    }
}

/// A replica that forgot the removal would need the vote of the one that has been discarded.
#[test]
fn the_last_replica_goes_on_after_a_power_cut_just_as_the_other_is_discarded() {
    for seed in 0..6 {
        let (mut world, leader, follower) = with_two_replicas(seed);
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(follower));
        await_discard(&mut world, follower);
        world.kill(leader, true);
        world.mend();
        world.drain(Queue::Backlog);
        world.ledger.check_nothing_is_lost();
    }
}

/// Every queue that moves or grows from one replica has two for a moment.
#[test]
fn a_queue_goes_on_when_one_of_its_two_replicas_is_wiped() {
    for seed in 0..4 {
        let (mut world, leader, follower) = with_two_replicas(seed);
        let wiped = if seed % 2 == 0 { leader } else { follower };
        world.kill(wiped, true);
        world.install(wiped);
        world.mend();
        world.wait_for("the replica is not rebuilt", |world| {
            let replica = world.node(wiped).unwrap().cluster().own;
            world.placement(wiped, Queue::Backlog).unwrap().voters.contains(&replica)
        });
        check_replica_is_whole(&mut world, wiped);
    }
}

/// Of two replicas, each has every confirmed message.
#[test]
fn a_queue_goes_on_from_the_replica_that_outlives_its_majority() {
    for seed in 0..6 {
        let mut world = with_a_backlog(seed);
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(1));
        world.wait(Duration::from_secs(5));
        world.kill(3, true);
        world.hosts.remove(&3);
        world.wait(Duration::from_secs(8));
        world.change(1, ClusterChange::Remove { node: 3, drops_queues: true });
        world.wait_for("the node stays", |world| world.node(1).unwrap().cluster().member(3).is_none());
        world.kill(2, true);
        world.mend();
        world.drain(Queue::Backlog);
        world.ledger.check_nothing_is_lost();
    }
}

#[test]
fn a_salvage_does_not_choose_a_log_that_has_been_wiped_since_it_was_reported() {
    let mut catalog = Catalog::of_node(ReplicaId::new(1, 1), 1, 1);
    let members = (1..=4).map(|node| (node, (format!("node{node}:1"), ReplicaId::new(node, 1))));
    catalog.bootstrap(1, members.collect(), FeatureLevel::CURRENT);
    let declaration =
        first_commands(4, &Features::default()).into_iter().find(|command| matches!(command, Command::DeclareQueue(_)));
    catalog.apply(&declaration.unwrap(), &mut Vec::new()).unwrap();
    let queue = catalog.queue_addresses().next().unwrap().id();

    let wipe = |node| ClusterChange::SetReplicaId(ReplicaId::new(node, 2));
    let report = |node, index| ClusterChange::Group {
        queue,
        change: GroupChange::ReportLogEnd(node, LogEnd { term: 1, index }),
    };
    for change in [wipe(1), wipe(2), report(3, 9), wipe(3), report(1, 0), report(2, 0), report(4, 8), report(3, 0)] {
        catalog.apply(&Command::Cluster(change), &mut Vec::new()).unwrap();
    }
    assert_eq!(catalog.cluster.unwrap().placement(queue).unwrap().voters, [ReplicaId::new(4, 1)]);
}

fn with_a_backlog(seed: u64) -> World {
    let mut world = three_nodes(seed);
    world.mend();
    world.connect(1).unwrap();
    for _ in 0..60 {
        world.clients[0].publish(Some(Queue::Backlog), 1500, false, &mut world.ledger);
    }
    world.wait(Duration::from_secs(5));
    assert!(world.clients[0].unconfirmed.is_empty());
    // A move then takes long enough to be interrupted.
    world.network.delay_max = 10;
    world
}

/// Returns the nodes of the backlog's leader and of its only follower.
fn with_two_replicas(seed: u64) -> (World, NodeId, NodeId) {
    let mut world = with_a_backlog(seed);
    let leader = world.leader_of(Queue::Backlog).unwrap();
    let follower = leader % 3 + 1;
    world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(follower % 3 + 1));
    world.wait(Duration::from_secs(5));
    (world, leader, follower)
}

fn await_discard(world: &mut World, node: NodeId) {
    await_placement(world, node, |placement| placement.is_discarded_by(node));
}

/// Returns within a millisecond of when the node's catalog shows that of the backlog.
fn await_placement(world: &mut World, node: NodeId, is_done: impl Fn(&QueuePlacement) -> bool) {
    let deadline = world.now + Duration::from_secs(30);
    while !is_done(&world.placement(node, Queue::Backlog).unwrap()) {
        assert!(world.now < deadline, "the placement on node {node} does not change");
        world.wait(Duration::from_millis(1));
    }
}

fn add_replica_again(world: &mut World, node: NodeId) {
    world.wait_for("the replica is not added", |world| {
        world.change_group(1, Queue::Backlog, GroupChange::AddReplica(node));
        world.placement(node, Queue::Backlog).unwrap().voters.len() == 3
    });
}

/// Leaves only what the node reads from its disk, and drains that.
fn check_replica_is_whole(world: &mut World, node: NodeId) {
    world.kill(node, true);
    world.mend();
    for other in world.ids().into_iter().filter(|other| *other != node) {
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(other));
    }
    world.wait_for("replicas stay", |world| world.placement(1, Queue::Backlog).unwrap().holders() == [node]);
    world.drain(Queue::Backlog);
    world.ledger.check_nothing_is_lost();
}

fn add_node(world: &mut World, node: NodeId) {
    world.change(1, ClusterChange::Add { node, address: format!("node{node}:1") });
    world.install(node);
    world.mend();
}
