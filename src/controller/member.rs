//! A node's member of the catalog's Raft group. It replaces a standalone broker's catalog writer.
//!
//! A change is answered once it is committed, is on this node's disk, and every node with a lease has published it. A
//! driver passes in its input, calls [`Controller::work`], publishes [`Controller::take_snapshot`], and only then
//! sends the mail and the packets. It writes the store's appends to a journal of their own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    BootstrapSeed, Stored,
    bootstrap::BOOTSTRAP_DELAY,
    entry::CatalogEntry,
    lease::{LeaseMessage, Leases, View},
    proposals::PendingProposals,
    publisher::{PendingSnapshot, Publisher},
    rebalancer::Rebalancer,
    stored::{encode_snapshot, install_snapshot},
    upgrade::LevelSupport,
};
use crate::{
    audit::{Actor, events_of},
    catalog::{Catalog, Cluster, ClusterHealth, Command, HealthReport},
    mail::{CatalogRequest, Event, Outbox, PeerEvent, Peers, Port, Reply, encode_to},
    model::{BootTime, ConnectionId, DiskAlarm, FeatureLevel, NodeId, ReplicaId, ShardId, Timestamp},
    replication::{BadMessage, Message, Progress, RaftGroup},
    store::{InheritedJournals, Job, Limits, Report, Store, StoreError},
};

/// A proposal that is not committed within this time counts as lost, and is proposed again.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A node that reaches a majority, but has had no leader for this long, counts as cut off: no election takes so long.
const LEADERLESS_MAX: Duration = Duration::from_secs(3);
/// A node that has missed no more than this much of the log needs no snapshot.
const LOG_SIZE: usize = 1 << 20;

pub struct Setup {
    /// These come from `--peers`, and include this node.
    pub addresses: BTreeMap<NodeId, String>,
    pub shard_count: ShardId,
    /// The node has data from running standalone.
    pub has_data: bool,
    pub seed: BootstrapSeed,
    /// The cluster gets this id if this node bootstraps it.
    pub cluster_id: u64,
    /// The journal is replaced once it has grown by this much, plus an allowance for the size of the snapshot.
    pub journal_size: u64,
}

pub struct Controller {
    pub(super) setup: Setup,
    pub(super) group: RaftGroup,
    pub(super) store: Store,
    pub(super) peers: Peers,
    /// This has every committed change. Shards see a change only once it is on disk.
    pub(super) catalog: Catalog,
    pub(super) statuses: BTreeMap<NodeId, Status>,
    pub(super) health: ClusterHealth,
    /// Each member has been unreachable since this time.
    pub(super) lost_at: BTreeMap<NodeId, Timestamp>,
    pub(super) reconcile_at: Option<Timestamp>,
    pub(super) rebalancer: Rebalancer,
    /// The node bootstraps no cluster before this time.
    pub(super) bootstrap_after: Option<Timestamp>,
    pub(super) leases: Leases,
    lease_deadline: Option<Timestamp>,
    publisher: Publisher,
    /// The replica id is on disk. No status is sent before that, or a cluster could be bootstrapped with an id that the
    /// next start has forgotten.
    is_on_disk: bool,
    /// `catalog` already had this many committed entries at the start, so they are skipped when Raft hands them out.
    preapplied_entries: usize,
    proposals: PendingProposals,
    last_proposal: Option<(Attempt, Timestamp)>,
    leaderless_since: Option<Timestamp>,
    journal: Journal,
    outbox: Outbox,
    failure: Option<StoreError>,
}

#[derive(Serialize, Deserialize)]
enum ControllerMessage {
    Raft(Box<Message>),
    Status(Status),
    /// Leases are used only from the feature level `SAFE_DEFAULTS` on.
    Lease(LeaseMessage),
    Health(HealthReport),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) is_in_cluster: bool,
    pub(super) has_data: bool,
    incarnation: u64,
    published_index: u64,
}

/// Identifies a proposal by the term, the leader, and the join or batch that was proposed.
type Attempt = (u64, ReplicaId, u64);

struct Journal {
    /// The journal is replaced when the store has journaled this much.
    full_at: u64,
    /// This holds an append and an epoch. Once the append is synced, the files before the epoch can be removed.
    retiring: Option<(u64, u64)>,
    inherited: Arc<InheritedJournals>,
}

