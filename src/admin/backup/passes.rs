//! The passes of a backup over all durable queues.
//!
//! A message that changes queues is in its new queue before it leaves the old one, so it always has a copy somewhere.
//! The first passes only follow each queue with a cursor, and may miss a message that keeps moving. The last pass holds
//! every queue, so that no copy leaves, and then reads each to its end. Whatever is queued at that moment is therefore
//! in the file. The releases say whether every hold has lasted; if not, the last pass is made again.
//!
//! The one exception is a dead letter that a full queue refuses and passes on. It is in no queue meanwhile, and no hold
//! can stop it. So the last pass lets those that are on their way arrive before it reads.

use std::{
    collections::BTreeMap,
    future,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::bail;
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Shared,
    cursor::{Cursor, HoldState, POLL_DELAY, Step},
};
use crate::{
    catalog::{Catalog, Command},
    mail::encode_to,
    store::Section,
};

const QUEUES_AT_ONCE: usize = 64;
/// After a pass that reads for no longer than this, the next will be short enough to hold the queues for.
const SHORT_PASS: Duration = Duration::from_millis(250);
/// The first hold may last this long, plus the time for each queue. It doubles whenever it has run out.
const HOLD_TIME: Duration = Duration::from_secs(5);
const HOLD_TIME_PER_QUEUE: Duration = Duration::from_millis(1);
const HOLD_TIME_MAX: Duration = Duration::from_secs(160);
/// Waiting for the messages that are already on their way only avoids duplicates and repeats, so it is brief.
const BUSY_TIME_MAX: Duration = Duration::from_secs(1);
const ALARM_CHECK_PERIOD: Duration = Duration::from_millis(500);
const ATTEMPTS_MAX: usize = 20;
const DEFINITIONS_SIZE: usize = 256 << 10;

pub(super) struct Passes<'a> {
    shared: &'a Shared,
    catalog: Arc<Catalog>,
    /// These are the durable queues of `catalog`, by id, and the deleted ones that are still held.
    cursors: BTreeMap<u64, Cursor>,
    /// Publishers are outrunning the backup, so it takes only dead letters and moved messages from now on.
    skips_publishes: bool,
    held_until: Instant,
}

enum Attempt {
    Complete,
    TooSlow,
    Broken,
}

impl<'a> Passes<'a> {
    pub(super) fn new(shared: &'a Shared, catalog: Arc<Catalog>) -> Self {
        Self { shared, catalog, cursors: BTreeMap::new(), skips_publishes: false, held_until: Instant::now() }
    }

    pub(super) async fn run(&mut self) -> anyhow::Result<()> {
        let mut hold_time = Duration::ZERO;
        for _ in 0..ATTEMPTS_MAX {
            self.catch_up().await?;
            let usual_time = HOLD_TIME + HOLD_TIME_PER_QUEUE * self.cursors.len() as u32;
            hold_time = hold_time.max(usual_time).min(HOLD_TIME_MAX);
            let alarm = await_alarm(self.shared, usual_time..hold_time);
            let attempt = tokio::select! {
                attempt = self.last_pass(hold_time) => attempt?,
                reason = alarm => bail!(
                    "its last pass has taken over {} s, and would keep a disk from being freed ({reason})",
                    usual_time.as_secs()
                ),
            };
            match attempt {
                Attempt::Complete => return self.write_end().await,
                Attempt::TooSlow if hold_time == HOLD_TIME_MAX => bail!(
                    "its last pass has taken over {} s: the reader is too slow for the rate of dead letters and moves",
                    HOLD_TIME_MAX.as_secs()
                ),
                Attempt::TooSlow => {
                    tracing::warn!(?hold_time, "the backup's hold has run out; it repeats its last pass");
                    hold_time *= 2;
                    self.skips_publishes = true;
                }
                Attempt::Broken => tracing::info!("a queue has lost the backup's hold; it repeats its last pass"),
            }
        }
        bail!("in each of {ATTEMPTS_MAX} attempts at its last pass, a queue changed its leader or passed messages on")
    }

    /// Releases the queues of a backup that has failed. Any that it cannot reach release themselves.
    pub(super) async fn abandon(mut self) {
        let mut releases = FuturesUnordered::new();
        let release_all = async {
            for cursor in self.cursors.values_mut() {
                if releases.len() == QUEUES_AT_ONCE {
                    releases.next().await;
                }
                releases.push(cursor.take(Step::Release, self.shared));
            }
            while releases.next().await.is_some() {}
        };
        timeout_at(self.held_until, release_all).await.ok();
    }

    /// Reads until little is left, or until the passes have stopped getting shorter.
    async fn catch_up(&mut self) -> anyhow::Result<()> {
        let mut previous = Duration::MAX;
        loop {
            self.list_queues(self.shared.operator.leased_catalog().await?);
            self.at_each_queue(Step::Survey).await?;
            let unread: u64 = self.cursors.values().map(|cursor| cursor.unread_messages).sum();
            let expected = self.shared.written.load(Relaxed) + unread;
            self.shared.expected.store(expected, Relaxed);
            self.shared.output.write(&Section::Progress { expected }, Bytes::new()).await?;

            let start = Instant::now();
            self.at_each_queue(Step::Read { skips_publishes: self.skips_publishes }).await?;
            let time = start.elapsed();
            let is_gaining = time < previous / 4 * 3;
            if time <= SHORT_PASS || (!is_gaining && self.skips_publishes) {
                return Ok(());
            }
            self.skips_publishes |= !is_gaining;
            previous = time;
        }
    }

