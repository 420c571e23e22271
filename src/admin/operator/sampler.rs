//! Takes the samples for the history.
//!
//! Each node samples the whole cluster, as a request to its API would. So a queue's history stays in one piece when its
//! leader changes, and can still be read while its node is down.

use std::{
    num::NonZeroU32,
    sync::{Arc, MutexGuard},
    time::Duration,
};

use super::{Operator, QueueStatus, locked, queues::Detail};
use crate::{
    admin::history::{Counts, Depth, Figures, Histories, TIERS, WHOLE_BROKER},
    catalog::{Catalog, Vhost},
    model::{IdMap, NodeId, Reading, Timestamp},
};

/// With more queues, the rounds are further apart, so that the average cost of sampling stays the same.
const QUEUES_PER_STEP_MAX: usize = 5000;
/// This bounds the memory that a round takes, and how long it keeps a request waiting.
const QUEUES_PER_QUERY_MAX: usize = 512;

impl Operator {
    /// Samples for as long as the operator's runtime runs.
    pub async fn keep_history(self: Arc<Self>) {
        let mut round = NonZeroU32::MIN;
        loop {
            let catalog = self.handles.catalog();
            // Until a node has joined, it does not know which queues there are.
            if catalog.check_joined().is_ok() {
                self.sample_shards().await;
                let depths = self.sample_queues(&catalog, round).await;
                self.sample_vhosts(&catalog, round, &depths).await;
                round = round.saturating_add(1);
            }
            let queue_count: usize = catalog.vhosts().map(Vhost::queue_count).sum();
            // An old snapshot would keep deleted objects in memory during the sleep.
            drop(catalog);
            let interval = TIERS[0].step.as_millis() as u64 * queue_count.div_ceil(QUEUES_PER_STEP_MAX).max(1) as u64;
            tokio::time::sleep(Duration::from_millis(interval - self.handles.now().0 % interval + 1)).await;
        }
    }

    pub(in crate::admin) fn histories(&self) -> MutexGuard<'_, Histories> {
        locked(&self.histories)
    }

    async fn sample_shards(&self) {
        let reports = self.shard_reports().await;
        let (history, time) = (&mut self.histories().shards, self.handles.now());
        for report in reports {
            history.record(report.id.into(), time, report.busy_time);
        }
        history.finish_round(time);
    }

    /// Returns the depth of each vhost that has queues, by its id. It is `None` if any of those is out of reach.
    async fn sample_queues(&self, catalog: &Catalog, round: NonZeroU32) -> IdMap<u64, Option<Depth>> {
        let (mut depths, time) = (IdMap::default(), self.handles.now());
        let queues = Vec::from_iter(catalog.vhosts().flat_map(Vhost::queues));
        for chunk in queues.chunks(QUEUES_PER_QUERY_MAX) {
            for status in self.queues_with(Detail::Counts, chunk.to_vec()).await {
                if !status.is_running() && self.is_starting_or_deleted(&status, round) {
                    continue;
                }
                let depth = self.record_queue(catalog, &status, round, time);
                if let Ok(vhost) = catalog.vhost(&status.entry.spec.vhost) {
                    let sum = depths.entry(vhost.id).or_insert(Some(Depth::default()));
                    *sum = add(*sum, depth);
                }
            }
        }
        self.histories().queues.finish_round(time);
        depths
    }

    /// In a cluster, a queue does not run for a moment at either end of its life. That hides no messages, so it must not
    /// leave a gap in the totals.
    fn is_starting_or_deleted(&self, status: &QueueStatus, round: NonZeroU32) -> bool {
        let id = status.entry.address.id();
        let is_new = round > NonZeroU32::MIN && self.histories().queues.latest(id).is_none();
        let is_deleted = self.handles.catalog().cluster.as_ref().is_some_and(|it| it.placement(id).is_none());
        is_deleted || (is_new && self.members().into_iter().all(|node| self.gets_answers_from(node)))
    }

    fn record_queue(
        &self,
        catalog: &Catalog,
        status: &QueueStatus,
        round: NonZeroU32,
        time: Timestamp,
    ) -> Option<Depth> {
        let (history, id) = (&mut self.histories().queues, status.entry.address.id());
        let report = status.is_running().then_some(&*status.report);
        let source = source_of(catalog, [status.node]);
        let counts = report.map(|report| Counts::of(&report.flows, source, round, history.latest(id)));
        let depth = report.map(Depth::of);
        history.record(id, time, Figures { depth, counts });
        depth
    }

    async fn sample_vhosts(&self, catalog: &Catalog, round: NonZeroU32, depths: &IdMap<u64, Option<Depth>>) {
        let (time, source) = (self.handles.now(), source_of(catalog, self.members()));
        let totals = self.totals_of_all_members().await;
        let history = &mut self.histories().vhosts;
        let mut record = |key, depth, flows: Option<Reading>| {
            let counts = flows.map(|flows| Counts::of(&flows, source, round, history.latest(key)));
            history.record(key, time, Figures { depth, counts });
        };
        let empty = Some(Depth::default());
        for Vhost { id, .. } in catalog.vhosts() {
            let flows = totals.as_ref().map(|totals| totals.by_vhost.get(id).copied().unwrap_or_default());
            record(*id, depths.get(id).copied().unwrap_or(empty), flows);
        }
        record(WHOLE_BROKER, depths.values().copied().fold(empty, add), totals.map(|totals| totals.flows));
        history.finish_round(time);
    }
}

fn add(sum: Option<Depth>, part: Option<Depth>) -> Option<Depth> {
    Some(sum?.plus(part?))
}

/// Returns a number that changes when the nodes do, or when one of them restarts and so resets its counters.
fn source_of(catalog: &Catalog, nodes: impl IntoIterator<Item = NodeId>) -> u32 {
    let members = nodes.into_iter().filter_map(|node| catalog.cluster.as_ref()?.member(node));
    members.fold(0, |source, member| source ^ member.incarnation as u32)
}
