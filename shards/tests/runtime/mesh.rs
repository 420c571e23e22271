//! Batches between shards.

use std::sync::Arc;

use shardmq_shards::{Driver, Mesh};

use crate::{next_batch, run_shards};

on_each_driver!(batches_from_each_sender_arrive_in_order,);

fn batches_from_each_sender_arrive_in_order(driver: Driver) {
    const SHARDS: usize = 4;
    const ROUNDS: usize = 2000;
    let (mesh, inboxes) = Mesh::new(SHARDS);
    let tasks = inboxes.into_iter().enumerate().map(|(shard, mut inbox)| {
        let mesh = mesh.clone();
        async move |mut reactor| {
            let mut received = vec![Vec::new(); SHARDS];
            for round in 0..ROUNDS {
                for receiver in 0..SHARDS {
                    mesh.send(receiver, (shard, round));
                }
                for _ in 0..SHARDS {
                    let (sender, round) = next_batch(&mut reactor, &mut inbox).await;
                    received[sender].push(round);
                }
            }
            received
        }
    });

    for (shard, received) in run_shards(driver, tasks).iter().enumerate() {
        assert!(received.iter().all(|rounds| rounds.iter().copied().eq(0..ROUNDS)), "at shard {shard}");
    }
}

#[test]
fn batch_for_a_stopped_shard_is_dropped() {
    let (mesh, inboxes) = Mesh::new(1);
    drop(inboxes);
    let batch = Arc::new(());
    mesh.send(0, batch.clone());
    assert_eq!(Arc::strong_count(&batch), 1);
}