    async fn last_pass(&mut self, hold_time: Duration) -> anyhow::Result<Attempt> {
        self.shared.output.write(&Section::LastPass, Bytes::new()).await?;
        for cursor in self.cursors.values_mut() {
            cursor.has_broken_hold = false;
        }
        let until = Instant::now() + hold_time;
        self.held_until = until;
        // Until a queue is held, it may pass a message to one that has been declared since the list was made.
        while self.hold_listed_queues(until).await? && !self.is_any_hold_broken() && Instant::now() < until {
            self.await_refusals(until).await?;
            self.list_queues(self.latest_catalog().await?);
        }
        if !self.is_any_hold_broken() {
            tracing::info!(queues = self.cursors.len(), "holding dead letters and moves for the backup's last pass");
            self.at_each_queue(Step::Finish { skips_publishes: self.skips_publishes, until }).await?;
        }
        let is_in_time = Instant::now() < until;
        self.at_each_queue(Step::Release).await?;
        Ok(if !is_in_time {
            Attempt::TooSlow
        } else if self.is_any_hold_broken() {
            Attempt::Broken
        } else {
            Attempt::Complete
        })
    }

    /// Returns whether any queue that was not held before may have passed a message on.
    async fn hold_listed_queues(&mut self, until: Instant) -> anyhow::Result<bool> {
        for cursor in self.cursors.values_mut() {
            cursor.may_have_handed_over = false;
        }
        self.at_each_queue(Step::Hold { until }).await?;
        let patience = Instant::now() + BUSY_TIME_MAX;
        while self.cursors.values().any(|cursor| cursor.hold == HoldState::Busy) && Instant::now() < patience {
            sleep(POLL_DELAY).await;
            self.at_each_queue(Step::Hold { until }).await?;
        }
        for cursor in self.cursors.values_mut().filter(|cursor| cursor.hold == HoldState::Busy) {
            cursor.hold = HoldState::StillBusy;
        }
        Ok(self.cursors.values().any(|cursor| cursor.may_have_handed_over))
    }

    /// Each round takes a refused dead letter at least one queue further, and no queue gets it twice. So one more round
    /// than there are refusing queues is enough, even if publishers keep sending new ones.
    async fn await_refusals(&mut self, until: Instant) -> anyhow::Result<()> {
        for round in 1.. {
            self.at_each_queue(Step::AwaitRefusals).await?;
            let refusers = self.cursors.values().filter(|cursor| cursor.has_refused).count();
            if round > refusers || self.is_any_hold_broken() || Instant::now() >= until {
                break;
            }
        }
        Ok(())
    }

    fn is_any_hold_broken(&self) -> bool {
        self.cursors.values().any(|cursor| cursor.has_broken_hold)
    }

    /// Gives a catalog with every queue that any node knows. A lease covers only the changes that have been answered.
    async fn latest_catalog(&self) -> anyhow::Result<Arc<Catalog>> {
        let operator = &self.shared.operator;
        if self.catalog.cluster.is_some() {
            operator.change(Command::All(Vec::new())).await?;
        }
        Ok(operator.handles.catalog())
    }

    fn list_queues(&mut self, catalog: Arc<Catalog>) {
        let mut earlier = std::mem::take(&mut self.cursors);
        for queue in catalog.durable_queues() {
            let id = queue.address.id();
            self.cursors.insert(id, earlier.remove(&id).unwrap_or_else(|| Cursor::new(queue.clone())));
        }
        self.cursors.extend(earlier.into_iter().filter(|(_, cursor)| cursor.hold != HoldState::None));
        self.catalog = catalog;
    }

    async fn at_each_queue(&mut self, step: Step) -> anyhow::Result<()> {
        let mut steps = FuturesUnordered::new();
        for cursor in self.cursors.values_mut() {
            if steps.len() == QUEUES_AT_ONCE {
                steps.next().await.transpose()?;
            }
            steps.push(cursor.take(step, self.shared));
        }
        while steps.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Writes the definitions as they were when the last queue was held.
    async fn write_end(&self) -> anyhow::Result<()> {
        let (catalog, output) = (&self.catalog, &self.shared.output);
        let mut data = Vec::new();
        for record in Vec::from_iter(catalog.records()) {
            encode_to(&mut data, &record);
            if data.len() >= DEFINITIONS_SIZE {
                output.write(&Section::Definitions, std::mem::take(&mut data).into()).await?;
            }
        }
        output.write(&Section::Definitions, data.into()).await?;
        let queues = catalog.durable_queues().filter(|queue| queue.spec.delayed_exchange().is_none()).count() as u64;
        let messages = self.shared.written.load(Relaxed);
        output.write(&Section::End { next_queue_id: catalog.next_queue_id(), queues, messages }, Bytes::new()).await
    }
}

/// Returns the reason for a disk alarm that any node has within `times` from now. A hold delays the deletion of a queue
/// that has dead letters, so a long one could keep a disk full.
async fn await_alarm(shared: &Shared, times: Range<Duration>) -> &'static str {
    let start = Instant::now();
    let mut time = times.start;
    while time < times.end {
        sleep_until(start + time).await;
        if let Some(reason) = shared.operator.health().await.reason() {
            return reason;
        }
        time += ALARM_CHECK_PERIOD;
    }
    future::pending().await
}
