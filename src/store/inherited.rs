//! The journals of earlier runs. Any of them may have records of any shard's queues.

use std::{collections::BTreeSet, sync::Mutex};

use crate::model::ShardId;

#[derive(Default)]
pub struct InheritedJournals {
    paths: Vec<String>,
    size: u64,
    /// Only a finished checkpoint removes a shard from the set. A shard that stops before then still needs the
    /// journals.
    needed_by: Mutex<BTreeSet<ShardId>>,
}

impl InheritedJournals {
    pub fn new(paths: Vec<String>, size: u64, shard_count: usize) -> Self {
        Self { paths, size, needed_by: Mutex::new((0..).take(shard_count).collect()) }
    }

    /// Tracks the journals of a cluster's catalog.
    pub fn of_catalog(paths: Vec<String>) -> Self {
        Self { paths, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Returns the number of bytes that their removal frees.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Notes that `shard` has made a checkpoint. Returns the paths once every shard has.
    pub(super) fn release(&self, shard: ShardId) -> &[String] {
        let mut needed_by = self.needed_by.lock().expect("no holder of the lock panics");
        needed_by.remove(&shard);
        if needed_by.is_empty() { &self.paths } else { &[] }
    }
}
