//! Gathers figures from the shards, a piece at a time, so that no list is long enough to hold up messages.
//!
//! What is called `own` is of this node alone. The rest adds the figures of the other nodes that answer.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{Operator, locked, peer_rpc::Question};
use crate::{
    admin::{SyncTimes, Usage},
    broker::{Load, OnOtherShard, Shard},
    catalog::Vhost,
    model::{Histogram, IdMap, Name, NodeId, QueueAddress, Reading, ShardId, Timestamp},
    protocol::amqp091::{Churn, ConnectionReport, Traffic},
    queue::{DropCounts, DropTotals},
};

/// A visit with this many takes a shard about a tenth of a millisecond.
const PIECE: usize = 256;
/// Over a shorter time, how busy a shard is says little.
const LOOK_INTERVAL_MIN: Duration = Duration::from_secs(1);

pub struct ShardReport {
    pub id: ShardId,
    /// The share of the time since an earlier look.
    pub busy: f64,
    /// An idle shard sleeps, so this is its thread's CPU time.
    pub busy_time: Duration,
    pub load: Load,
    pub sync_times: SyncTimes,
}

#[derive(Serialize, Deserialize)]
pub struct NodeReport {
    pub process: u32,
    pub uptime: Duration,
    pub shard_count: usize,
    pub data_dir: String,
    pub memory_limit: u64,
    pub disk_free_min: u64,
    pub http_addresses: Vec<SocketAddr>,
    pub usage: Usage,
    pub churn: Churn,
    pub syncs: u64,
    pub has_alarm: bool,
}

/// The traffic of all shards, and the operator's own. What is not sent is always of this node alone.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub churn: Churn,
    #[serde(skip)]
    pub body_sizes: Histogram<100, 10>,
    pub flows: Reading,
    pub by_vhost: IdMap<u64, Reading>,
    #[serde(skip)]
    pub by_shard: Vec<Reading>,
}

/// What this node has dropped since it started.
#[derive(Default)]
pub struct DropReport {
    pub totals: DropTotals,
    pub by_queue: Vec<(QueueAddress, DropCounts)>,
    /// Unroutable messages, by the ids of the vhost and the exchange.
    pub by_exchange: BTreeMap<(u64, u64), u64>,
}

#[derive(Clone, Copy)]
pub(super) struct CpuSample([(Timestamp, Duration); 2]);

impl CpuSample {
    pub(super) fn at_start(now: Timestamp) -> Self {
        Self([(now, Duration::ZERO); 2])
    }

    fn busy_share(&mut self, now: Timestamp, busy_time: Duration) -> f64 {
        if now.since(self.0[1].0) >= LOOK_INTERVAL_MIN {
            self.0 = [self.0[1], (now, busy_time)];
        }
        let (then, busy_then) = self.0[0];
        busy_time.saturating_sub(busy_then).div_duration_f64(now.since(then).max(LOOK_INTERVAL_MIN)).min(1.0)
    }
}

impl Totals {
    fn of(traffic: &Traffic, now: Timestamp) -> Self {
        let mut totals = Self { churn: traffic.churn, body_sizes: traffic.body_sizes, ..Self::default() };
        for (vhost, flows) in traffic.read(now) {
            totals.flows += &flows;
            totals.by_vhost.extend(vhost.map(|vhost| (vhost, flows)));
        }
        totals
    }

    fn add(&mut self, part: &Self) {
        self.churn += &part.churn;
        self.body_sizes += &part.body_sizes;
        self.flows += &part.flows;
        part.by_vhost.iter().for_each(|(vhost, flows)| *self.by_vhost.entry(*vhost).or_default() += flows);
    }
}

impl Operator {
    pub(in crate::admin) async fn node_reports(&self) -> BTreeMap<NodeId, NodeReport> {
        let inquiry = self.ask_all(&Question::Node);
        let own = (self.handles.catalog().own_node(), self.own_report().await);
        inquiry.answers().await.into_iter().chain([own]).collect()
    }

    pub(super) async fn own_report(&self) -> NodeReport {
        let node = &self.node;
        NodeReport {
            process: std::process::id(),
            uptime: self.handles.now().since(node.started_at),
            shard_count: node.cpus.len(),
            data_dir: node.data_dir.to_string_lossy().into(),
            memory_limit: node.memory_limit,
            disk_free_min: node.disk_free_min,
            http_addresses: node.http_addresses(),
            usage: self.handles.usage(),
            churn: self.own_totals().await.churn,
            syncs: self.shards().map(|shard| self.handles.sync_times(shard).count()).sum(),
            has_alarm: self.own_alarm().await.is_some(),
        }
    }

    pub(in crate::admin) async fn connections(&self) -> Vec<ConnectionReport> {
        let inquiry = self.ask_all(&Question::Connections);
        let mut all = self.own_connections().await;
        let (answers, catalog) = (inquiry.answers::<Vec<ConnectionReport>>().await, self.handles.catalog());
        for mut connection in answers.into_iter().flat_map(|(_, connections)| connections) {
            // A queue has another address on each node.
            for consumer in connection.channels.iter_mut().flat_map(|channel| &mut channel.consumers) {
                let placement = catalog.cluster.as_ref().and_then(|cluster| cluster.placement(consumer.queue.id()));
                consumer.queue = placement.map_or(consumer.queue, |placement| placement.address);
            }
            all.push(connection);
        }
        all
    }

