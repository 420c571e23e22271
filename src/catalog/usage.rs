//! What this node has to tell the other nodes about its use of the limits, and what they have told it.

use std::{
    collections::BTreeMap,
    mem,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use ahash::{HashMap, HashSet};

use super::Limit;
use crate::model::{Name, NodeId};

/// This is a limit, and the name of the vhost or user that it applies to.
pub type LimitKey = (Limit, Name);

/// All snapshots of a node's catalog share this. Only the counts of limits that are set pass through it.
#[derive(Default)]
pub struct ClusterUsage {
    /// A count has changed since some shard last looked.
    has_news: AtomicBool,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// This node's counts for these limits have changed since it last reported them.
    unreported: HashSet<LimitKey>,
    /// These are the last counts from the nodes that have a link with this one. None of them is 0.
    elsewhere: HashMap<LimitKey, BTreeMap<NodeId, u64>>,
}

impl ClusterUsage {
    pub fn has_news(&self) -> bool {
        self.has_news.load(SeqCst)
    }

    /// Whoever gets `true` must see to it that [`take_unreported`](Self::take_unreported) is called.
    pub fn take_news(&self) -> bool {
        self.has_news() && self.has_news.swap(false, SeqCst)
    }

    pub fn take_unreported(&self) -> impl Iterator<Item = LimitKey> + use<> {
        let unreported = &mut self.counts().unreported;
        // A new set would need a new hasher.
        (!unreported.is_empty()).then(|| mem::take(unreported)).into_iter().flatten()
    }

    pub fn set_count(&self, node: NodeId, key: LimitKey, count: u64) {
        let elsewhere = &mut self.counts().elsewhere;
        if count > 0 {
            elsewhere.entry(key).or_default().insert(node, count);
        } else if let Some(by_node) = elsewhere.get_mut(&key) {
            by_node.remove(&node);
            if by_node.is_empty() {
                elsewhere.remove(&key);
            }
        }
    }

    /// The clients of a node that is out of reach must be able to connect to another.
    pub fn forget(&self, node: NodeId) {
        self.counts().elsewhere.retain(|_, by_node| {
            by_node.remove(&node);
            !by_node.is_empty()
        });
    }

    pub(super) fn note_change(&self, key: &LimitKey) {
        self.counts().unreported.insert(key.clone());
        self.has_news.store(true, SeqCst);
    }

    pub(super) fn elsewhere(&self, key: &LimitKey) -> u64 {
        let counts = self.counts();
        counts.elsewhere.get(key).into_iter().flat_map(BTreeMap::values).fold(0, |sum, it| it.saturating_add(sum))
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
