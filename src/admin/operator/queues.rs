//! Finds where each queue is served, and takes its figures from there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Operator, peer_rpc::RpcRequest};
use crate::{
    broker::{ReplicaReport, Shard},
    catalog::{Catalog, Cluster, ClusterHealth, QueueEntry, QueuePlacement},
    model::{FeatureLevel, IdMap, NodeId, QueueAddress, ShardId},
    queue::{Activity, QueueReport, Undelivered, WorkReport},
};

pub struct QueueStatus {
    pub entry: QueueEntry,
    pub state: QueueState,
    /// The report is empty unless the queue is running.
    pub report: Box<QueueReport>,
    /// The queue's host or leader or, if it has no leader, its preferred leader.
    pub node: NodeId,
    /// The queue's shard on that node, while it is running.
    pub shard: Option<ShardId>,
    /// Only a quorum queue in a cluster has replicas.
    pub replicas: Vec<Replica>,
    /// The number of replicas that the queue should have.
    pub replicas_wanted: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum QueueState {
    Running,
    /// The queue's host is unreachable, or a leader election is under way.
    Down,
    /// Too few replicas are reachable to elect a leader.
    Minority,
}

pub struct Replica {
    pub node: NodeId,
    /// A replica that is still catching up has no vote.
    pub is_voter: bool,
    pub is_online: bool,
    /// The lag in log entries. Only a leader knows it.
    pub lag: Option<u64>,
}

/// One node's view of a queue.
#[derive(Serialize, Deserialize)]
pub(super) struct QueueCopy {
    id: u64,
    shard: ShardId,
    /// Only the node that serves the queue has a report.
    report: Option<Box<QueueReport>>,
    replica: Option<ReplicaReport>,
    #[serde(skip)]
    extras: Extras,
}

/// The figures that the first release lacks. They are sent beside a copy, and only to nodes that ask for them.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extras {
    /// A node that served the queue earlier has these counts too.
    undelivered: Undelivered,
    work: WorkReport,
    activity: Option<Activity>,
}

/// How much of a queue's report is filled in.
#[derive(Clone, Copy)]
pub(super) enum Detail {
    Full,
    Counts,
}

#[derive(Clone, Copy)]
enum QueryScope<'a> {
    All(&'a ClusterHealth),
    OnlyThisNode,
}

impl Operator {
    /// Leaves out the queues behind direct reply-to.
    pub(in crate::admin) async fn queues(&self, queues: Vec<&QueueEntry>) -> Vec<QueueStatus> {
        self.queues_with(Detail::Full, queues).await
    }

    pub(super) async fn queues_with(&self, detail: Detail, queues: Vec<&QueueEntry>) -> Vec<QueueStatus> {
        let (catalog, queues) = (self.handles.catalog(), shown(queues));
        let mut to_query = BTreeMap::<NodeId, Vec<u64>>::new();
        for placement in queues.iter().filter_map(|queue| placement_of(&catalog, queue.address)) {
            for node in placement.holders() {
                to_query.entry(node).or_default().push(placement.address.id());
            }
        }
        let has_extras = catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS;
        let request = match detail {
            _ if !has_extras => RpcRequest::Queues,
            Detail::Full => RpcRequest::QueuesWithExtras,
            Detail::Counts => RpcRequest::QueueCounts,
        };
        let rpc = self.send_requests(to_query.into_iter().map(|(node, ids)| (node, request(ids))));
        let own = self.copies(&catalog, queues.iter().map(|queue| queue.address).collect(), detail).await;
        let mut copies = if has_extras {
            let join = |(copy, extras)| QueueCopy { extras, ..copy };
            let responses = rpc.responses::<Vec<_>>().await.into_iter();
            responses.map(|(node, copies)| (node, copies.into_iter().map(join).collect())).collect()
        } else {
            rpc.responses().await
        };
        copies.push((catalog.own_node(), own));
        statuses(&catalog, queues, copies, QueryScope::All(&self.health().await))
    }

    /// Returns the queues that this node hosts or leads. It asks no other node, and no other node counts the same
    /// queues.
    pub(in crate::admin) async fn own_queues(&self, queues: Vec<&QueueEntry>) -> Vec<QueueStatus> {
        let (catalog, queues) = (self.handles.catalog(), shown(queues));
        let own = self.copies(&catalog, queues.iter().map(|queue| queue.address).collect(), Detail::Full).await;
        let mut statuses = statuses(&catalog, queues, vec![(catalog.own_node(), own)], QueryScope::OnlyThisNode);
        statuses.retain(QueueStatus::is_running);
        statuses
    }

    /// Returns a report for each replica on this node.
    pub(in crate::admin) async fn own_replicas(&self) -> Vec<(QueueAddress, ReplicaReport)> {
        let catalog = self.handles.catalog();
        let replicated = catalog.queue_addresses().filter(|address| address.is_replicated()).collect();
        let address_of = |id| Some(catalog.cluster.as_ref()?.placement(id)?.address);
        let copies = self.copies(&catalog, replicated, Detail::Counts).await;
        copies.into_iter().filter_map(|copy| address_of(copy.id).zip(copy.replica)).collect()
    }

