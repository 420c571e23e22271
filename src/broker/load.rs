//! Counters that show an operator how work reaches a shard.

use crate::model::{Histogram, Powers};

#[derive(Clone, Copy, Default)]
pub struct Load {
    /// This counts the messages in each batch that had any.
    pub batch_sizes: Histogram<Powers<1, 4>>,
    pub from_other_shards: u64,
    /// This many connections have moved here.
    pub arrivals: u64,
}