impl Controller {
    /// `catalog` is the stored one, or the node's own if there is none.
    pub fn new(setup: Setup, stored: Stored, catalog: Arc<Catalog>, now: Timestamp) -> Self {
        let mut store = Store::new(Limits::new(u64::MAX, 1));
        let own = cluster_of(&catalog).own;
        let preapplied_entries = stored.group.as_ref().map_or(0, |group| group.committed().count());
        let is_on_disk = stored.group.is_some();
        let group = match stored.group {
            Some(recovered) => RaftGroup::resume(0, recovered),
            None => RaftGroup::begin(0, own, &[], encode_snapshot(&catalog), stored.serial, &mut store),
        };
        let inherited = Arc::new(InheritedJournals::of_catalog(stored.journals));
        let mut controller = Self {
            outbox: Outbox::off_shard(setup.shard_count.into()),
            bootstrap_after: (setup.addresses.len() == 1).then(|| now + BOOTSTRAP_DELAY),
            setup,
            group,
            store,
            peers: Peers::default(),
            catalog: Catalog::clone(&catalog),
            statuses: BTreeMap::new(),
            health: ClusterHealth::new(&catalog),
            lost_at: BTreeMap::new(),
            reconcile_at: None,
            rebalancer: Rebalancer::default(),
            leases: Leases::default(),
            lease_deadline: None,
            publisher: Publisher::new(catalog),
            is_on_disk,
            preapplied_entries,
            proposals: PendingProposals::default(),
            last_proposal: None,
            leaderless_since: None,
            journal: Journal { full_at: 0, retiring: None, inherited },
            failure: None,
        };
        controller.advance(now);
        controller
    }

    pub fn request(&mut self, requests: Vec<CatalogRequest>, now: Timestamp) {
        for request in requests {
            let needed = self.catalog.level_needed_for(&request.command);
            let has_level = LevelSupport { cluster: self.cluster(), peers: &self.peers }.check(needed);
            if let Err(refusal) = has_level.and_then(|()| self.catalog.check_keeps_administrator(&request.command)) {
                if let Some((channel, _)) = request.then {
                    self.outbox.event_at(request.reply_shard, channel, Event::Reply(Reply::Refused(refusal)));
                }
                continue;
            }
            // Every replica of a deleted queue reports the deletion, so most reports are redundant.
            let is_redundant =
                matches!(request.command, Command::DeleteQueue(queue) if self.catalog.queue(queue).is_none());
            if request.then.is_some() || !is_redundant {
                self.proposals.add(request, now);
            }
        }
    }

    /// Sets or clears the alarm of this node's own disk.
    pub fn set_alarm(&mut self, alarm: Option<DiskAlarm>, now: Timestamp) {
        self.health.set_own_alarm(alarm, now);
    }

    pub fn receive(&mut self, event: PeerEvent, now: Timestamp) {
        match event {
            PeerEvent::Up(link) => {
                let node = link.replica.node();
                self.peers.add(link, now);
                self.health.link_up(link.replica, link.feature_level);
                self.lost_at.remove(&node);
                self.group.link_changed(node);
                self.leases.link_changed(node);
                self.send_status(Some(node));
            }
            PeerEvent::Down(node) => {
                self.peers.remove(node);
                self.health.link_down(node);
                self.statuses.remove(&node);
                self.group.link_changed(node);
                self.leases.link_changed(node);
            }
            PeerEvent::Packet(node, bytes) => {
                for message in self.peers.decode(node, &bytes) {
                    match message {
                        ControllerMessage::Status(status) => {
                            self.statuses.insert(node, status);
                        }
                        ControllerMessage::Lease(message) => self.leases.receive(node, message),
                        ControllerMessage::Health(report) => self.health.receive(node, report, now),
                        ControllerMessage::Raft(message) => self.receive_raft(node, *message, now),
                    }
                }
            }
        }
    }

    fn receive_raft(&mut self, node: NodeId, message: Message, now: Timestamp) {
        // Raft would replace its log with the snapshot, so a trial installation must succeed first.
        if let Some(Err(error)) =
            message.snapshot_data().map(|snapshot| install_snapshot(snapshot, &mut self.catalog.clone()))
        {
            self.failure = Some(error);
        } else if !message.proposed_data().all(CatalogEntry::is_valid) {
            self.peers.close(node, "it proposes a change of the catalog that cannot be decoded or applied");
        } else if let Err(BadMessage(cause)) = self.group.receive(node, message, now) {
            self.peers.close(node, cause);
        }
    }

