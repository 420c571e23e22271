//! Short scripts for the faults that seeds have found. Each ends in a power cut, and the next start checks it.

use std::{ops::Range, time::Duration};

use shardmq::internals::{mail::QueueCall, model::Delay};

use super::{
    client::Client,
    message::{Number, Publish},
    simulation::Simulation,
};
use crate::{
    coverage::Coverage,
    disk::{Health, SimulatedDisk, Volume},
};

const SEEDS: u64 = 6;

#[test]
fn message_that_became_due_on_a_failing_disk_is_marked_after_a_crash() {
    script(0, |client, disk| deliver_after(client, || disk.set_health(Health::Full)));
}

#[test]
fn message_that_became_due_on_a_full_disk_is_marked_after_a_crash() {
    let coverage = script(32 << 10, |client, disk| deliver_after(client, || disk.set_volume(Volume::Contested)));
    assert!(coverage.of("messages waited for space") > 0);
}

#[test]
fn purge_on_a_full_disk_spares_a_message_that_became_due_and_is_unacknowledged() {
    script(32 << 10, |client, disk| {
        deliver_after(client, || disk.set_volume(Volume::Contested));
        client.purge(client.queues[0]);
        client.wait(Duration::from_secs(1));
    });
}

#[test]
fn checkpoint_doubles_no_message_that_became_due_just_before_its_queue_was_deleted() {
    let coverage = script(0, |client, _| {
        let queue = client.queues[0];
        publish(client, 0..3, Some(Duration::from_secs(1)));
        client.broker.catch_up();
        pass_time(client, Duration::from_secs(2));
        client.ask(queue, QueueCall::Count);
        client.delete(queue);
        // One of these shares the deleted queue's shard.
        (0..4).for_each(|_| client.declare(true, false, false));
        for round in 1..6 {
            publish(client, round * 60..(round + 1) * 60, None);
            pass_time(client, Duration::from_secs(2));
            client.broker.catch_up();
        }
    });
    assert!(coverage.of("checkpoint") > 0);
}

#[test]
fn delayed_messages_stay_sorted_when_a_crash_undoes_a_purge() {
    script(0, |client, _| {
        publish(client, 0..3, Some(Duration::from_secs(60)));
        client.broker.catch_up();
        client.purge(client.queues[0]);
        publish(client, 3..200, Some(Duration::from_secs(30)));
        for shard in 0..client.broker.shard_count() {
            while client.broker.run_job(shard) {}
        }
    });
}

fn script(spare_size: u64, play: impl Fn(&mut Client<'_>, &SimulatedDisk)) -> Coverage {
    let mut coverage = Coverage::default();
    for seed in 0..SEEDS {
        let mut simulation = Simulation::new(seed, None);
        simulation.disk.set_spare_size(spare_size);
        simulation.run_and_cut_power(|client, disk| {
            client.declare(true, false, false);
            play(client, disk);
        });
        coverage.add(std::mem::take(&mut simulation.coverage));
        simulation.drain();
    }
    coverage
}

fn deliver_after(client: &mut Client<'_>, fault: impl FnOnce()) {
    // The first of these is large, so that its copy does not fit in the journal's last block.
    publish(client, 60..63, Some(Duration::from_secs(1)));
    client.toggle_consumer(client.queues[0], 0);
    client.wait(Duration::from_millis(500));
    fault();
    client.wait(Duration::from_secs(3));
    assert!(!client.unacked.is_empty(), "the consumer waits for the disk");
}

/// Publishes to every queue.
fn publish(client: &mut Client<'_>, numbers: Range<Number>, delay: Option<Duration>) {
    let messages = numbers.map(|number| Publish { delay: delay.map(Delay::For), ..Publish::plain(number, true) });
    client.publish(&Vec::from_iter(messages), &client.queues.clone(), true);
}

/// Unlike [`Client::wait`], it leaves a deletion uncommitted.
fn pass_time(client: &mut Client<'_>, time: Duration) {
    client.broker.now = client.broker.now + time;
}
