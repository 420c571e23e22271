//! Tells the shard that reports to the other nodes which of this node's counts under limits have changed.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use super::Limit;
use crate::model::Name;

/// This is a limit, and the name of the vhost or user that it applies to.
pub type LimitKey = (Limit, Name);

/// All snapshots of a node's catalog share this. Only the limits that are set pass through it.
pub struct ClusterUsage {
    /// A count has changed since some shard last looked.
    has_news: AtomicBool,
    sender: flume::Sender<LimitKey>,
    unreported: flume::Receiver<LimitKey>,
}

impl Default for ClusterUsage {
    fn default() -> Self {
        let (sender, unreported) = flume::unbounded();
        Self { has_news: AtomicBool::new(false), sender, unreported }
    }
}

impl ClusterUsage {
    pub fn has_news(&self) -> bool {
        self.has_news.load(SeqCst)
    }

    /// Whoever gets `true` must see to it that [`take_unreported`](Self::take_unreported) is called.
    pub fn take_news(&self) -> bool {
        self.has_news() && self.has_news.swap(false, SeqCst)
    }

    pub fn take_unreported(&self) -> BTreeSet<LimitKey> {
        self.unreported.try_iter().collect()
    }

    pub(super) fn note_change(&self, key: &LimitKey) {
        self.sender.send(key.clone()).expect("the receiver lives as long as the sender");
        self.has_news.store(true, SeqCst);
    }
}
