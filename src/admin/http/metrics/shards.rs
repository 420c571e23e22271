//! The load of each shard.

use super::page::Page;
use crate::admin::operator::ShardReport;

pub(super) fn add_load(page: &mut Page, shards: &[ShardReport]) {
    let each = || shards.iter().map(|shard| (vec![("shard", shard.id.to_string())], shard));
    let busy = each().map(|(labels, shard)| (labels, shard.busy_time.as_secs_f64()));
    page.series("shardmq_shard_busy_seconds_total", "CPU time of the shard's thread", busy);
    let crossed = each().map(|(labels, shard)| (labels, shard.load.from_other_shards as f64));
    page.series("shardmq_shard_cross_shard_messages_total", "Messages that came from other shards", crossed);
    let arrivals = each().map(|(labels, shard)| (labels, shard.load.arrivals as f64));
    page.series("shardmq_shard_connection_moves_total", "Connections that have moved to the shard", arrivals);
    let sizes = each().map(|(labels, shard)| (labels, shard.load.batch_sizes));
    page.histograms("shardmq_shard_batch_messages", "Messages in each batch", 1.0, sizes);
    let syncs = each().map(|(labels, shard)| (labels, shard.sync_times));
    page.histograms("shardmq_shard_sync_seconds", "Time to write and sync the journal", 1e6, syncs);
}
