//! A shard's queues together with their store.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

#[cfg(feature = "internals")]
use super::in_flight::InFlight;
use super::{
    checkpoint::Checkpoint,
    cluster::{Clustered, ReplicaReport},
    conversions::Conversions,
    memory::Memory,
    overdraft::Overdraft,
    pending_replies::PendingReplies,
    table::{BUDGET, QueueTable},
    turn::Turn,
};
use crate::{
    catalog::{Catalog, Cluster, ClusterHealth},
    mail::{Batch, Outbox, PeerEvent},
    model::{QueueAddress, ShardId, Timestamp},
    queue::{Context, DeadLetterPublisher, DropReason, Drops, FlowControl, Queue, QueueReport},
    replication::Replay,
    store::{DiskSpace, InheritedJournals, Job, Limits, RecoveredQueue, Report, SegmentReport, SegmentResult, Store},
};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);
/// The wall clock counts as set when it is off by this many milliseconds. Less may be a pause between two readings.
const CLOCK_STEP_MIN: u64 = 250;

/// A shard takes this state over from earlier runs.
#[derive(Default)]
pub struct RecoveredShard {
    pub queues: Vec<(QueueAddress, RecoveredQueue, Replay)>,
    /// All shards share these journals.
    pub journals: Arc<InheritedJournals>,
    pub overdraft: Overdraft,
}

/// After handing over a batch, a report or a peer event, call [`maintain`](Self::maintain).
pub struct Queues {
    table: QueueTable,
    shared: Shared,
    replies: PendingReplies,
    memory: Memory,
    checkpoint: Checkpoint,
    conversions: Conversions,
    /// The publishes since the last dispatch have added this much to its budget.
    earned_budget: usize,
    /// This is `None` while nothing has happened since the last housekeeping, so that an idle shard sleeps.
    housekeeping_at: Option<Timestamp>,
    journaled_at_housekeeping: u64,
    /// The disk work of these queues failed. They try again at the next housekeeping.
    failed: Vec<QueueAddress>,
    failed_removals: Vec<Job>,
    /// This is `None` outside a cluster.
    pub(super) cluster: Option<Box<Clustered>>,
}

/// All of a shard's queues use these.
struct Shared {
    store: Store,
    flow_control: FlowControl,
    dead_letter_publisher: DeadLetterPublisher,
    drops: Drops,
}

impl Shared {
    fn context<'a>(&'a mut self, catalog: &'a Catalog, outbox: &'a mut Outbox, now: Timestamp) -> Context<'a> {
        let Self { store, flow_control, dead_letter_publisher, drops } = self;
        Context { now, catalog, outbox, store, flow_control, dead_letter_publisher, drops, budget: BUDGET }
    }
}

impl Queues {
    pub fn new(
        shard: ShardId,
        limits: Limits,
        recovered_shard: RecoveredShard,
        catalog: &Catalog,
        now: Timestamp,
    ) -> Self {
        let mut table = QueueTable::default();
        let mut store = Store::new(limits);
        let mut cluster = catalog.cluster.is_some().then(|| Box::new(Clustered::new(shard, catalog, now)));
        table.set_quorum_status(catalog.cluster.as_ref().map(Cluster::quorum_status).unwrap_or_default(), catalog, now);
        for (address, recovered, replay) in recovered_shard.queues {
            if let Some(cluster) = cluster.as_mut().filter(|_| address.is_replicated()) {
                cluster.recover(address, replay, &mut store);
            }
            table
                .get_and_mark_dirty(address, catalog, now)
                .expect("the catalog has the queue")
                .recover(recovered, &mut store);
        }
        store.shared_bodies.end_recovery();
        // A queue with `x-expires` must expire even if nobody ever asks for it.
        let expiring = catalog.queue_addresses().filter(|address| address.shard() == shard && !address.is_relayed());
        for address in expiring
            .filter(|address| catalog.queue(*address).is_some_and(|queue| queue.rules.settings.expires.is_some()))
        {
            table.get_and_mark_dirty(address, catalog, now);
        }
        Self {
            table,
            shared: Shared {
                store,
                flow_control: FlowControl::default(),
                dead_letter_publisher: DeadLetterPublisher::new(cluster.is_some()),
                drops: Drops::default(),
            },
            replies: PendingReplies::default(),
            memory: Memory::default(),
            checkpoint: Checkpoint::new(recovered_shard.journals, recovered_shard.overdraft),
            conversions: Conversions::default(),
            earned_budget: 0,
            housekeeping_at: Some(Timestamp::default()),
            journaled_at_housekeeping: 0,
            failed: Vec::new(),
            failed_removals: Vec::new(),
            cluster,
        }
    }

