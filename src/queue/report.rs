//! A queue's figures, for an operator. They are worked out when asked for, page by page.

use std::{cmp::Reverse, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    DropCounts, Queue,
    dispatcher::Dispatcher,
    head::{self, HeadTimestamp},
    levels::Levels,
    messages::Messages,
    timers::Timers,
    utilisation::Utilisation,
};
use crate::model::{ConsumerId, Reading, Timestamp};

const BLOCKED_GROUPS_MAX: usize = 5;
/// A queue counts as idle once nothing has happened for this long.
const IDLE_TIME_MIN: Duration = Duration::from_secs(1);

/// Sent between nodes by position: never reorder or change a field.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub ready: u64,
    pub unacked: u64,
    /// The sizes count only bodies. A message in a paged-out, partly settled page counts as the page's average.
    pub ready_bytes: u64,
    pub unacked_bytes: u64,
    /// Messages that are only on disk.
    pub paged_out: u64,
    pub memory: u64,
    pub consumers: u32,
    /// The single active consumer.
    pub active: Option<ConsumerId>,
    pub flows: Reading,
    /// It is sent beside the report, and only to nodes that ask for it.
    #[serde(skip)]
    pub undelivered: Undelivered,
    /// It is sent in the same way.
    #[serde(skip)]
    pub work: WorkReport,
    /// It is sent in the same way, so a node that has not asked does not know it.
    #[serde(skip)]
    pub activity: Option<Activity>,
}

/// How well a queue's consumers keep up.
#[derive(Clone, Serialize, Deserialize)]
pub struct Activity {
    /// The recent share of time in which no message waited for a consumer. It is 0 without consumers.
    pub utilisation: f64,
    pub idle_since: Option<Timestamp>,
    pub head_timestamp: HeadTimestamp,
    /// Consumers that have no unacknowledged deliveries are left out.
    pub unacked: Vec<(ConsumerId, u64)>,
}

impl Activity {
    pub(super) fn new(
        levels: &Levels,
        Dispatcher { consumers, deliveries, .. }: &Dispatcher,
        utilisation: Utilisation,
        last_used: Timestamp,
        now: Timestamp,
    ) -> Self {
        Self {
            utilisation: if consumers.count() > 0 { utilisation.read(now) } else { 0.0 },
            idle_since: idle_since(last_used.max(deliveries.meter.unchanged_since()), now),
            head_timestamp: head::timestamp(levels),
            unacked: consumers.unacked().collect(),
        }
    }
}

fn idle_since(last_active: Timestamp, now: Timestamp) -> Option<Timestamp> {
    (last_active + IDLE_TIME_MIN <= now).then_some(last_active)
}

/// The figures of due times, retries, ordered groups and de-duplication.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkReport {
    /// These wait for their due times or their retries.
    pub delayed: u64,
    /// A message that is moving between logs counts twice, until its copy is safe.
    pub delayed_bytes: u64,
    /// This is the wall clock's time. It is also `None` until a queue that has just been taken over has read it.
    pub next_due: Option<Timestamp>,
    /// This many publishes had a due time that the queue could not use.
    pub ignored_delays: u64,
    /// These ready messages are known to wait for an earlier one of their group.
    pub blocked: u64,
    /// These groups block the most messages. The largest comes first.
    pub blocked_groups: Vec<(String, u64)>,
    /// The queue looks for no more free groups until some message is settled.
    pub are_groups_full: bool,
    pub dedup_keys: u64,
    /// The shard sets this if its queues' keys have used up their share of memory.
    pub are_keys_full: bool,
    pub duplicates: u64,
}

impl WorkReport {
    fn new(messages: &Messages, timers: Option<&Timers>, delayed_bytes: u64) -> Self {
        let levels = &messages.levels;
        let mut report = Self {
            delayed: count_delayed(levels, timers),
            delayed_bytes,
            next_due: levels.first_retry(),
            dedup_keys: messages.keys.as_ref().map_or(0, |keys| keys.len() as u64),
            ..Self::default()
        };
        if let Some(Timers { delays, ignored_delays, duplicates, .. }) = timers {
            let next_due = report.next_due.into_iter().chain(delays.first_time()).min();
            report.next_due = next_due.filter(|time| *time > Timestamp::default());
            report.ignored_delays = *ignored_delays;
            report.duplicates = *duplicates;
        }
        for groups in levels.all().iter().filter_map(|level| level.groups.as_ref()) {
            report.blocked += groups.blocked();
            report.blocked_groups.extend(groups.most_blocked(BLOCKED_GROUPS_MAX));
            report.are_groups_full |= groups.is_full();
        }
        report.blocked_groups.sort_by_key(|(_, blocked)| Reverse(*blocked));
        report.blocked_groups.truncate(BLOCKED_GROUPS_MAX);
        report
    }
}

