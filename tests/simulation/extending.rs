//! An extension outlasts an ack time-out while another consumer waits. Few random histories come to that.

use std::time::Duration;

use crate::{
    assert_some_seed_breaks,
    clients::{Consumer, Request},
    coverage::Coverage,
    history::History,
    plant::Plant,
    script::{ROOMY, fill, take},
    topology::Slot,
    verdict::Broken,
};

#[test]
fn extended_delivery_times_out_at_its_new_deadline() {
    let coverage = play(0, None);
    assert!(coverage.of("extension") > 0 && coverage.of("ack time-out") > 0);
}

#[test]
fn catches_an_extension_that_moves_no_deadline() {
    assert_some_seed_breaks(Broken::Duplicated, |seed| play(seed, Some(Plant::IgnoredExtension)));
}

fn play(seed: u64, plant: Option<Plant>) -> Coverage {
    let slot = Slot::named(b"timeout").unwrap();
    let mut history = History::with_slots(seed, vec![slot]);
    let mut run = history.start(ROOMY).unwrap();
    run.machine.plant = plant;
    let (worker, other) = (fill(&mut run, slot, 1, 10), fill(&mut run, slot, 0, 0));
    take(&mut run, worker, slot);
    run.ask(other, Request::Consume(Consumer::of(slot)));
    let (channel, mut wire) = run.channel(worker);
    channel.extend(1, Duration::from_secs(5), &mut wire);
    run.finish();
    history.into_coverage()
}