    pub fn store(&mut self) -> &mut Store {
        &mut self.shared.store
    }

    /// Carries out the batch's requests. Call [`dispatch`](Self::dispatch) after one or more batches, with the same
    /// catalog and time.
    pub fn carry_out(&mut self, batch: &mut Batch, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        if batch.requests.is_empty() {
            return;
        }
        self.in_cluster(catalog, outbox, now, |cluster, turn| cluster.take_requests(batch, turn));
        let context = self.shared.context(catalog, outbox, now);
        let mut turn = Turn { table: &mut self.table, replies: &mut self.replies, context };
        turn.carry_out(&mut batch.requests, &mut batch.published);
        self.earned_budget += turn.context.budget.saturating_sub(BUDGET);
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
    }

    pub fn dispatch(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let budget = BUDGET + mem::take(&mut self.earned_budget);
        self.table.dispatch(&mut Context { budget, ..self.shared.context(catalog, outbox, now) });
    }

    /// Converts the shard's queues that `catalog` shows converted and `earlier` does not. Call it before anything else
    /// is done with the new catalog.
    pub fn follow_conversions(&mut self, earlier: &Catalog, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let shard = outbox.shard();
        for (before, converted) in catalog.converted_since(earlier).into_iter().filter(|(it, _)| it.shard() == shard) {
            let address = converted.address;
            if before.is_relayed() {
                self.in_cluster(catalog, outbox, now, |cluster, _| cluster.convert_proxy(address));
            } else if let Some(queue) = self.table.get_and_mark_dirty(address, catalog, now) {
                queue.begin_conversion(converted, &mut self.shared.context(catalog, outbox, now));
                self.conversions.add(address, &mut self.shared.store);
                self.in_cluster(catalog, outbox, now, |cluster, turn| cluster.convert_hosted(before, address, turn));
            }
        }
    }

    pub fn is_converting(&self, address: QueueAddress) -> bool {
        self.table.live(address).is_some_and(|queue| queue.is_converting())
    }

    pub fn take_peer_event(&mut self, event: PeerEvent, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        self.in_cluster(catalog, outbox, now, |cluster, turn| cluster.receive(event, turn));
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
    }