    pub fn receive_report(&mut self, report: Report, now: Timestamp) {
        let Report::Journaled { serial } = report else { return };
        self.group.synced(serial);
        if !self.is_on_disk {
            self.is_on_disk = true;
            self.send_status(None);
        }
        while self.publisher.advance(serial, &mut self.outbox, now) {
            self.send_status(None);
        }
        if let Some((_, before_epoch)) = self.journal.retiring.take_if(|(append, _)| *append <= serial) {
            self.store.submit(Job::Retire { before_epoch, inherited: self.journal.inherited.clone() });
        }
    }

    /// Both clocks must be read after all input was passed in.
    pub fn work(&mut self, now: Timestamp, boot_time: BootTime) {
        let has_health_settled = self.health.settle(now);
        let must_step_down = |node: &NodeId| self.health.must_step_down(*node, &self.group.voters());
        if let Some(leader) =
            self.leader().filter(|_| has_health_settled && !self.group.is_leader()).filter(must_step_down)
        {
            // The leader cannot step down by itself while its controller is stuck in a sync.
            self.group.link_changed(leader);
        }
        self.advance(now);
        self.renew_leases(boot_time);
        let stalled_leader = self.leases.take_stalled_leader(boot_time);
        // A node whose own disk takes no writes could only start an election that it cannot finish.
        if let Some(leader) = stalled_leader.filter(|_| self.health.can_write(self.group.own().node())) {
            tracing::warn!(node = leader.node(), "the catalog's leader has stopped renewing leases");
            // The leader is dropped as if its link had broken. If it is healthy after all, it answers the pre-vote.
            self.group.link_changed(leader.node());
            self.advance(now);
        }
        self.lease_deadline = self.leases.deadline().map(|due| now + due.since(boot_time));
        self.send_answers(now);
    }

    fn advance(&mut self, now: Timestamp) {
        self.bootstrap_if_due(now);
        loop {
            self.group.watch(self.election_priority(), &self.peers, now);
            self.reconcile(now);
            self.propose(now);
            let applied = self.group.applied();
            let Some(progress) = self.group.advance(&mut self.store) else { break };
            if self.group.applied() > applied {
                self.apply(progress, now);
            }
        }
        self.send_messages();
        self.group.trim(LOG_SIZE, 64 * LOG_SIZE, &self.peers);
        self.group.throttle_laggards();
        if self.store.journaled() >= self.journal.full_at && self.journal.retiring.is_none() {
            self.replace_journal();
        }
        if self.group.leader().is_some() {
            self.leaderless_since = None;
        } else {
            self.leaderless_since.get_or_insert(now);
        }
        self.publisher.set_cut_off(self.is_cut_off(now), &mut self.outbox);
    }

    fn renew_leases(&mut self, now: BootTime) {
        let (own, earlier_end) = (self.group.own().node(), self.leases.end());
        let published_on = |node| {
            if node == own {
                self.publisher.index
            } else {
                self.statuses.get(&node).map_or(0, |status| status.published_index)
            }
        };
        let (group, cluster, peers) = (&self.group, cluster_of(&self.catalog), &self.peers);
        for (node, message) in self.leases.work(View { group, cluster, peers, published_on: &published_on, now }) {
            self.peers.send(node, Port::Controller, false, &ControllerMessage::Lease(message));
        }
        if self.leases.end() > earlier_end {
            self.publisher.renew_lease(self.leases.end(), now, &mut self.outbox);
        }
    }

    fn send_answers(&mut self, now: Timestamp) {
        let mut due = self.proposals.expire(self.leaderless_since, now);
        let published_on = |node| self.statuses.get(&node).map_or(0, |status| status.published_index);
        let everywhere = self.serving_peers().map(published_on).min().unwrap_or(u64::MAX);
        due.extend(self.publisher.take_answers(everywhere, self.leases.visible(), now));
        for (shard, to, reply) in due {
            self.outbox.event_at(shard, to, Event::Reply(reply));
        }
        self.propose(now);
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.deadline_apart_from_leases().into_iter().chain(self.lease_deadline).min()
    }

    /// Returns `None` in an idle cluster.
    pub fn deadline_apart_from_leases(&self) -> Option<Timestamp> {
        let retry_at = self.last_proposal.map(|(_, at)| at + RETRY_DELAY);
        let at_once = self.group.has_work().then(Timestamp::default);
        let answers = [self.proposals.deadline(self.leaderless_since), self.publisher.deadline()];
        let cut_off_at = self.leaderless_since.filter(|_| self.is_in_quorum()).map(|since| since + LEADERLESS_MAX);
        let others = [
            cut_off_at,
            at_once,
            self.group.deadline(),
            self.reconcile_at,
            self.rebalancer.deadline(),
            self.bootstrap_after,
            self.health.deadline(),
            retry_at,
            self.store.deadline(),
        ];
        answers.into_iter().chain(others).flatten().min()
    }

