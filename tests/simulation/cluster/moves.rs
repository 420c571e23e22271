//! Short scripts for replicas that move, come back to a node, or outlive their majority.

use std::time::Duration;

use shardmq::internals::{
    catalog::{ClusterChange, GroupChange, RebalanceChange},
    model::NodeId,
};

use super::{
    queues::Queue,
    rebalancing::{REPLICATED, Rebalancing},
    regressions::three_nodes,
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
fn a_replica_comes_back_whole_to_a_node_that_lost_power_while_it_discarded_one() {
    for seed in 0..12 {
        let mut world = with_a_backlog(seed);
        world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(3));
        while !world.placement(3, Queue::Backlog).unwrap().is_discarded_by(3) {
            world.wait(Duration::from_millis(1));
        }
        world.wait(Duration::from_millis(seed * 120));
        world.kill(3, true);
        world.mend();
        world.change_group(1, Queue::Backlog, GroupChange::AddReplica(3));
        world.wait_for("the replica is not added", |world| {
            world.placement(1, Queue::Backlog).unwrap().voters.len() == 3
        });

        // Only what node 3 reads from its disk is left to drain.
        world.kill(3, true);
        world.mend();
        for node in [1, 2] {
            world.change_group(1, Queue::Backlog, GroupChange::DeleteReplica(node));
        }
        world.wait_for("replicas stay", |world| world.placement(1, Queue::Backlog).unwrap().holders() == [3]);
        world.drain(Queue::Backlog);
        world.ledger.check_nothing_is_lost();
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

fn add_node(world: &mut World, node: NodeId) {
    world.change(1, ClusterChange::Add { node, address: format!("node{node}:1") });
    world.install(node);
    world.mend();
}