    #[inline]
    fn in_cluster(
        &mut self,
        catalog: &Catalog,
        outbox: &mut Outbox,
        now: Timestamp,
        work: impl FnOnce(&mut Clustered, &mut Turn<'_>),
    ) {
        if let Some(cluster) = &mut self.cluster {
            let context = self.shared.context(catalog, outbox, now);
            work(cluster, &mut Turn { table: &mut self.table, replies: &mut self.replies, context });
        }
    }

    pub fn take_report(&mut self, report: Report, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
        match report {
            Report::Journaled { serial } | Report::JournaledWithoutMessages { serial, .. } => {
                let waiting = match report {
                    Report::JournaledWithoutMessages { unconfirmed, .. } => Some(unconfirmed),
                    _ => None,
                };
                let has_messages = waiting.is_none();
                self.replies.journaled(serial, has_messages);
                self.shared.store.set_waiting_messages(serial, waiting);
                self.checkpoint.journaled(serial);
                if has_messages {
                    self.conversions.journaled(serial);
                }
                if let Some(cluster) = &mut self.cluster {
                    cluster.journaled(serial);
                }
                for address in self.shared.store.unsynced.journaled(serial, has_messages) {
                    if let Some(queue) = self.table.stored(address) {
                        queue.take_journal_report(&mut self.shared.context(catalog, outbox, now));
                    }
                    self.table.get_and_mark_dirty(address, catalog, now);
                }
                let are_windows_restored = self.shared.store.windows.journaled(serial);
                if are_windows_restored {
                    let mut context = self.shared.context(catalog, outbox, now);
                    for queue in self.table.queues_mut() {
                        queue.restore_window(&mut context);
                    }
                    self.shared.store.await_sync();
                }
                self.resume_deliveries(catalog, outbox, now);
            }
            Report::CopiesRefused => self.checkpoint.note_failure(now),
            Report::WindowsVoided { number } => {
                if self.shared.store.windows.are_enforced() {
                    // The report of this sync will say that the journal takes writes again.
                    self.shared.store.await_sync();
                }
                self.shared.store.windows.void(number);
                // Their deliveries need not wait for the sync of their messages either.
                for address in self.shared.store.unsynced.queues() {
                    self.table.get_and_mark_dirty(address, catalog, now);
                }
                self.resume_deliveries(catalog, outbox, now);
            }
            Report::NotRemoved(job) => self.retry_removal(*job),
            Report::Purged { is_complete } => {
                if let Some(cluster) = &mut self.cluster {
                    cluster.discards().purged(is_complete, catalog.own_node(), outbox, now);
                }
            }
            Report::Segments { reports, clean_up } => {
                if let Some(job) = clean_up {
                    self.retry_removal(*job);
                }
                for report in reports {
                    self.take_segment_report(report, catalog, outbox, now);
                }
                self.resume_loads(catalog, outbox, now);
            }
        }
    }

    fn retry_removal(&mut self, job: Job) {
        self.failed_removals.push(job);
        if let Some(cluster) = &mut self.cluster {
            cluster.discards().note_failed_removal();
        }
    }

    fn take_segment_report(&mut self, report: SegmentReport, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let SegmentReport { queue: address, first, result } = report;
        let must_retry = matches!(result, SegmentResult::Written(None) | SegmentResult::Loaded(None));
        match result {
            SegmentResult::Written(size) => self.checkpoint.segment_written(size.is_some(), now),
            SegmentResult::Shrunk(_) => self.shared.store.rewrites -= 1,
            SegmentResult::Persisted(None) => self.conversions.note_failure(now),
            SegmentResult::Persisted(Some(_)) => {}
            SegmentResult::Loaded(_) => self.shared.store.loads.end(),
        }
        if let Some(queue) = self.table.stored(address) {
            queue.messages_mut().levels.take_report(first, result, &mut self.shared.store);
        }
        if must_retry {
            self.failed.push(address);
        } else {
            self.resume(address, catalog, outbox, now);
        }
    }

    /// Resumes the queues that have waited for their delivery windows.
    fn resume_deliveries(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        while let Some(address) = self.shared.store.windows.next_to_resume() {
            self.table.get_and_mark_dirty(address, catalog, now);
        }
        self.table.dispatch(&mut self.shared.context(catalog, outbox, now));
    }

    /// The wall clock is now this many milliseconds ahead of `now`. Queues store that, so that their messages have the
    /// right age for a later run or leader. Due times follow the wall clock at once.
    #[inline]
    pub fn set_clock_offset(&mut self, offset: i64, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        if offset.abs_diff(self.shared.store.clock_offset) >= CLOCK_STEP_MIN {
            self.shared.store.clock_offset = if offset.unsigned_abs() < CLOCK_STEP_MIN { 0 } else { offset };
            for address in self.table.addresses().collect::<BTreeSet<_>>() {
                if let Some(queue) = self.table.get_and_mark_dirty(address, catalog, now) {
                    queue.refresh_metadata();
                }
            }
            self.table.dispatch(&mut self.shared.context(catalog, outbox, now));
        }
    }

    /// Dead letters wait while the node has no lease.
    pub(super) fn set_lease(&mut self, has_lease: bool, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        if !has_lease {
            return self.shared.dead_letter_publisher.lose_lease();
        }
        let (blocked, refused) = self.shared.dead_letter_publisher.regain_lease();
        let mut context = self.shared.context(catalog, outbox, now);
        for (address, message) in refused {
            match self.table.get_and_mark_dirty(address, catalog, now) {
                Some(queue) => queue.dispose_of_refused(message.view(), &mut context),
                None => context.count_drops(address, DropReason::Refused, 1),
            }
        }
        for address in blocked {
            self.table.get_and_mark_dirty(address, catalog, now);
        }
        self.table.dispatch(&mut context);
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
    }

    /// Says how much of the disk dead letters, checkpoints and paging may use.
    pub fn set_disk_space(&mut self, space: DiskSpace, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let earlier = mem::replace(&mut self.shared.store.space, space);
        let allowance = space.is_low.then_some(space.for_dead_letters);
        let blocked = self.shared.dead_letter_publisher.set_disk_allowance(allowance);
        if !earlier.is_low && !space.is_low {
            return;
        }
        // The rewrites that the disk had no room for are tried again.
        self.shared.store.has_sparse_segments |= earlier.is_low != space.is_low;
        let dead: BTreeSet<_> = self.table.dead().collect();
        for address in blocked.into_iter().chain(dead) {
            self.table.get_and_mark_dirty(address, catalog, now);
        }
        self.table.dispatch(&mut self.shared.context(catalog, outbox, now));
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
    }

    /// Dead letters wait while their targets need an unhealthy node.
    pub(super) fn set_health(&mut self, health: &ClusterHealth) {
        self.shared.dead_letter_publisher.set_health(health);
    }

    pub fn drops(&self) -> &Drops {
        &self.shared.drops
    }

    /// Dispatches at once, so that a loaded page is used before it can be evicted again.
    fn resume(&mut self, address: QueueAddress, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        self.table.get_and_mark_dirty(address, catalog, now);
        self.table.dispatch(&mut self.shared.context(catalog, outbox, now));
        self.in_cluster(catalog, outbox, now, |cluster, turn| cluster.resume_snapshots(address, turn));
    }

    /// Has the queues ask again for the loads that had to wait for room.
    fn resume_loads(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let mut pages = self.shared.store.loads.take_deferred();
        while self.shared.store.loads.has_room(&self.shared.store.limits)
            && let Some((address, first)) = pages.pop_front()
        {
            if let Some(queue) = self.table.stored(address) {
                queue.messages_mut().levels.take_report(first, SegmentResult::Loaded(None), &mut self.shared.store);
                self.resume(address, catalog, outbox, now);
            }
        }
        self.shared.store.loads.defer_again(pages);
    }

    /// Serves the queues that are due. Call it once a turn, so that mass expiry leaves room for other work.
    pub fn tick(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        if self.table.deadline().is_some_and(|deadline| deadline <= now) {
            self.table.tick(&mut self.shared.context(catalog, outbox, now));
            self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
        }
    }

    /// Returns `None` for a queue that is deleted, or that nobody has used yet.
    pub fn report(&self, address: QueueAddress, now: Timestamp) -> Option<QueueReport> {
        self.table.live(address).map(|queue| queue.report(now))
    }

    pub(super) fn report_counts(&self, address: QueueAddress, now: Timestamp) -> Option<QueueReport> {
        self.table.live(address).map(|queue| queue.report_counts(now))
    }

    /// Returns the queue if its bytes count on this node. Of a quorum queue's replicas, only one counts.
    pub(super) fn counted(&self, address: QueueAddress) -> Option<&Queue> {
        let stands_in = || self.cluster.as_ref().is_some_and(|cluster| cluster.stands_in_for_leader(address));
        self.table.live(address).filter(|queue| !queue.messages().is_follower() || stands_in())
    }

    pub fn report_replica(&self, address: QueueAddress) -> Option<ReplicaReport> {
        self.cluster.as_ref()?.report(address)
    }

    pub fn has_dead_letters_in_flight(&self) -> bool {
        !self.shared.dead_letter_publisher.is_idle()
    }

    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> InFlight {
        InFlight {
            delivery_windows: self.shared.flow_control.count(),
            send_windows: self.cluster.as_ref().map_or(0, |cluster| cluster.in_flight()),
            dead_letter_credit: self.shared.dead_letter_publisher.credit_in_use(),
            dead_queues: self.table.addresses().filter(|address| self.table.live(*address).is_none()).count(),
            ..Default::default()
        }
    }

    /// Keeps memory and the journal in bounds, and sends what no longer has to wait.
    pub fn maintain(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let has_lost_durable_queue = self.table.reap(catalog, &mut self.shared.store);
        if has_lost_durable_queue {
            self.checkpoint.note_lost_queue();
            self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
        }
        if !self.table.drops_in_doubt.is_empty() {
            let (quorum_status, store) = (self.table.quorum_status(), &mut self.shared.store);
            self.table.drops_in_doubt.resolve(catalog, quorum_status, &mut self.replies, store, outbox);
        }
        if self.housekeeping_at.is_some_and(|due| due <= now) {
            self.housekeeping_at = None;
            self.housekeeping(catalog, outbox, now);
        }
        self.in_cluster(catalog, outbox, now, Clustered::advance);
        self.checkpoint.advance(&mut self.table, self.cluster.as_deref_mut(), &mut self.shared.store, now);
        self.conversions.advance(&mut self.table, &mut self.shared.store, outbox, now);
        if let Some(cluster) = &mut self.cluster {
            let (has_failed_removals, store) = (!self.failed_removals.is_empty(), &mut self.shared.store);
            cluster.discards().advance(has_failed_removals, &mut self.checkpoint, &mut self.table, store, now);
        }
        self.memory.enforce(&mut self.table, &mut self.shared.store, self.failed.is_empty(), now);
        self.shared.store.throttled_until.take_if(|until| *until <= now);
        let is_behind = Memory::is_behind(&self.shared.store, self.failed.is_empty());
        while self.replies.has_any_to_release(is_behind) {
            self.replies.release(is_behind, outbox);
            self.in_cluster(catalog, outbox, now, Clustered::advance);
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        let of_cluster = self.cluster.as_ref().and_then(|cluster| cluster.deadline(&self.shared.store));
        [
            self.table.deadline(),
            self.housekeeping_at,
            self.checkpoint.deadline(),
            self.conversions.deadline(),
            self.shared.store.deadline(),
            self.shared.store.throttled_until,
            of_cluster,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Records the state that is saved only at a clean stop. The store's next append is the last.
    pub fn stop(&mut self) {
        for queue in self.table.queues() {
            queue.messages().record_deliveries(&mut self.shared.store);
        }
        if self.shared.store.journaled() > 0 {
            self.shared.store.await_sync();
        }
    }

    fn housekeeping(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let journaled = self.shared.store.journaled();
        let mut needs_more = self.journaled_at_housekeeping != journaled;
        self.journaled_at_housekeeping = journaled;
        if self.shared.store.space.is_low {
            self.checkpoint.reclaim(!needs_more, &mut self.table, &mut self.shared.store, now);
        } else if !needs_more {
            self.checkpoint.shrink(&mut self.table, &mut self.shared.store, now);
        }
        if self.shared.store.has_sparse_segments {
            self.shared.store.has_sparse_segments = false;
            for queue in self.table.queues_mut() {
                queue.messages_mut().levels.shrink_sparse_segments(&mut self.shared.store);
            }
            needs_more |= self.shared.store.has_sparse_segments;
        }
        self.memory.reconsider();
        self.shared.drops.forget_deleted_queues(catalog);
        for job in self.failed_removals.drain(..) {
            self.shared.store.submit(job);
        }
        for address in self.failed.drain(..) {
            self.table.get_and_mark_dirty(address, catalog, now);
        }
        self.table.dispatch(&mut self.shared.context(catalog, outbox, now));
        for connection in self.shared.flow_control.slow_consumers() {
            outbox.report_slow_consumer(connection);
            needs_more = true;
        }
        if needs_more
            || self.checkpoint.is_under_way()
            || self.shared.store.resident > self.shared.store.limits.memory_soft
        {
            self.housekeeping_at = Some(now + HOUSEKEEPING_PERIOD);
        }
    }
}
