//! Shows the shards each catalog once it is on the disk, and holds its answers back until other nodes have it too.

use std::{collections::VecDeque, mem, sync::Arc, time::Duration};

use super::{member::cluster_of, petitions::Answer};
use crate::{
    catalog::Catalog,
    mail::{Outbox, Reply, Request},
    model::{BootTime, ErrorKind, FeatureLevel, QueueAddress, ShardId, Timestamp},
};

/// The longest that an answer waits for other nodes. It outlasts an election and the leases of the last leader.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Publication {
    pub(super) catalog: Arc<Catalog>,
    /// Of the last entry in that.
    pub(super) index: u64,
    pub(super) is_cut_off: bool,
    lease_end: BootTime,
    visible: Option<Arc<Catalog>>,
    /// The published catalogs that some node with a lease may still lack, each with its index.
    not_yet_visible: VecDeque<(u64, Arc<Catalog>)>,
    is_new: bool,
    unsynced: VecDeque<Round>,
    /// By the index that the other nodes must have published, each with when to stop waiting for that.
    answers: VecDeque<(u64, Timestamp, Vec<Answer>)>,
}

/// A catalog that is to be published after this append.
pub(super) struct Round {
    pub(super) append: u64,
    pub(super) index: u64,
    pub(super) catalog: Arc<Catalog>,
    pub(super) news: Vec<QueueAddress>,
    pub(super) answers: Vec<Answer>,
}

impl Publication {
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

    pub(super) fn prepare(&mut self, round: Round) {
        self.unsynced.push_back(round);
    }

    /// Publishes the next round if the journal has it, and returns whether it did.
    pub(super) fn advance(&mut self, synced: u64, outbox: &mut Outbox, now: Timestamp) -> bool {
        let Some(round) = self.unsynced.pop_front_if(|round| round.append <= synced) else { return false };
        let Round { index, catalog, mut news, answers, .. } = round;
        let (before, after) = (cluster_of(&self.catalog), cluster_of(&catalog));
        if catalog.access_revision != self.catalog.access_revision
            || after.membership.revision != before.membership.revision
        {
            wake_all(outbox);
        }
        news.extend(catalog.queues_to_review(&self.catalog));
        news.sort_unstable();
        news.dedup();
        news.into_iter().for_each(|queue| outbox.request(queue.shard(), Request::Reconfigure(queue)));
        if catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS {
            self.not_yet_visible.push_back((index, catalog.clone()));
        }
        (self.catalog, self.index, self.is_new) = (catalog, index, true);
        if !answers.is_empty() {
            self.answers.push_back((index, now + STRAGGLER_PATIENCE, answers));
        }
        true
    }

    pub(super) fn set_cut_off(&mut self, is_cut_off: bool, outbox: &mut Outbox) {
        if mem::replace(&mut self.is_cut_off, is_cut_off) != is_cut_off {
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
        if !mem::take(&mut self.is_new) {
            return None;
        }
        if let Some(cluster) = &mut Arc::make_mut(&mut self.catalog).cluster {
            cluster.is_cut_off = self.is_cut_off;
            cluster.lease_end = self.lease_end;
            cluster.visible = self.visible.clone();
        }
        Some(self.catalog.clone())
    }

    /// `visible` is the index that all nodes with a lease have published. Until the feature level brings leases,
    /// `within_reach` counts, which is the index that all nodes within reach have published.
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
                let doubt = "the change has been made, but this node cannot tell whether the others have it yet";
                for (.., reply) in answers.iter_mut().filter(|(.., reply)| !matches!(reply, Reply::Refused(_))) {
                    *reply = Reply::Refused(ErrorKind::Unavailable.because(doubt));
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
    (0..outbox.shard_count() as ShardId).for_each(|shard| outbox.wake(shard));
}