    pub fn take_snapshot(&mut self) -> Option<Arc<Catalog>> {
        self.publisher.take()
    }

    /// Returns the error for which this node must stop, if there is one.
    pub fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take().or_else(|| self.group.take_failure())
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.group.leader().map(ReplicaId::node)
    }

    /// Whether a proposal is under way. A node's first one is its request to join.
    pub fn has_proposed(&self) -> bool {
        self.last_proposal.is_some()
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn peers(&mut self) -> &mut Peers {
        &mut self.peers
    }

    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    pub(super) fn cluster(&self) -> &Cluster {
        cluster_of(&self.catalog)
    }

    fn is_in_quorum(&self) -> bool {
        cluster_of(&self.publisher.catalog).has_joined() && !self.publisher.is_cut_off
    }

    fn is_cut_off(&self, now: Timestamp) -> bool {
        let (own, cluster) = (self.group.own().node(), cluster_of(&self.publisher.catalog));
        let Some(leader) = self.leader() else {
            let reaches_majority = cluster.is_majority(|node| node == own || self.peers.link(node).is_some());
            let is_overdue = self.leaderless_since.is_some_and(|since| now.since(since) >= LEADERLESS_MAX);
            return self.publisher.is_cut_off || (cluster.has_joined() && (!reaches_majority || is_overdue));
        };
        let goal = if leader == own {
            Some(self.group.last_index())
        } else {
            self.statuses.get(&leader).map(|status| status.published_index)
        };
        self.publisher.is_cut_off && goal.is_none_or(|goal| goal > self.publisher.index)
    }

    /// Lists the reachable peers that may have clients. A peer that joins later sees all earlier changes before it has
    /// any.
    fn serving_peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers.links().map(|link| link.replica.node()).filter(|node| {
            let joined = self.cluster().member(*node).map(|member| member.incarnation);
            joined.is_some_and(|incarnation| {
                self.statuses.get(node).is_none_or(|status| status.incarnation == incarnation)
            })
        })
    }

    fn status(&self) -> Status {
        let cluster = cluster_of(&self.publisher.catalog);
        Status {
            is_in_cluster: cluster.membership.id.is_some(),
            has_data: self.setup.has_data,
            incarnation: cluster.incarnation,
            published_index: self.publisher.index,
        }
    }

    fn propose(&mut self, now: Timestamp) {
        let (cluster, node) = (cluster_of(&self.catalog), self.group.own().node());
        let (incarnation, has_joined) = (cluster.incarnation, cluster.has_joined());
        // A batch is identified by its number, and a join by the complement of the incarnation that it replaces.
        let subject = if self.group.leader().is_none() {
            None
        } else if has_joined {
            self.proposals.seal()
        } else {
            cluster.member(node).filter(|_| self.may_join()).map(|member| !member.incarnation)
        };
        let Some((subject, leader)) = subject.zip(self.group.leader()) else {
            self.last_proposal = None;
            return;
        };
        let attempt = (self.group.term(), leader, subject);
        if self.last_proposal.is_some_and(|(last, at)| last == attempt && now < at + RETRY_DELAY) {
            return;
        }
        let mut entry = Vec::new();
        if has_joined {
            let reachable = [node].into_iter().chain(self.serving_peers()).collect();
            let can_name_alarms = self.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS;
            let unhealthy = self.health.alarms().map(|(node, _)| node).filter(|_| can_name_alarms).collect();
            entry = self.proposals.encode(incarnation, reachable, unhealthy);
        } else {
            self.setup.seed.fit_to(&self.catalog);
            let (own_address, seed) = (self.setup.addresses[&node].clone(), self.setup.seed.clone());
            encode_to(&mut entry, &CatalogEntry::Join { node, incarnation, replaced: !subject, own_address, seed });
        }
        self.group.propose(entry);
        self.last_proposal = Some((attempt, now));
    }

    fn apply(&mut self, Progress { installed, committed }: Progress<CatalogEntry>, now: Timestamp) {
        let node = self.group.own().node();
        let incarnation = self.cluster().incarnation;
        let (mut answers, mut events) = (Vec::new(), Vec::new());
        if let Some(snapshot) = installed {
            install_snapshot(&snapshot, &mut self.catalog).expect("the snapshot was checked on arrival");
            let own = self.cluster().member(node).filter(|member| member.incarnation == incarnation);
            answers = self.proposals.skipped(own.map_or(0, |member| member.last_batch));
        }
        let already_applied = std::mem::take(&mut self.preapplied_entries);
        for entry in committed.into_iter().skip(already_applied).flatten() {
            // Only the node that has proposed a change reports it, so each event is reported once.
            let results = match entry.batch_of(incarnation) {
                Some(number) => entry.apply_observed(
                    &mut self.catalog,
                    Some(&mut |index, command, before, after| {
                        events.extend(events_of(command, &self.proposals.actor(number, index), before, after));
                    }),
                ),
                None => entry.apply(&mut self.catalog),
            };
            match entry {
                CatalogEntry::Batch(batch) | CatalogEntry::BatchDuringAlarm { batch, .. }
                    if batch.incarnation == incarnation && !results.is_empty() =>
                {
                    match self.proposals.applied(batch.number, results) {
                        Some(more) => answers.extend(more),
                        None => {
                            for (command, owner) in &batch.commands {
                                self.delete_orphaned_queues(command, *owner, now);
                            }
                        }
                    }
                }
                CatalogEntry::Join { incarnation: joined, .. } if joined == incarnation => {
                    for error in results.into_iter().filter_map(Result::err) {
                        tracing::error!(cause = error.detail(), "the cluster has refused this node's definitions");
                    }
                }
                _ => {}
            }
        }
        let changed_queues = self.catalog.cluster.iter_mut().flat_map(Cluster::take_changed_queues).collect();
        let append = self.store.await_sync();
        let index = self.group.applied();
        let catalog = Arc::new(self.catalog.clone());
        self.publisher.prepare(PendingSnapshot { append, index, catalog, changed_queues, answers, events });
    }

    /// Cleans up after a declaration that was applied although it had been refused. The refusal closed the connection,
    /// so nothing else would delete its exclusive queues.
    fn delete_orphaned_queues(&mut self, command: &Command, owner: Option<ConnectionId>, now: Timestamp) {
        let Some(owner) = owner.filter(|_| matches!(command, Command::DeclareQueue(_))) else { return };
        let mut queues: Vec<_> = self.catalog.queues_owned_by(owner).collect();
        queues.sort_unstable();
        for command in queues.into_iter().map(Command::DeleteQueue) {
            self.proposals.add(CatalogRequest { command, by: Actor::default(), then: None, reply_shard: 0 }, now);
        }
    }

    /// `None` sends the status to every peer.
    fn send_status(&mut self, to: Option<NodeId>) {
        if !self.is_on_disk {
            return;
        }
        let status = ControllerMessage::Status(self.status());
        let nodes = self.peers.links().map(|link| link.replica.node());
        let nodes: Vec<_> = nodes.filter(|node| to.is_none_or(|to| to == *node)).collect();
        for node in nodes {
            self.peers.send(node, Port::Controller, false, &status);
        }
    }

    fn send_messages(&mut self) {
        let (mut messages, laggards) = self.group.take_messages(&self.peers);
        for follower in laggards {
            messages.push(self.group.snapshot_for(follower, encode_snapshot(&self.catalog)));
            self.group.end_snapshot(follower, true);
        }
        for message in messages {
            self.peers.send(message.to.node(), Port::Controller, true, &ControllerMessage::Raft(Box::new(message)));
        }
    }

    fn replace_journal(&mut self) {
        let epoch = self.store.rotate();
        let snapshot = encode_snapshot(&self.catalog);
        self.journal.full_at = self.store.journaled() + self.setup.journal_size + 3 * snapshot.len() as u64;
        self.group.checkpoint(snapshot, Vec::new(), &mut self.store);
        self.journal.retiring = Some((self.store.await_sync(), epoch));
    }
}

/// Sends this node's health to a peer's controller. The link must be of the level `SAFE_DEFAULTS` or later.
pub fn send_health(to: NodeId, report: HealthReport, peers: &mut Peers) {
    peers.send(to, Port::Controller, false, &ControllerMessage::Health(report));
}

pub(super) fn cluster_of(catalog: &Catalog) -> &Cluster {
    catalog.cluster.as_ref().expect("a controller has a node's catalog")
}
