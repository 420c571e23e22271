//! Short scripts for the faults that seeds have found in clusters.

use std::time::Duration;

use rand::SeedableRng;
use shardmq::internals::{
    amqp::{TableBuf, Value, method::*},
    model::Timestamp,
};

use super::{network::pair, probe::Probe, queues::Queue, world::World};
use crate::{Random, history::any_limits, topology::short};

#[test]
fn a_waiting_node_keeps_its_replica_id() {
    let mut world = three_nodes(0);
    let ids = [(); 2].map(|()| {
        world.start(2);
        world.wait(Duration::from_secs(1));
        let id = world.node(2).unwrap().cluster().own;
        world.kill(2, true);
        id
    });
    assert_eq!(ids[0], ids[1]);
}

#[test]
fn no_cluster_is_founded_on_nodes_that_have_stored_nothing() {
    for seed in 0..4 {
        let mut world = three_nodes(seed);
        world.ids().into_iter().for_each(|id| world.start(id));
        for id in [2, 3] {
            world.stall_disk(id, Timestamp::NEVER);
        }
        world.wait(Duration::from_secs(2));
        assert_eq!(world.node(1).unwrap().cluster().membership.id, None);
        [2, 3].into_iter().for_each(|id| world.kill(id, true));
        world.finish();
    }
}

#[test]
fn a_queue_that_has_its_leader_back_needs_no_room_among_the_leaderless() {
    let (mut world, queue) = (three_nodes(0), Queue::Work.name());
    world.mend();
    let mut consumer = Probe::connect(1, &mut world).unwrap();
    consumer.ask(&BasicConsume { queue: short(queue), ..Default::default() }, &mut world);
    world.wait(Duration::from_secs(2));
    for id in [2, 3] {
        world.kill(id, false);
    }
    world.wait(Duration::from_secs(2));
    consumer.close(&mut world);
    world.wait(Duration::from_secs(2));
    world.mend();

    world.node(1).unwrap().pools.leaderless.set_max(0);
    let mut publisher = Probe::connect(1, &mut world).unwrap();
    publisher.publish(queue, 1, &mut world);
    world.wait(Duration::from_secs(2));
    publisher.listen(&mut world);
    assert_eq!(publisher.confirmed, Some(1));
}

#[test]
fn a_timed_out_delivery_fills_the_prefetch_while_a_cancel_awaits_a_commit() {
    let mut world = three_nodes(0);
    world.mend();
    let leader = world.leader_of(Queue::Work).unwrap();
    world.connect(leader).unwrap().consume_with(Queue::Work, 1, false, Some(Duration::from_millis(400)));
    let index = world.clients.len() - 1;
    for _ in 0..2 {
        world.clients[index].publish(Some(Queue::Work), 16, false, &mut world.ledger);
    }
    world.wait(Duration::from_millis(200));
    assert_eq!(world.clients[index].held.len(), 1);

    let stalled_until = world.now + Duration::from_millis(600);
    for follower in world.ids().into_iter().filter(|id| *id != leader) {
        world.stall_disk(follower, stalled_until);
    }
    world.clients[index].publish(Some(Queue::Work), 16, false, &mut world.ledger);
    world.clients[index].cancel();
    world.wait(Duration::from_secs(2));
    assert_eq!(world.clients[index].held.len(), 1);
}

#[test]
fn a_timed_out_delivery_fills_the_prefetch_while_a_cancelled_consumer_subscribes_again() {
    let mut world = three_nodes(0);
    world.mend();
    world.network.delay_max = 0;
    let leader = world.leader_of(Queue::Work).unwrap();
    let followers = Vec::from_iter(world.ids().into_iter().filter(|id| *id != leader));
    world.connect(followers[0]).unwrap().consume_with(Queue::Work, 1, false, Some(Duration::from_millis(1000)));
    world.connect(leader).unwrap();
    let (consumer, publisher) = (world.clients.len() - 2, world.clients.len() - 1);
    world.clients[publisher].publish(Some(Queue::Work), 16, false, &mut world.ledger);
    world.wait(Duration::from_millis(200));
    assert_eq!(world.clients[consumer].held.len(), 1);

    for follower in &followers {
        world.stall_disk(*follower, world.now + Duration::from_millis(1200));
    }
    world.clients[publisher].publish(Some(Queue::Work), 16, false, &mut world.ledger);
    world.cut(pair(leader, followers[0]), Duration::ZERO);
    world.wait(Duration::from_millis(600));
    world.clients[consumer].cancel();
    world.wait(Duration::from_secs(3));
    assert_eq!(world.clients[consumer].held.len(), 1);
}

#[test]
fn a_retry_that_comes_due_as_its_consumer_loses_its_link_goes_to_the_next() {
    for seed in 0..4 {
        let (mut world, queue) = (three_nodes(seed), short("retried"));
        world.mend();
        let mut probes = [1, 2, 3].map(|id| Probe::connect(id, &mut world).unwrap());
        let arguments = TableBuf::default()
            .with("x-delayed-retry-type", Value::text("all"))
            .with("x-delayed-retry-min", Value::I32(1000));
        let declare = QueueDeclare { queue, durable: true, arguments: arguments.as_table(), ..Default::default() };
        probes[0].ask(&declare, &mut world);
        world.wait(Duration::from_secs(2));
        probes.sort_by_key(|probe| probe.is_on_host_of("retried", &world));
        let [mut remote, _, mut local] = probes;
        remote.ask(&BasicConsume { queue, ..Default::default() }, &mut world);
        local.publish("retried", 1, &mut world);
        world.wait(Duration::from_millis(500));
        remote.ask(&BasicReject { delivery_tag: 1, requeue: true }, &mut world);
        world.wait(Duration::from_millis(500));

        world.hosts.get_mut(&local.node).unwrap().frozen_until = world.now + Duration::from_secs(1);
        world.kill(remote.node, false);
        world.wait(Duration::from_secs(2));
        local.ask(&BasicConsume { queue, ..Default::default() }, &mut world);
        world.wait(Duration::from_secs(5));
        local.listen(&mut world);
        assert!(local.received.contains(&1), "seed {seed}");
    }
}

pub(super) fn three_nodes(seed: u64) -> World {
    let mut random = Random::seed_from_u64(seed);
    let limits = any_limits(&mut random);
    World::new(random, 3, limits, None)
}
