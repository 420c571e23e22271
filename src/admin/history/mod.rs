//! The last day's figures of queues, vhosts and shards, kept in memory for charts.
//!
//! Nothing here reads a clock or a shard. `operator/sampler.rs` takes the samples.

mod figures;
mod series;

use std::time::Duration;

pub(super) use self::{
    figures::{COUNTERS, Counts, DEPTHS, Depth, Figures},
    series::{History, TIERS},
};

/// The key of the whole broker among the vhosts, whose ids start at 1.
pub(super) const WHOLE_BROKER: u64 = 0;

pub(super) struct Histories {
    /// The key is the queue's id, so a queue that is declared again starts a new series.
    pub(super) queues: History<Figures>,
    pub(super) vhosts: History<Figures>,
    /// The value is the CPU time of the shard's thread.
    pub(super) shards: History<Duration>,
}

impl Default for Histories {
    fn default() -> Self {
        Self { queues: History::new(16 << 20), vhosts: History::new(4 << 20), shards: History::new(4 << 20) }
    }
}
