//! How far a change of leader marks beyond the deliveries.

use std::time::Duration;

use shardmq::internals::{
    catalog::{ClusterChange, Command},
    model::NodeId,
};

use super::{queues::Queue, regressions::three_nodes, world::World};

const PREFETCH: u16 = 5;
const WINDOW_MIN: usize = 16;

#[test]
fn handover_marks_only_what_was_delivered() {
    for seed in 0..4 {
        let (mut world, leader) = work_with_a_consumer(seed);
        world.node(leader).unwrap().administer(Command::Cluster(ClusterChange::Drain(leader)));
        assert_eq!(marks_by_new_leader(world, leader), 0);
    }
}

#[test]
fn failover_marks_the_least_window_beyond_an_idle_consumer() {
    for seed in 0..4 {
        let (mut world, leader) = work_with_a_consumer(seed);
        world.kill(leader, true);
        assert!((1..=WINDOW_MIN).contains(&marks_by_new_leader(world, leader)));
    }
}

/// The consumer holds the first few messages. Gives the queue's leader too.
fn work_with_a_consumer(seed: u64) -> (World, NodeId) {
    let mut world = three_nodes(seed);
    world.mend();
    let id = world.ids()[seed as usize % 3];
    world.connect(id).unwrap().consume(Queue::Work, PREFETCH, false);
    for _ in 0..100 {
        world.clients[0].publish(Some(Queue::Work), 20, false, &mut world.ledger);
    }
    world.wait(Duration::from_secs(5));
    assert_eq!(world.clients[0].held.len(), usize::from(PREFETCH));
    let leader = world.leader_of(Queue::Work).unwrap();
    (world, leader)
}

/// Drains the queue, and counts the marked messages that nobody had had.
fn marks_by_new_leader(mut world: World, old_leader: NodeId) -> usize {
    world.wait(Duration::from_secs(8));
    assert!(world.leader_of(Queue::Work).is_some_and(|leader| leader != old_leader));
    world.mend();
    world.drain(Queue::Work);
    world.ledger.check_nothing_is_lost();
    world.ledger.marked_only(Queue::Work)
}