    /// Asks each node that may have a replica of the queue. A node that does not answer is left out.
    pub(in crate::admin) async fn replica_reports(
        &self,
        placement: &QueuePlacement,
    ) -> BTreeMap<NodeId, Option<ReplicaReport>> {
        let id = placement.address.id();
        let rpc = self.send_requests(placement.holders().into_iter().map(|node| (node, RpcRequest::Replica(id))));
        let mut reports = BTreeMap::from([(self.handles.catalog().own_node(), self.own_replica(id).await)]);
        for (node, response) in rpc.responses::<Option<_>>().await {
            reports.insert(node, response.map(|(raft, report)| ReplicaReport { raft, ..report }));
        }
        reports
    }

    pub(super) async fn own_replica(&self, id: u64) -> Option<ReplicaReport> {
        self.copies_by_id(&[id], Detail::Counts).await.pop()?.replica
    }

    pub(super) async fn copies_by_id(&self, ids: &[u64], detail: Detail) -> Vec<QueueCopy> {
        let catalog = self.handles.catalog();
        let addresses = ids.iter().filter_map(|id| Some(catalog.cluster.as_ref()?.placement(*id)?.address)).collect();
        self.copies(&catalog, addresses, detail).await
    }

    async fn copies(&self, catalog: &Catalog, addresses: Vec<QueueAddress>, detail: Detail) -> Vec<QueueCopy> {
        // A node that is still joining serves nothing, whatever it has on its disk.
        if catalog.cluster.as_ref().is_some_and(|cluster| !cluster.has_joined()) {
            return Vec::new();
        }
        let mut by_shard = vec![Vec::new(); self.shards().len()];
        let may_be_here = addresses.into_iter().filter(|address| address.is_replicated() || !address.is_relayed());
        for address in may_be_here {
            by_shard[usize::from(address.shard())].push(address);
        }
        let read = move |shard: &mut Shard, address| QueueCopy::read(shard, address, detail);
        let mut all = Vec::new();
        for (shard, addresses) in self.shards().zip(by_shard) {
            all.extend(self.gather(shard, &addresses, read).await.into_iter().flatten());
        }
        all
    }
}

impl QueueCopy {
    fn read(shard: &mut Shard, address: QueueAddress, detail: Detail) -> Option<Self> {
        let replica = if address.is_replicated() { Some(shard.report_replica(address)?) } else { None };
        let is_served = replica.as_ref().is_none_or(|replica| replica.is_serving);
        let read_report = || match detail {
            Detail::Full => shard.report_queue(address).unwrap_or_else(|| shard.report_unused_queue(address)),
            Detail::Counts => shard.report_queue_counts(address).unwrap_or_default(),
        };
        let mut report = is_served.then(read_report).map(Box::new);
        let activity = report.as_mut().and_then(|report| report.activity.take());
        let undelivered = Undelivered {
            dropped: shard.drops().of_queue(address).cloned().unwrap_or_default(),
            is_disk_low: shard.store().space.is_low,
            ..report.as_ref().map(|report| report.undelivered.clone()).unwrap_or_default()
        };
        let work = WorkReport {
            are_keys_full: shard.store().dedup_keys >= shard.store().limits.dedup_keys_max(),
            ..report.as_ref().map(|report| report.work.clone()).unwrap_or_default()
        };
        let extras = Extras { undelivered, work, activity };
        Some(Self { id: address.id(), shard: address.shard(), report, replica, extras })
    }

    pub(super) fn with_extras(copies: &[Self]) -> Vec<(&Self, &Extras)> {
        copies.iter().map(|copy| (copy, &copy.extras)).collect()
    }

    /// Ranks a leader above a follower, and then by term, because a deposed leader may not know it yet.
    fn leadership_rank(&self) -> Option<(bool, u64)> {
        self.replica.as_ref().map(|replica| (!replica.members.is_empty(), replica.term))
    }
}

impl QueueStatus {
    fn new(
        entry: &QueueEntry,
        placement: Option<&QueuePlacement>,
        mut copies: Vec<(NodeId, QueueCopy)>,
        scope: QueryScope<'_>,
    ) -> Self {
        copies.sort_by_key(|(_, copy)| copy.leadership_rank());
        let mut status = Self {
            entry: entry.clone(),
            state: QueueState::Down,
            report: Box::default(),
            node: placement.and_then(|placement| placement.nodes.first().copied()).unwrap_or_default(),
            shard: None,
            replicas: placement.map(|placement| replicas(placement, &copies, scope)).unwrap_or_default(),
            replicas_wanted: placement
                .filter(|placement| placement.address.is_replicated())
                .map_or(0, |placement| placement.nodes.len()),
        };
        match copies.pop() {
            Some((node, QueueCopy { report: Some(mut report), shard, extras, .. })) => {
                report.undelivered = extras.undelivered;
                report.work = extras.work;
                report.activity = extras.activity;
                for (_, other) in &copies {
                    report.undelivered.dropped += &other.extras.undelivered.dropped;
                }
                status.state = QueueState::Running;
                status.report = report;
                status.node = node;
                status.shard = Some(shard);
            }
            // The leader is not serving yet, or is transferring its leadership.
            Some((node, _)) if status.has_leader() => status.node = node,
            Some(_) if status.online_voters().count() < status.majority() => status.state = QueueState::Minority,
            _ => {}
        }
        status
    }

