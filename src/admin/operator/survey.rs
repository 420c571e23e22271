//! Gathers figures from the shards, a piece at a time, so that no list is long enough to hold up messages.

use std::{collections::BTreeMap, time::Duration};

use rustix::time::{ClockId, clock_gettime};

use super::{Operator, locked};
use crate::{
    admin::SyncTimes,
    broker::{Elsewhere, Load, Shard},
    catalog::{QueueEntry, Vhost},
    model::{Histogram, IdMap, Reading, ShardId, Timestamp},
    queue::QueueReport,
    session::{Churn, SessionReport, Traffic},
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

/// The traffic of all shards, and the operator's own.
#[derive(Default)]
pub struct Totals {
    pub churn: Churn,
    pub body_sizes: Histogram<100, 10>,
    pub flows: Reading,
    pub by_vhost: IdMap<u64, Reading>,
    pub by_shard: Vec<Reading>,
}

#[derive(Clone, Copy)]
pub(super) struct Look([(Timestamp, Duration); 2]);

impl Look {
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
}

impl Operator {
    /// Leaves out the queues behind direct reply-to.
    pub(in crate::admin) async fn queues(&self, queues: Vec<&QueueEntry>) -> Vec<(QueueEntry, QueueReport)> {
        let mut by_shard = vec![Vec::new(); self.shards().len()];
        let shown = queues.into_iter().filter(|queue| !queue.spec.is_reply_queue());
        shown.for_each(|queue| by_shard[usize::from(queue.address.shard())].push(queue));
        let mut all = Vec::new();
        for (shard, queues) in self.shards().zip(by_shard) {
            let addresses: Vec<_> = queues.iter().map(|queue| queue.address).collect();
            let reports = self.gather(shard, &addresses, |shard, address| shard.report_queue(address)).await;
            all.extend(queues.into_iter().cloned().zip(reports.into_iter().map(Option::unwrap_or_default)));
        }
        all
    }

    pub(in crate::admin) async fn sessions(&self) -> Vec<SessionReport> {
        let (mut all, mut sought) = (Vec::new(), BTreeMap::new());
        for shard in self.shards() {
            sought.insert(shard, self.visit(shard, |shard| shard.session_ids()).await);
        }
        while let Some((shard, ids)) = sought.pop_first() {
            for (id, found) in ids.iter().zip(self.gather(shard, &ids, Shard::report_session).await) {
                match found {
                    Ok(report) => all.extend(report),
                    Err(Elsewhere(shard)) => sought.entry(shard).or_default().push(*id),
                }
            }
        }
        all
    }

    /// `exchanges` are ids.
    pub(in crate::admin) async fn exchange_flows(&self, vhost: &Vhost, exchanges: &[u64]) -> Vec<Reading> {
        let (vhost, now) = (vhost.id, self.wiring.now());
        let read = move |traffic: &Traffic, exchange| traffic.read_exchange(vhost, exchange, now).unwrap_or_default();
        let mut sums: Vec<_> = exchanges.iter().map(|exchange| read(&self.traffic(), *exchange)).collect();
        for shard in self.shards() {
            let readings = self.gather(shard, exchanges, move |shard, exchange| read(shard.traffic(), exchange)).await;
            sums.iter_mut().zip(&readings).for_each(|(sum, reading)| *sum += reading);
        }
        sums
    }

    pub(in crate::admin) async fn totals(&self) -> Totals {
        let now = self.wiring.now();
        let mut totals = Totals::of(&self.traffic(), now);
        for shard in self.shards() {
            let part = self.visit(shard, move |shard| Totals::of(shard.traffic(), now)).await;
            totals.churn += &part.churn;
            totals.body_sizes += &part.body_sizes;
            totals.flows += &part.flows;
            totals.by_shard.push(part.flows);
            part.by_vhost.iter().for_each(|(vhost, flows)| *totals.by_vhost.entry(*vhost).or_default() += flows);
        }
        totals
    }

    pub(in crate::admin) async fn shard_reports(&self) -> Vec<ShardReport> {
        let mut all = Vec::new();
        for id in self.shards() {
            let (load, busy_time) = self.visit(id, |shard| (shard.load(), clock_gettime(ClockId::ThreadCPUTime))).await;
            let busy_time = busy_time.try_into().unwrap_or_default();
            let busy = locked(&self.looks)[usize::from(id)].busy_share(self.wiring.now(), busy_time);
            all.push(ShardReport { id, busy, busy_time, load, sync_times: self.wiring.sync_times(id) });
        }
        all
    }

    async fn gather<Key: Copy + Send + Sync + 'static, Figure: Send + 'static>(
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
