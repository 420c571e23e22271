//! One replica of a queue: its Raft group, and the decisions to start serving and to transfer the leadership.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::{
    group_reporter::GroupReporter,
    node_statuses::NodeStatuses,
    peer_message::{ToHost, ToProxy},
    producer_state::{ProducerState, Senders},
    proxy_session::SessionKey,
    replicas::cluster_of,
    returning_consumers::ReturningConsumers,
    snapshot_transfer::SnapshotTransfers,
    unhealthy_followers::UnhealthyFollowers,
};
use crate::{
    catalog::{Cluster, ClusterHealth, QueuePlacement, QuorumStatus, Salvage},
    mail::{Peers, QueueCall},
    model::{ConsumerId, DiskAlarm, NodeId, QueueAddress, ReplicaId, Timestamp},
    queue::{Context, Queue},
    replication::{ElectionPriority, Progress, RaftGroup, Replay},
    store::{Operation, Store},
};

/// A node that returns or recovers leads its queues again only after this long, so that a flapping node does not.
const REBALANCE_DELAY: Duration = Duration::from_secs(30);
const FIRST_ELECTION_STEPS: u32 = 16;
const TRANSFER_POLL_DELAY: Duration = Duration::from_millis(25);
/// A drained node waits at most this long for its own clients to return the deliveries that they have not seen.
const CLIENTS_LEAVE_TIME_MAX: Duration = Duration::from_secs(1);
const TRANSFER_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Replica {
    pub(super) address: QueueAddress,
    pub(super) group: RaftGroup,
    pub(super) leader_state: Option<LeaderState>,
    pub(super) snapshots: SnapshotTransfers,
    pub(super) unhealthy: UnhealthyFollowers,
    /// The leader can commit nothing, because a follower that it needs has no room to catch up. It does not serve, so
    /// that requests time out as they do without a leader.
    is_stalled: bool,
    pub(super) scheduled: Option<Timestamp>,
    pub(super) reporter: GroupReporter,
    pub(super) producers: ProducerState,
    last_transfer: Timestamp,
    /// The replica was elected in this term before the queue had served anybody.
    first_term: Option<u64>,
}

/// This state exists while a leader serves clients.
pub(super) struct LeaderState {
    pub(super) term: u64,
    /// This includes the sequence numbers that are proposed but not yet committed.
    pub(super) senders: Senders,
    pub(super) deferred: VecDeque<DeferredWork>,
    pub(super) returning: ReturningConsumers,
    /// The node has been out of service since this time.
    drained_at: Option<Timestamp>,
}

pub(super) enum Transfer {
    /// The leader should check again at this time, if there is one.
    NotYet(Option<Timestamp>),
    To(ReplicaId),
}

/// A session's work waits until the entry at `index` is applied.
pub(super) struct DeferredWork {
    pub(super) index: u64,
    pub(super) key: SessionKey,
    pub(super) session: u64,
    pub(super) work: Deferred,
}

/// The shard's state decides when a leadership transfer may start.
pub(super) struct TransferGate {
    /// Few enough other replicas of the shard are transferring.
    pub(super) has_room: bool,
    /// Clients of this node still consume from the queue, or hold its messages.
    pub(super) has_own_clients: bool,
    /// A transfer would end a backup's hold on the queue, so a long rebalancing could keep any backup from finishing.
    pub(super) is_used_by_backup: bool,
}

pub(super) enum Deferred {
    Item(ToHost),
    Answer(ToProxy),
}

impl Deferred {
    /// Gives the consumer that this work subscribes.
    pub(super) fn new_consumer(&self) -> Option<ConsumerId> {
        let Self::Item(item) = self else { return None };
        let QueueCall::Consume(id, _) = item.call()? else { return None };
        Some(id)
    }
}

