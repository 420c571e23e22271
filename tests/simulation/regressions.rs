//! Short scripts for the faults that seeds have found, since any change makes a seed tell another story.

use std::time::Duration;

use shardmq::internals::{mail, store::SyncMode};

use crate::{
    clients::{Consumer, Request, Verdict},
    disk::Health,
    history::History,
    process::Settings,
    run::PATIENT_GRACE,
    script::{CRAMPED, ROOMY, fill, publish, script, settle, take},
    topology::Slot,
};

#[test]
fn input_is_left_unread_when_work_between_two_reads_has_sent_its_session_on_its_way() {
    script("transient", |history, slot| {
        let mut run = history.start(Settings { move_after: Some(1), ..ROOMY }).unwrap();
        for _ in 0..20 {
            let line = fill(&mut run, slot, 0, 0);
            run.machine.now = run.machine.now + Duration::from_secs(1);
            // Turn by turn, so that the other shard has answered before the session's own does.
            for turn in 0..8 {
                publish(&mut run, line, slot, 1, 0);
                run.process.favour(turn % 2);
                run.take_steps(3);
            }
            run.ask(line, Request::Purge(slot));
        }
        run.finish();
    });
}

#[test]
fn page_stays_in_memory_while_its_consumer_asks_for_a_slot_of_the_global_prefetch() {
    script("plain", |history, slot| {
        let mut run = history.start(CRAMPED).unwrap();
        let line = fill(&mut run, slot, 3, 2000);
        run.ask(line, Request::Qos { count: 1, global: true });
        run.ask(line, Request::Consume(Consumer::of(slot)));
        run.finish();
    });
}

#[test]
fn new_global_prefetch_lends_no_slot_until_every_queue_keeps_to_it() {
    let slots = ["plain", "transient", "priority"].map(|name| Slot::named(name.as_bytes()).unwrap());
    for seed in 0..60 {
        let mut history = History::with_slots(seed, slots.into());
        let mut run = history.start(Settings { shard_count: 4, ..ROOMY }).unwrap();
        let publishers = slots.map(|slot| fill(&mut run, slot, 0, 0));
        let line = fill(&mut run, slots[0], 0, 0);
        for (slot, tag) in slots.into_iter().zip(0..) {
            run.ask(line, Request::Consume(Consumer { tag, ..Consumer::of(slot) }));
        }
        run.catch_up();
        run.process.shuffle_speeds(run.machine);
        for (publisher, slot) in publishers.into_iter().zip(slots) {
            publish(&mut run, publisher, slot, 2, 0);
        }
        run.ask(line, Request::Qos { count: 1, global: true });
        run.finish();
    }
}

#[test]
fn second_delete_is_answered_only_once_the_queue_is_gone() {
    script("plain", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let lines = [fill(&mut run, slot, 1, 10), fill(&mut run, slot, 1, 10)];
        lines.into_iter().for_each(|line| run.ask(line, Request::Delete { slot, if_idle: false }));
        run.finish();
    });
}

#[test]
fn declare_sleeps_while_the_last_queue_of_its_name_waits_for_the_disk() {
    script("dlx", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let (deleter, declarer) = (fill(&mut run, slot, 1, 10), fill(&mut run, slot, 0, 0));
        take(&mut run, deleter, slot);
        run.machine.disk.set_health(Health::Full);
        settle(&mut run, deleter, 1, Verdict::Reject);
        run.ask(deleter, Request::Delete { slot, if_idle: false });
        run.catch_up();
        run.ask(declarer, Request::Declare(slot));
        run.catch_up();
        run.finish();
    });
}

#[test]
fn power_cut_with_sync_interval_loses_no_old_message_that_was_just_dead_lettered() {
    script("dlx", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        fill(&mut run, slot, 1, 10);
        let catalog = run.kill();
        history.restart(catalog, false);

        let mut run = history.start(Settings { sync: SyncMode::Interval, shard_count: 4, ..ROOMY }).unwrap();
        let line = fill(&mut run, slot, 0, 0);
        take(&mut run, line, slot);
        settle(&mut run, line, 1, Verdict::Reject);
        run.catch_up();
        run.wait(Duration::from_millis(20));
        let catalog = run.kill();
        history.restart(catalog, true);
        history.start(ROOMY).unwrap().finish();
    });
}

#[test]
fn receipt_for_an_operator_who_may_be_moving_messages_waits_for_a_sync_in_any_mode() {
    script("plain", |history, slot| {
        let mut run = history.start(Settings { sync: SyncMode::Interval, ..ROOMY }).unwrap();
        let line = fill(&mut run, slot, 0, 0);
        publish(&mut run, line, slot, 1, 10);
        run.catch_up();
        run.process.ask_as_operator(slot, |from, _| mail::Request::Receipt { from, barrier: 0, is_stored: true });
        run.catch_up();
        assert_eq!(run.process.answers_owed_to_operator, 0);
        let catalog = run.kill();
        history.restart(catalog, true);

        let mut process = history.start(ROOMY).unwrap().process;
        let queue = process.address_of(slot).unwrap();
        assert_eq!(process.shard(queue.shard().into()).report_queue(queue).map(|report| report.ready), Some(1));
    });
}

#[test]
fn stop_is_not_clean_while_a_deleted_queue_may_come_back() {
    script("plain", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let line = fill(&mut run, slot, 1, 10);
        take(&mut run, line, slot);
        run.process.writer.is_file_failing = true;
        run.ask(line, Request::Delete { slot, if_idle: false });
        run.catch_up();
        let catalog = run.stop(PATIENT_GRACE);
        history.restart(catalog, false);
        history.start(ROOMY).unwrap().finish();
    });
}

#[test]
fn files_that_a_failing_disk_would_not_remove_go_once_it_works() {
    script("plain", |history, slot| {
        let mut run = history.start(CRAMPED).unwrap();
        let line = fill(&mut run, slot, 40, 2000);
        run.machine.disk.set_health(Health::Flaky);
        publish(&mut run, line, slot, 40, 2000);
        run.ask(line, Request::Purge(slot));
        run.wait(Duration::from_secs(30));
        run.finish();
    });
}

#[test]
fn journal_lets_go_of_what_it_carried_for_a_queue_that_is_then_deleted() {
    script("plain", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        fill(&mut run, slot, 10, 2000);
        let catalog = run.kill();
        history.restart(catalog, false);

        let mut run = history.start(ROOMY).unwrap();
        let line = fill(&mut run, slot, 0, 0);
        run.ask(line, Request::Delete { slot, if_idle: false });
        run.finish();
    });
}

#[test]
fn journal_stays_small_under_acks_that_each_get_a_sync_of_their_own() {
    script("plain", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let line = fill(&mut run, slot, 250, 0);
        run.ask(line, Request::Consume(Consumer::of(slot)));
        for tag in 1..=250 {
            run.wait(Duration::from_millis(250));
            settle(&mut run, line, tag, Verdict::Ack);
        }
        // Two files at a time, each with zeros written ahead.
        let (size, size_max) =
            (run.machine.disk.sizes().values().sum::<usize>(), 2 * ((256 << 10) + 2 * ROOMY.limits.journal));
        assert!(size <= size_max, "{size} bytes");
        run.finish();
    });
}