    pub fn is_running(&self) -> bool {
        self.state == QueueState::Running
    }

    /// Gives the state as operators see it.
    pub fn state_name(&self) -> &'static str {
        if self.is_running() && self.entry.is_paused() { "paused" } else { self.state.name() }
    }

    pub fn has_leader(&self) -> bool {
        self.replicas.iter().any(|replica| replica.lag.is_some())
    }

    /// Whether the node leads the queue, or still may: until a leader serves, any voter can win.
    pub fn may_be_led_by(&self, node: NodeId) -> bool {
        match self.state {
            QueueState::Running => self.node == node && self.has_leader(),
            QueueState::Down => self.online_voters().any(|voter| voter == node),
            QueueState::Minority => false,
        }
    }

    pub fn online_voters(&self) -> impl Iterator<Item = NodeId> {
        self.replicas.iter().filter(|it| it.is_voter && it.is_online).map(|it| it.node)
    }

    pub fn lacks_replicas(&self) -> bool {
        self.online_voters().count() < self.replicas_wanted
    }

    /// Whether its replicas would have no majority once this node has stopped.
    pub fn depends_on(&self, node: NodeId, cluster: &Cluster) -> bool {
        let left = self.online_voters().filter(|voter| cluster.survives_stop_of(*voter, node));
        self.online_voters().any(|voter| voter == node) && left.count() < self.majority()
    }

    fn majority(&self) -> usize {
        self.replicas.iter().filter(|replica| replica.is_voter).count() / 2 + 1
    }
}

impl QueueState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Down => "down",
            Self::Minority => "minority",
        }
    }
}

fn shown(mut queues: Vec<&QueueEntry>) -> Vec<&QueueEntry> {
    queues.retain(|queue| !queue.spec.is_reply_queue());
    queues
}

fn placement_of(catalog: &Catalog, address: QueueAddress) -> Option<&QueuePlacement> {
    catalog.cluster.as_ref()?.placement(address.id())
}

fn statuses(
    catalog: &Catalog,
    queues: Vec<&QueueEntry>,
    copies: Vec<(NodeId, Vec<QueueCopy>)>,
    scope: QueryScope<'_>,
) -> Vec<QueueStatus> {
    let mut by_queue = IdMap::<u64, Vec<_>>::default();
    for (node, copies) in copies {
        for copy in copies {
            by_queue.entry(copy.id).or_insert_with(|| Vec::with_capacity(1)).push((node, copy));
        }
    }
    let statuses = queues.into_iter().filter_map(|queue| {
        let placement = placement_of(catalog, queue.address);
        // In a cluster, a queue without a placement has just been deleted.
        if placement.is_none() && catalog.cluster.is_some() {
            return None;
        }
        let copies = by_queue.remove(&queue.address.id()).unwrap_or_default();
        Some(QueueStatus::new(queue, placement, copies, scope))
    });
    statuses.collect()
}

/// Returns the replicas as the leader sees them, or as the catalog does if there is no leader. The leader is the last
/// of the `copies`.
fn replicas(placement: &QueuePlacement, copies: &[(NodeId, QueueCopy)], scope: QueryScope<'_>) -> Vec<Replica> {
    // A replica with an empty log cannot vote, so a restart must not count on it.
    let has_log = |copy: &QueueCopy| copy.replica.as_ref().is_some_and(|replica| replica.applied > 0);
    let is_ready = |node| copies.iter().any(|(holder, copy)| *holder == node && has_log(copy));
    let last = copies.last().and_then(|(_, copy)| copy.replica.as_ref());
    let (members, applied) = last.map_or((&[][..], 0), |it| (&it.members, it.applied));
    let by_leader = members.iter().map(|member| Replica {
        node: member.replica.node(),
        is_voter: member.is_voter,
        is_online: match scope {
            QueryScope::OnlyThisNode => member.is_online,
            // A new leader assumes that each follower lacks the whole log, until it has heard from that follower.
            QueryScope::All(health) => {
                let is_unheard = member.lag >= applied && health.alarm_of(member.replica.node()).is_none();
                is_ready(member.replica.node()) && (member.is_online || is_unheard)
            }
        },
        lag: Some(member.lag),
    });
    let by_catalog = placement.voters.iter().map(|voter| Replica {
        node: voter.node(),
        is_voter: true,
        is_online: is_ready(voter.node()),
        lag: None,
    });
    let mut replicas: Vec<_> = if members.is_empty() { by_catalog.collect() } else { by_leader.collect() };
    replicas.sort_by_key(|replica| replica.node);
    replicas
}
