//! Publishes each catalog to the shards once it is on disk, and holds its answers back until other nodes have it too.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{member::cluster_of, proposals::Answer};
use crate::{
    audit::AuditEvent,
    catalog::Catalog,
    mail::{Outbox, Reply, Request},
    model::{BootTime, ErrorKind, FeatureLevel, QueueAddress, ShardId, Timestamp},
};

/// An answer waits at most this long for other nodes. It outlasts a leader election and the last leader's leases.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Publisher {
    pub(super) catalog: Arc<Catalog>,
    /// This is the index of the last log entry in `catalog`.
    pub(super) index: u64,
    pub(super) is_cut_off: bool,
    lease_end: BootTime,
    visible: Option<Arc<Catalog>>,
    /// Some node with a lease may still lack these published catalogs. Each comes with its index.
    not_yet_visible: VecDeque<(u64, Arc<Catalog>)>,
    is_new: bool,
    unsynced: VecDeque<PendingSnapshot>,
    /// Each item has the index that the other nodes must publish, the deadline for that, and the answers that wait.
    answers: VecDeque<(u64, Timestamp, Vec<Answer>)>,
}

/// A catalog that is published once the journal has synced `append`.
pub(super) struct PendingSnapshot {
    pub(super) append: u64,
    pub(super) index: u64,
    pub(super) catalog: Arc<Catalog>,
    pub(super) changed_queues: Vec<QueueAddress>,
    pub(super) answers: Vec<Answer>,
    pub(super) events: Vec<AuditEvent>,
}

impl Publisher {
    pub(super) fn new(catalog: Arc<Catalog>) -> Self {
        Self {
            catalog,
            index: 0,
            is_cut_off: false,
            lease_end: BootTime::default(),
            visible: None,
            not_yet_visible: VecDeque::new(),
            is_new: false,
            unsynced: VecDeque::new(),
            answers: VecDeque::new(),
        }
    }

    pub(super) fn prepare(&mut self, snapshot: PendingSnapshot) {
        self.unsynced.push_back(snapshot);
    }

    /// Publishes the next pending snapshot if the journal has synced it, and returns whether it did.
    pub(super) fn advance(&mut self, synced: u64, outbox: &mut Outbox, now: Timestamp) -> bool {
        let Some(snapshot) = self.unsynced.pop_front_if(|snapshot| snapshot.append <= synced) else { return false };
        let PendingSnapshot { index, catalog, mut changed_queues, answers, events, .. } = snapshot;
        outbox.audit_all(events);
        let (before, after) = (cluster_of(&self.catalog), cluster_of(&catalog));
        if catalog.access_revision != self.catalog.access_revision
            || after.membership.revision != before.membership.revision
            || catalog.quota_revision != self.catalog.quota_revision
            || catalog.cluster_usage().has_news()
        {
            wake_all(outbox);
        }
        changed_queues.extend(catalog.queues_to_reconfigure(&self.catalog));
        changed_queues.sort_unstable();
        changed_queues.dedup();
        for queue in changed_queues {
            outbox.request(queue.shard(), Request::Reconfigure(queue));
        }
        if catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS {
            self.not_yet_visible.push_back((index, catalog.clone()));
        }
        self.catalog = catalog;
        self.index = index;
        self.is_new = true;
        if !answers.is_empty() {
            self.answers.push_back((index, now + VISIBILITY_TIMEOUT, answers));
        }
        true
    }

    pub(super) fn set_cut_off(&mut self, is_cut_off: bool, outbox: &mut Outbox) {
        if self.is_cut_off != is_cut_off {
            self.is_cut_off = is_cut_off;
            self.is_new = true;
            wake_all(outbox);
        }
    }

    /// Shards check the lease whenever they have work, so only those that have seen it lapse need waking.
    pub(super) fn renew_lease(&mut self, end: BootTime, now: BootTime, outbox: &mut Outbox) {
        if self.lease_end <= now {
            wake_all(outbox);
        }
        self.lease_end = end;
        self.is_new = true;
    }

    pub(super) fn take(&mut self) -> Option<Arc<Catalog>> {
        if !self.is_new {
            return None;
        }
        self.is_new = false;
        if let Some(cluster) = &mut Arc::make_mut(&mut self.catalog).cluster {
            cluster.is_cut_off = self.is_cut_off;
            cluster.lease_end = self.lease_end;
            cluster.visible = self.visible.clone();
        }
        Some(self.catalog.clone())
    }

    /// Returns the answers that are due. `visible` is the index that all nodes with a lease have published. Below the
    /// feature level that has leases, `within_reach` counts instead: the index that all reachable nodes have published.
    pub(super) fn take_answers(&mut self, within_reach: u64, visible: u64, now: Timestamp) -> Vec<Answer> {
        let has_leases = self.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS;
        let everywhere = if has_leases { visible } else { within_reach };
        while let Some((_, catalog)) = self.not_yet_visible.pop_front_if(|(index, _)| *index <= visible) {
            self.visible = Some(catalog);
            self.is_new = true;
        }
        let mut due = Vec::new();
        while let Some((index, _, mut answers)) =
            self.answers.pop_front_if(|(index, until, _)| *index <= everywhere || *until <= now)
        {
            if has_leases && index > visible {
                let cause = "the change has been made, but this node cannot tell whether the others have it yet";
                for (.., reply) in answers.iter_mut().filter(|(.., reply)| !matches!(reply, Reply::Refused(_))) {
                    *reply = Reply::Refused(ErrorKind::Unavailable.because(cause));
                }
            }
            due.append(&mut answers);
        }
        due
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.answers.front().map(|(_, until, _)| *until)
    }
}

fn wake_all(outbox: &mut Outbox) {
    for shard in 0..outbox.shard_count() as ShardId {
        outbox.wake(shard);
    }
}