impl Replica {
    /// The replica is blank if the journal has no records of it.
    pub(super) fn new(address: QueueAddress, own: ReplicaId, replay: Replay, store: &mut Store) -> Self {
        let serial = replay.last_serial();
        let (producers, group) = match replay.finish().filter(|recovered| recovered.replica == own) {
            Some(recovered) => {
                let producers = ProducerState::decode(&recovered.data).expect("the replay has checked it");
                (producers, RaftGroup::resume(address.id(), recovered))
            }
            None => (ProducerState::default(), RaftGroup::begin(address.id(), own, &[], Bytes::new(), serial, store)),
        };
        Self {
            address,
            group,
            leader_state: None,
            snapshots: SnapshotTransfers::new(address.id()),
            unhealthy: UnhealthyFollowers::default(),
            is_stalled: false,
            scheduled: None,
            reporter: GroupReporter::default(),
            producers,
            last_transfer: Timestamp::default(),
            first_term: None,
        }
    }

    /// Returns the index that the last entry will have once the pending operations are proposed.
    pub(super) fn read_index(&self, store: &Store) -> u64 {
        self.group.last_index() + u64::from(store.proposals.size(self.address.id()) > 0)
    }

    pub(super) fn propose(&mut self, store: &mut Store) {
        if let Some(operations) = store.proposals.take(self.address.id()).filter(|_| self.is_serving()) {
            self.group.propose(operations);
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        self.leader_state.as_ref().is_some_and(|state| state.term == self.group.term())
            && self.group.is_leader()
            && !self.group.is_transferring()
            && !self.is_stalled
    }

    /// Decides what a leader sends to the followers that have a disk alarm.
    pub(super) fn review_followers(&mut self, health: &ClusterHealth, queue: &Queue, peers: &Peers) {
        self.unhealthy.review(&mut self.group, health, peers);
        self.snapshots.hold_for(self.unhealthy.without_room(), queue);
        self.is_stalled = !self.unhealthy.without_room().is_empty() && {
            let (own, voters) = (self.group.own(), self.group.voters());
            let can_commit =
                |it: &&ReplicaId| **it == own || (peers.reaches(**it) && !self.snapshots.is_held_for(**it));
            voters.iter().filter(can_commit).count() <= voters.len() / 2
        };
    }

    /// Starts the log, unless this replica may have had one before and lost it. `is_new` says that no earlier
    /// incarnation of the node knew of the queue.
    pub(super) fn bootstrap_if_due(&mut self, is_new: bool, cluster: &Cluster, store: &mut Store) {
        let Some(placement) = cluster.placement(self.address.id()).filter(|_| self.group.is_blank()) else { return };
        let voters = if cluster.has_joined() && placement.is_only_on(cluster.own) {
            // Nobody could rebuild a sole voter.
            &placement.voters
        } else if is_new || (cluster.has_joined() && !placement.is_bootstrapped) {
            &placement.initial_voters
        } else {
            return;
        };
        if voters.contains(&cluster.own) {
            self.group.bootstrap(voters, Bytes::new(), store);
            store.await_sync();
        }
    }

    /// Does this replica's part for a queue that has lost its majority for good.
    pub(super) fn follow_salvage(&mut self, placement: &QueuePlacement, context: &mut Context<'_>) {
        let own = self.group.own();
        let is_sole_voter = |group: &RaftGroup| group.members()[..] == [own] && !group.voters().is_empty();
        match placement.group().salvage {
            Some(Salvage::Comparing(_)) => self.reporter.report_log_end(&self.group, placement, context.outbox),
            Some(Salvage::From(_)) if placement.voters == [own] && !is_sole_voter(&self.group) => {
                self.group.force_sole_voter(self.producers.encode(), self.snapshots.unapplied(), context.store);
            }
            Some(Salvage::From(_)) | None => {}
        }
    }

    pub(super) fn election_priority(
        &self,
        placement: &QueuePlacement,
        cluster: &Cluster,
        health: &ClusterHealth,
        peers: &Peers,
    ) -> ElectionPriority {
        // With a stale catalog, the node could apply old rules or serve a queue that the others have deleted.
        if cluster.quorum_status() != QuorumStatus::InQuorum {
            return ElectionPriority::None;
        }
        // The group may still have a majority, and must commit nothing after its logs have been compared.
        if matches!(placement.group().salvage, Some(Salvage::Comparing(_))) {
            return ElectionPriority::None;
        }
        let voters = self.group.voters();
        if health.must_step_down(cluster.own.node(), &voters) {
            return ElectionPriority::None;
        }
        let place = |node| placement.nodes.iter().position(|it| *it == node).unwrap_or(usize::MAX);
        let rank = |node: NodeId| (health.rank(node), !cluster.is_active(node), place(node), node);
        let rivals = voters.into_iter().filter(|voter| peers.reaches(*voter));
        let ahead = rivals.filter(|rival| rank(rival.node()) < rank(cluster.own.node())).count() as u32;
        // The first election is slower, so that a new queue starts on the node that the catalog chose.
        ElectionPriority::After(if placement.is_bootstrapped { ahead } else { FIRST_ELECTION_STEPS * ahead })
    }

    /// Serves a converted queue from the moment that its log begins. A sole voter wins its election at once, unless
    /// it may not stand.
    pub(super) fn lead_in_place(
        &mut self,
        placement: &QueuePlacement,
        cluster: &Cluster,
        health: &ClusterHealth,
        peers: &Peers,
        now: Timestamp,
    ) {
        self.group.watch(self.election_priority(placement, cluster, health, peers), peers, now);
        self.start_serving();
    }

    fn start_serving(&mut self) {
        self.leader_state = Some(LeaderState {
            term: self.group.term(),
            senders: self.producers.senders.clone(),
            deferred: VecDeque::new(),
            returning: ReturningConsumers::default(),
            drained_at: None,
        });
    }

    /// Makes an elected leader serve once it has applied its whole log. Returns whether it has just started to.
    pub(super) fn serve_if_ready(
        &mut self,
        placement: &QueuePlacement,
        queue: &mut Queue,
        context: &mut Context<'_>,
    ) -> bool {
        let is_caught_up = self.group.applied() == self.group.last_index() && !self.snapshots.has_unapplied();
        if !self.group.is_leader() || !(is_caught_up || self.leader_state.is_some()) {
            return false;
        }
        // The first report lets the group grow, so the log and all the messages before it must be on the disk by then.
        let is_stored = placement.is_bootstrapped || (!queue.is_converting() && self.group.applied() > 1);
        if is_stored {
            self.reporter.report_members(&self.group, placement, cluster_of(context.catalog), context.outbox);
        }
        if !placement.is_bootstrapped && !queue.is_converting() {
            self.first_term = Some(self.group.term());
        }
        // A conversion may be waiting for disk space, which only the queue's consumers can free.
        let starts_serving = self.leader_state.is_none()
            && (placement.is_bootstrapped || queue.is_converting())
            && !self.group.is_transferring()
            && !self.is_stalled;
        if starts_serving {
            queue.lead(context.now, context.store);
            self.start_serving();
            if let Some(state) = self.leader_state.as_mut().filter(|state| self.first_term != Some(state.term)) {
                state.returning.expect(queue, context.now);
            }
            self.first_term = None;
        }
        starts_serving
    }

    /// Moves a leader's group towards the catalog's placement, and returns whether to transfer the leadership.
    pub(super) fn reconcile(
        &mut self,
        placement: &QueuePlacement,
        cluster: &Cluster,
        peers: &Peers,
        statuses: &NodeStatuses,
        gate: TransferGate,
        now: Timestamp,
    ) -> Transfer {
        let is_serving = self.is_serving() && placement.is_bootstrapped;
        let Some(state) = self.leader_state.as_mut().filter(|_| is_serving) else { return Transfer::NotYet(None) };
        let (wanted, own) = (cluster.wanted_voters(placement), cluster.own);
        state.drained_at = (!cluster.is_active(own.node())).then(|| state.drained_at.unwrap_or(now));
        let awaits_clients =
            gate.has_own_clients && state.drained_at.is_some_and(|at| now.since(at) < CLIENTS_LEAVE_TIME_MAX);
        self.reporter.prepare_report(&mut self.group, placement);
        if !cluster.can_move_replicas() || placement.group().term == self.group.term() {
            let kept = voters_to_keep(&self.group, &wanted, placement, cluster, &statuses.health, peers);
            self.group.reconcile_voters(kept.as_ref().unwrap_or(&wanted), peers);
        }
        let must_leave = !wanted.contains(&own);
        let eligible = wanted.iter().copied().filter(|it| must_leave || cluster.is_active(it.node()));
        let health = &statuses.health;
        let must_move = must_leave || !cluster.is_active(own.node());
        let is_fit = |node| if must_move { health.can_write(node) } else { health.alarm_of(node).is_none() };
        let candidates = eligible.filter(|it| *it != own && statuses.is_in_quorum(it.node()) && is_fit(it.node()));
        let candidates = candidates.filter(|it| self.group.can_transfer_to(*it, peers));
        let Some(transferee) = candidates.min_by_key(|it| health.rank(it.node())) else {
            return Transfer::NotYet(None);
        };
        // A leader whose disk takes no writes steps down instead, once the others are known to do without it.
        let is_low_on_space = health.own_alarm().is_some_and(DiskAlarm::allows_writes);
        let fit_since = peers.linked_since(transferee.node()).max(health.healthy_since(transferee.node()));
        let is_rebalanced = cluster.rebalance.is_active && transferee == wanted[0];
        let due = if must_move || is_low_on_space || is_rebalanced {
            self.last_transfer + TRANSFER_RETRY_DELAY
        } else if let Some(since) = fit_since.filter(|_| transferee == wanted[0]) {
            since.max(self.last_transfer) + REBALANCE_DELAY
        } else {
            return Transfer::NotYet(None);
        };
        let is_convenient = gate.has_room && !gate.is_used_by_backup;
        if due > now || !(is_convenient || is_low_on_space) || awaits_clients {
            return Transfer::NotYet(Some(due.max(now + TRANSFER_POLL_DELAY)));
        }
        Transfer::To(transferee)
    }

    /// The transferee has the whole log before it leads, so it knows exactly which messages have been delivered.
    pub(super) fn transfer_leadership(&mut self, transferee: ReplicaId, queue: &mut Queue, context: &mut Context<'_>) {
        queue.prepare_handover(context);
        self.propose(context.store);
        self.last_transfer = context.now;
        self.group.transfer_leadership(transferee, context.now);
    }

    pub(super) fn apply(
        &mut self,
        Progress { installed, committed }: Progress<Operation>,
        queue: &mut Queue,
        context: &mut Context<'_>,
    ) {
        if let Some(state) = installed {
            self.producers = ProducerState::decode(&state).expect("the snapshot was checked on arrival");
        }
        for operation in committed.into_iter().flatten() {
            self.producers.apply(&operation);
            queue.messages_mut().apply_committed(operation.into(), context.now, context.store);
        }
    }
}

/// If the target of a move fails just after it has become a voter, the source stays until the queue has all its copies
/// again. Returns `None` unless that adds to the `wanted` voters.
fn voters_to_keep(
    group: &RaftGroup,
    wanted: &[ReplicaId],
    placement: &QueuePlacement,
    cluster: &Cluster,
    health: &ClusterHealth,
    peers: &Peers,
) -> Option<Vec<ReplicaId>> {
    let state = placement.group();
    let is_up = |it: &ReplicaId| (*it == group.own() || peers.reaches(*it)) && health.alarm_of(it.node()).is_none();
    if state.outgoing.is_empty() || wanted.iter().all(is_up) {
        return None;
    }
    let is_source = |node| state.outgoing.contains(&node) && !state.excluded.contains(&node) && cluster.is_active(node);
    let sources = group.voters().into_iter().filter(|voter| is_source(voter.node()) && is_up(voter));
    Some(wanted.iter().copied().chain(sources).collect())
}