    pub(in crate::admin) async fn own_connections(&self) -> Vec<ConnectionReport> {
        let (mut all, mut sought) = (Vec::new(), BTreeMap::new());
        for shard in self.shards() {
            sought.insert(shard, self.visit(shard, |shard| shard.connection_ids()).await);
        }
        while let Some((shard, ids)) = sought.pop_first() {
            for (id, found) in ids.iter().zip(self.gather(shard, &ids, Shard::report_connection).await) {
                match found {
                    Ok(report) => all.extend(report),
                    Err(OnOtherShard(shard)) => sought.entry(shard).or_default().push(*id),
                }
            }
        }
        all
    }

    pub(in crate::admin) async fn exchange_flows(&self, vhost: &Vhost, names: &[Name]) -> Vec<Reading> {
        let inquiry = self.ask_all(&Question::Exchanges { vhost: vhost.name.clone(), names: names.to_vec() });
        let mut sums = self.own_exchange_flows(vhost, names).await;
        for (_, readings) in inquiry.answers::<Vec<Reading>>().await {
            sums.iter_mut().zip(&readings).for_each(|(sum, reading)| *sum += reading);
        }
        sums
    }

    pub(super) async fn own_exchange_flows(&self, vhost: &Vhost, names: &[Name]) -> Vec<Reading> {
        let id_of = |name: &Name| match name.as_bytes() {
            [] => Some(0),
            _ => vhost.find_exchange(name.as_short()).map(|exchange| exchange.id),
        };
        let exchanges = &Vec::from_iter(names.iter().map(id_of));
        let (vhost, now) = (vhost.id, self.handles.now());
        let read = move |traffic: &Traffic, exchange: Option<u64>| {
            exchange.and_then(|id| traffic.read_exchange(vhost, id, now)).unwrap_or_default()
        };
        let mut sums: Vec<_> = exchanges.iter().map(|exchange| read(&self.traffic(), *exchange)).collect();
        for shard in self.shards() {
            let readings = self.gather(shard, exchanges, move |shard, exchange| read(shard.traffic(), exchange)).await;
            sums.iter_mut().zip(&readings).for_each(|(sum, reading)| *sum += reading);
        }
        sums
    }

    pub(in crate::admin) async fn totals(&self) -> Totals {
        let inquiry = self.ask_all(&Question::Totals);
        let mut totals = self.own_totals().await;
        inquiry.answers().await.iter().for_each(|(_, part)| totals.add(part));
        totals
    }

    pub(in crate::admin) async fn own_totals(&self) -> Totals {
        let now = self.handles.now();
        let mut totals = Totals::of(&self.traffic(), now);
        for shard in self.shards() {
            let part = self.visit(shard, move |shard| Totals::of(shard.traffic(), now)).await;
            totals.add(&part);
            totals.by_shard.push(part.flows);
        }
        totals
    }

    pub(in crate::admin) async fn own_drops(&self) -> DropReport {
        let (mut report, now) = (DropReport::default(), self.handles.now());
        let mut unroutable = self.traffic().unroutable(now);
        for shard in self.shards() {
            let read = move |shard: &mut Shard| {
                (shard.drops().totals.clone(), shard.drops().queues(), shard.traffic().unroutable(now))
            };
            let (totals, queues, exchanges) = self.visit(shard, read).await;
            report.totals += &totals;
            unroutable.extend(exchanges);
            let counts = self.gather(shard, &queues, |shard, queue| shard.drops().of_queue(queue).cloned()).await;
            report.by_queue.extend(queues.into_iter().zip(counts).filter_map(|(queue, counts)| Some((queue, counts?))));
        }
        for (exchange, count) in unroutable {
            *report.by_exchange.entry(exchange).or_default() += count;
        }
        report
    }

    pub(in crate::admin) async fn shard_reports(&self) -> Vec<ShardReport> {
        let mut all = Vec::new();
        for id in self.shards() {
            let (load, busy_time) = self.visit(id, |shard| (shard.load(), clock_gettime(ClockId::ThreadCPUTime))).await;
            let busy_time = busy_time.try_into().unwrap_or_default();
            let busy = locked(&self.looks)[usize::from(id)].busy_share(self.handles.now(), busy_time);
            all.push(ShardReport { id, busy, busy_time, load, sync_times: self.handles.sync_times(id) });
        }
        all
    }

    pub(super) async fn gather<Key: Copy + Send + Sync + 'static, Figure: Send + 'static>(
        &self,
        shard: ShardId,
        keys: &[Key],
        read: impl Fn(&mut Shard, Key) -> Figure + Copy + Send + 'static,
    ) -> Vec<Figure> {
        let mut figures = Vec::with_capacity(keys.len());
        for piece in keys.chunks(PIECE).map(<[Key]>::to_vec) {
            figures.extend(
                self.visit(shard, move |shard| Vec::from_iter(piece.into_iter().map(|key| read(shard, key)))).await,
            );
        }
        figures
    }
}
