//! Gathers statistics from the shards in small chunks, so that a long list does not delay messages.
//!
//! Functions named `own_*` cover this node only. The others add the figures of every other node that responds.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{Operator, locked, peer_rpc::RpcRequest};
use crate::{
    admin::{SyncTimes, Usage},
    broker::{Load, OnOtherShard, Shard},
    catalog::Vhost,
    model::{BodySizes, Histogram, IdMap, Name, NodeId, QueueAddress, Reading, ShardId, Timestamp},
    protocol::amqp091::{Churn, ConnectionReport, Traffic},
    queue::{DropCounts, DropTotals},
};

/// A task with this many keys takes a shard about a tenth of a millisecond.
const KEYS_PER_TASK_MAX: usize = 256;
/// A shard's CPU share over a shorter interval would be mostly noise.
const SAMPLE_INTERVAL_MIN: Duration = Duration::from_secs(1);

pub struct ShardReport {
    pub id: ShardId,
    /// The share of the time that the shard was busy, since an earlier sample.
    pub busy: f64,
    /// The CPU time of the shard's thread, which sleeps when it is idle.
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

/// The traffic of all shards, and the operator's own. The fields that serde skips always cover this node only.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub churn: Churn,
    #[serde(skip)]
    pub body_sizes: Histogram<BodySizes>,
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
        if now.since(self.0[1].0) >= SAMPLE_INTERVAL_MIN {
            self.0 = [self.0[1], (now, busy_time)];
        }
        let (then, busy_then) = self.0[0];
        busy_time.saturating_sub(busy_then).div_duration_f64(now.since(then).max(SAMPLE_INTERVAL_MIN)).min(1.0)
    }
}

impl Totals {
    fn of(traffic: &Traffic, now: Timestamp) -> Self {
        let mut totals = Self { churn: traffic.churn, body_sizes: traffic.body_sizes, ..Self::default() };
        for (vhost, flows) in traffic.read(now) {
            totals.flows += &flows;
            if let Some(vhost) = vhost {
                totals.by_vhost.insert(vhost, flows);
            }
        }
        totals
    }

    fn add(&mut self, part: &Self) {
        self.churn += &part.churn;
        self.body_sizes += &part.body_sizes;
        self.flows += &part.flows;
        for (vhost, flows) in &part.by_vhost {
            *self.by_vhost.entry(*vhost).or_default() += flows;
        }
    }
}

impl Operator {
    pub(in crate::admin) async fn node_reports(&self) -> BTreeMap<NodeId, NodeReport> {
        let rpc = self.broadcast_request(&RpcRequest::Node);
        let own = (self.handles.catalog().own_node(), self.own_report().await);
        rpc.responses().await.into_iter().chain([own]).collect()
    }

    /// Leaves out nodes of the first release. The driver is not in [`NodeReport`], because they would log an error for a
    /// longer report.
    pub(in crate::admin) async fn io_drivers(&self) -> BTreeMap<NodeId, String> {
        let own = self.handles.catalog().own_node();
        let rpc = self.broadcast_request(&RpcRequest::IoDriver);
        rpc.responses().await.into_iter().chain([(own, self.node.io_driver.clone())]).collect()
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
            has_alarm: self.health().await.own_alarm().is_some(),
        }
    }

    pub(in crate::admin) async fn connections(&self) -> Vec<ConnectionReport> {
        let rpc = self.broadcast_request(&RpcRequest::Connections);
        let mut all = self.own_connections().await;
        let (responses, catalog) = (rpc.responses::<Vec<ConnectionReport>>().await, self.handles.catalog());
        for mut connection in responses.into_iter().flat_map(|(_, connections)| connections) {
            // A queue has a different address on each node.
            for consumer in connection.channels.iter_mut().flat_map(|channel| &mut channel.consumers) {
                let placement = catalog.cluster.as_ref().and_then(|cluster| cluster.placement(consumer.queue.id()));
                if let Some(placement) = placement {
                    consumer.queue = placement.address;
                }
            }
            all.push(connection);
        }
        all
    }

    pub(in crate::admin) async fn own_connections(&self) -> Vec<ConnectionReport> {
        let (mut all, mut to_query) = (Vec::new(), BTreeMap::new());
        for shard in self.shards() {
            to_query.insert(shard, self.run_on_shard(shard, |shard| shard.connection_ids()).await);
        }
        while let Some((shard, ids)) = to_query.pop_first() {
            for (id, found) in ids.iter().zip(self.gather(shard, &ids, Shard::report_connection).await) {
                match found {
                    Ok(report) => all.extend(report),
                    Err(OnOtherShard(shard)) => to_query.entry(shard).or_default().push(*id),
                }
            }
        }
        all
    }

    pub(in crate::admin) async fn exchange_flows(&self, vhost: &Vhost, names: &[Name]) -> Vec<Reading> {
        let rpc = self.broadcast_request(&RpcRequest::Exchanges { vhost: vhost.name.clone(), names: names.to_vec() });
        let mut sums = self.own_exchange_flows(vhost, names).await;
        for (_, readings) in rpc.responses::<Vec<Reading>>().await {
            for (sum, reading) in sums.iter_mut().zip(&readings) {
                *sum += reading;
            }
        }
        sums
    }

    pub(in crate::admin) async fn own_exchange_flows(&self, vhost: &Vhost, names: &[Name]) -> Vec<Reading> {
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
            for (sum, reading) in sums.iter_mut().zip(&readings) {
                *sum += reading;
            }
        }
        sums
    }

    pub(in crate::admin) async fn totals(&self) -> Totals {
        self.totals_with_nodes().await.0
    }

    /// Returns `None` if a member does not respond.
    pub(super) async fn totals_of_all_members(&self) -> Option<Totals> {
        let (totals, nodes) = self.totals_with_nodes().await;
        self.members().iter().all(|member| nodes.contains(member)).then_some(totals)
    }

    /// Also returns the nodes that the totals cover.
    async fn totals_with_nodes(&self) -> (Totals, Vec<NodeId>) {
        let rpc = self.broadcast_request(&RpcRequest::Totals);
        let (mut totals, mut nodes) = (self.own_totals().await, vec![self.handles.catalog().own_node()]);
        for (node, part) in rpc.responses().await {
            totals.add(&part);
            nodes.push(node);
        }
        (totals, nodes)
    }

    pub(in crate::admin) async fn own_totals(&self) -> Totals {
        let now = self.handles.now();
        let mut totals = Totals::of(&self.traffic(), now);
        for shard in self.shards() {
            let part = self.run_on_shard(shard, move |shard| Totals::of(shard.traffic(), now)).await;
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
            let (totals, queues, exchanges) = self.run_on_shard(shard, read).await;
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
            let (load, busy_time) =
                self.run_on_shard(id, |shard| (shard.load(), clock_gettime(ClockId::ThreadCPUTime))).await;
            let busy_time = busy_time.try_into().unwrap_or_default();
            let busy = locked(&self.cpu_samples)[usize::from(id)].busy_share(self.handles.now(), busy_time);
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
        for chunk in keys.chunks(KEYS_PER_TASK_MAX).map(<[Key]>::to_vec) {
            figures.extend(
                self.run_on_shard(shard, move |shard| Vec::from_iter(chunk.into_iter().map(|key| read(shard, key))))
                    .await,
            );
        }
        figures
    }
}