fn count_delayed(levels: &Levels, timers: Option<&Timers>) -> u64 {
    levels.retrying() + timers.map_or(0, |timers| timers.delays.count())
}

/// The messages that a queue has given up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Undelivered {
    pub parked: u64,
    /// These are on their way to a dead-letter exchange.
    pub dead_letters: u64,
    /// The shard sets this if its disk is low on space, so that dead letters may have to wait.
    pub is_disk_low: bool,
    /// The shard adds these, because they outlast a leader's term.
    pub dropped: DropCounts,
}

impl QueueReport {
    /// Gives the report of an empty queue that nobody has used since that time.
    pub fn of_unused(since: Timestamp, now: Timestamp) -> Self {
        let activity = Activity {
            utilisation: 0.0,
            idle_since: idle_since(since, now),
            head_timestamp: HeadTimestamp::Known(None),
            unacked: Vec::new(),
        };
        Self { activity: Some(activity), ..Self::default() }
    }

    pub fn head_timestamp(&self) -> Option<u64> {
        match self.activity.as_ref()?.head_timestamp {
            HeadTimestamp::Known(timestamp) => timestamp,
            HeadTimestamp::OnDisk => None,
        }
    }

    /// Counts the ready, unacknowledged and delayed messages.
    pub fn messages(&self) -> u64 {
        self.ready + self.unacked + self.work.delayed
    }

    /// Counts what a delayed exchange's queue holds, including the due messages that some target has yet to confirm.
    pub fn held_by_exchange(&self) -> u64 {
        self.work.delayed + self.undelivered.dead_letters
    }

    /// Fills in only the message counts and the flows, which takes no walk over retries, parked messages or groups.
    /// `dead_letters` is the number of messages that are on their way to a dead-letter exchange.
    pub(super) fn of_counts(
        Messages { levels, .. }: &Messages,
        dispatcher: &Dispatcher,
        timers: Option<&Timers>,
        dead_letters: u64,
        now: Timestamp,
    ) -> Self {
        let messages: u64 = levels.all().iter().map(|level| level.log().usage().messages).sum();
        let (ready, parked) = (levels.ready(), levels.parked());
        Self {
            ready,
            unacked: messages.saturating_sub(ready + parked + dead_letters + levels.retrying()),
            flows: dispatcher.deliveries.meter.read(now),
            undelivered: Undelivered { parked, dead_letters, ..Undelivered::default() },
            work: WorkReport { delayed: count_delayed(levels, timers), ..WorkReport::default() },
            ..Self::default()
        }
    }

    pub(super) fn new(
        stored: &Messages,
        dispatcher: &Dispatcher,
        timers: Option<&Timers>,
        dead_letters: u64,
        now: Timestamp,
    ) -> Self {
        let levels = &stored.levels;
        let (mut body_size, mut paged_out, mut parked_bytes, mut retry_bytes) = (0, 0, 0, 0);
        let mut memory = size_of::<Queue>();
        for level in levels.all() {
            let usage = level.log().usage();
            body_size += usage.body_size;
            paged_out += usage.paged_out;
            memory += usage.memory;
            for positions in level.parked.waiting().iter().cloned() {
                parked_bytes += level.log().body_size(positions);
            }
            for (positions, _) in level.retries.iter().flat_map(|retries| retries.waiting()) {
                retry_bytes += level.log().body_size(positions);
            }
        }
        let mut delayed_bytes = retry_bytes;
        for usage in levels.internal.with_delayed_messages().map(|log| log.usage()) {
            delayed_bytes += usage.body_size;
            paged_out += usage.paged_out;
        }
        memory += levels.internal.all().iter().map(|log| log.usage().memory).sum::<usize>();
        let ready_bytes = levels.ready_bytes();
        Self {
            ready_bytes,
            unacked_bytes: body_size.saturating_sub(ready_bytes + parked_bytes + retry_bytes),
            paged_out,
            memory: memory as u64,
            consumers: dispatcher.consumers.count(),
            active: dispatcher.consumers.active(),
            work: WorkReport::new(stored, timers, delayed_bytes),
            ..Self::of_counts(stored, dispatcher, timers, dead_letters, now)
        }
    }
}
