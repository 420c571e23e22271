//! How far a crash marks beyond the deliveries. Random histories have too few messages to reach the end of a window.

use std::time::Duration;

use crate::{
    clients::{Consumer, Request, Verdict},
    disk::Health,
    history::History,
    run::Run,
    script::{CRAMPED, ROOMY, fill, publish, script, settle, take},
};

const BACKLOG: usize = 300;
const WINDOW_MIN: u64 = 16;

#[test]
fn crash_marks_the_least_window_beyond_a_slow_consumer() {
    for (settings, loses_power) in [(ROOMY, false), (CRAMPED, true)] {
        script("plain", |history, slot| {
            let mut run = history.start(settings).unwrap();
            let line = fill(&mut run, slot, BACKLOG, 10);
            run.ask(line, Request::Qos { count: 1, global: false });
            run.ask(line, Request::Consume(Consumer::of(slot)));
            for tag in 1..=40 {
                run.wait(Duration::from_millis(100));
                settle(&mut run, line, tag, Verdict::Ack);
            }
            run.catch_up();
            let catalog = run.kill();
            history.restart(catalog, loses_power);
            assert!((1..=WINDOW_MIN).contains(&marks_by_crash(history)));
        });
    }
}

#[test]
fn window_of_a_burst_closes_once_its_reader_is_idle() {
    script("quorum", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let line = fill(&mut run, slot, BACKLOG, 10);
        (0..100).for_each(|_| take(&mut run, line, slot));
        run.wait(Duration::from_secs(2));
        let catalog = run.kill();
        history.restart(catalog, true);
        assert_eq!(marks_by_crash(history), 0);
    });
}

#[test]
fn crash_marks_everything_after_deliveries_from_a_full_disk() {
    script("plain", |history, slot| {
        let mut run = history.start(ROOMY).unwrap();
        let (publisher, line) = (fill(&mut run, slot, BACKLOG, 10), fill(&mut run, slot, 0, 0));
        run.machine.disk.set_health(Health::Full);
        // It is more than the journal has written ahead.
        publish(&mut run, publisher, slot, 1, 500_000);
        run.catch_up();
        (0..100).for_each(|_| take(&mut run, line, slot));
        let catalog = run.kill();
        history.restart(catalog, true);
        assert_eq!(marks_by_crash(history), BACKLOG as u64 - 100);
    });
}

/// Drains the broker, and counts the marked messages that nobody had had.
fn marks_by_crash(history: &mut History) -> u64 {
    history.start(ROOMY).map(Run::finish).unwrap();
    history.coverage().of("marked by a crash")
}
