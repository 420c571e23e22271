//! One replica of a queue: its Raft group, and when it leads.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::{
    notes::{Conditions, ToHost, ToRelay},
    streams::Streams,
    summary::{Senders, Summary},
    ties::TieKey,
};
use crate::{
    catalog::{Cluster, ClusterChange, Command, QueuePlacement, QuorumStatus},
    mail::Peers,
    model::{NodeId, QueueAddress, ReplicaId, Timestamp},
    queue::{Context, Queue},
    replication::{ElectionPriority, Progress, RaftGroup, Replay},
    store::{Operation, Store},
};

/// A node that has come back gets the lead of its queues again after this long, so that one which flaps does not.
const REBALANCE_DELAY: Duration = Duration::from_secs(30);
const FIRST_ELECTION_STEPS: u32 = 16;
const HANDOVER_QUEUE_DELAY: Duration = Duration::from_millis(25);
/// How long a drained node waits for its own clients to give back what they have not seen.
const CLIENTS_LEAVE_TIME_MAX: Duration = Duration::from_secs(1);
const HANDOVER_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Replica {
    pub(super) address: QueueAddress,
    pub(super) group: RaftGroup,
    pub(super) reign: Option<Reign>,
    pub(super) streams: Streams,
    pub(super) scheduled: Option<Timestamp>,
    /// The catalog has been told of its voters, and does not show that yet.
    pub(super) has_reported: bool,
    pub(super) summary: Summary,
    last_handover: Timestamp,
}

/// The time for which a leader serves clients.
pub(super) struct Reign {
    pub(super) term: u64,
    /// With what it has proposed.
    pub(super) senders: Senders,
    /// Each waits until the entry at its index is applied, and comes with its tie.
    pub(super) deferred: VecDeque<(u64, TieKey, u64, Deferred)>,
    /// Since when its node has been out of service.
    drained_at: Option<Timestamp>,
}

pub(super) enum Handover {
    /// With when to ask again.
    NotYet(Option<Timestamp>),
    To(ReplicaId),
}

pub(super) enum Deferred {
    Item(ToHost),
    Answer(ToRelay),
}

impl Replica {
    /// Without steps on record the replica is blank.
    pub(super) fn new(address: QueueAddress, own: ReplicaId, replay: Replay, store: &mut Store) -> Self {
        let serial = replay.last_serial();
        let (summary, group) = match replay.finish().filter(|recovered| recovered.replica == own) {
            Some(it) => {
                (Summary::decode(&it.data).expect("the replay has checked it"), RaftGroup::resume(address.id(), it))
            }
            None => (Summary::default(), RaftGroup::begin(address.id(), own, &[], Bytes::new(), serial, store)),
        };
        Self {
            address,
            group,
            reign: None,
            streams: Streams::default(),
            scheduled: None,
            has_reported: false,
            summary,
            last_handover: Timestamp::default(),
        }
    }

    /// The index of the last entry, once all that is decided has been proposed.
    pub(super) fn horizon(&self, store: &Store) -> u64 {
        self.group.last_index() + u64::from(store.proposals.size(self.address.id()) > 0)
    }

    pub(super) fn propose(&mut self, store: &mut Store) {
        if let Some(operations) = store.proposals.take(self.address.id()).filter(|_| self.is_reigning()) {
            self.group.propose(operations);
        }
    }

    pub(super) fn is_reigning(&self) -> bool {
        self.reign.as_ref().is_some_and(|reign| reign.term == self.group.term())
            && self.group.is_leader()
            && !self.group.is_handing_over()
    }

    /// Begins the log, unless this replica may have had one before and lost it. `is_new` says that no earlier run of the
    /// node has known of the queue.
    pub(super) fn bootstrap_if_due(&mut self, is_new: bool, cluster: &Cluster, store: &mut Store) {
        let Some(placement) = cluster.placement(self.address.id()).filter(|_| self.group.is_blank()) else { return };
        let voters = match cluster.has_joined() {
            // Nobody could rebuild a sole voter.
            true if placement.is_only_on(cluster.own) => &placement.voters,
            has_joined if is_new || (has_joined && !placement.is_bootstrapped) => &placement.initial_voters,
            _ => return,
        };
        if voters.contains(&cluster.own) {
            self.group.bootstrap(voters, Bytes::new(), store);
            store.await_sync();
        }
    }

    pub(super) fn election_priority(
        &self,
        placement: &QueuePlacement,
        cluster: &Cluster,
        peers: &Peers,
    ) -> ElectionPriority {
        // It would serve by old rules, or a queue that the others have deleted.
        if cluster.quorum_status() != QuorumStatus::InQuorum {
            return ElectionPriority::None;
        }
        let place = |node| placement.nodes.iter().position(|it| *it == node).unwrap_or(usize::MAX);
        let rank = |node: NodeId| (!cluster.is_active(node), place(node), node);
        let rivals = self.group.voters().into_iter().filter(|voter| peers.reaches(*voter));
        let ahead = rivals.filter(|rival| rank(rival.node()) < rank(cluster.own.node())).count() as u32;
        // A new queue is in no hurry, and should begin where the catalog has placed it.
        ElectionPriority::After(if placement.is_bootstrapped { ahead } else { FIRST_ELECTION_STEPS * ahead })
    }

    /// Returns whether its reign has begun.
    pub(super) fn take_office(
        &mut self,
        placement: &QueuePlacement,
        queue: &mut Queue,
        context: &mut Context<'_>,
    ) -> bool {
        let is_level = self.group.applied() == self.group.last_index() && !self.streams.has_arrivals();
        if !self.group.is_leader() || !(is_level || self.reign.is_some()) {
            return false;
        }
        let voters = self.group.voters().to_vec();
        if (!placement.is_bootstrapped || placement.voters != voters)
            && !std::mem::replace(&mut self.has_reported, true)
        {
            let change = ClusterChange::SetVoters { queue: self.address.id(), voters };
            context.outbox.change_catalog(Command::Cluster(change), None);
        }
        let begins = self.reign.is_none() && placement.is_bootstrapped && !self.group.is_handing_over();
        if begins {
            queue.lead(context.now, context.store);
            self.reign = Some(Reign {
                term: self.group.term(),
                senders: self.summary.senders.clone(),
                deferred: VecDeque::new(),
                drained_at: None,
            });
        }
        begins
    }

    /// Has a leader move its group towards what the catalog says, and gives whether it should hand over.
    pub(super) fn steer(
        &mut self,
        placement: &QueuePlacement,
        cluster: &Cluster,
        (peers, conditions): (&Peers, &Conditions),
        (may_hand_over, has_own_clients): (bool, bool),
        now: Timestamp,
    ) -> Handover {
        let is_reigning = self.is_reigning();
        let Some(reign) = self.reign.as_mut().filter(|_| is_reigning) else { return Handover::NotYet(None) };
        let (wanted, own) = (cluster.wanted_voters(placement), cluster.own);
        reign.drained_at = (!cluster.is_active(own.node())).then(|| reign.drained_at.unwrap_or(now));
        let awaits_clients =
            has_own_clients && reign.drained_at.is_some_and(|at| now.since(at) < CLIENTS_LEAVE_TIME_MAX);
        self.group.seek_voters(&wanted, peers);
        let must_go = !wanted.contains(&own);
        let fit = wanted.iter().copied().filter(|it| must_go || cluster.is_active(it.node()));
        let is_in_touch = |it: &ReplicaId| conditions.get(&it.node()).is_some_and(|condition| condition.is_in_touch);
        let mut heirs = fit.filter(|it| *it != own).filter(is_in_touch);
        let Some(heir) = heirs.find(|it| self.group.can_hand_over_to(*it, peers)) else {
            return Handover::NotYet(None);
        };
        let due = if must_go || !cluster.is_active(own.node()) {
            self.last_handover + HANDOVER_RETRY_DELAY
        } else if let Some(since) = peers.linked_since(heir.node()).filter(|_| heir == wanted[0]) {
            since.max(self.last_handover) + REBALANCE_DELAY
        } else {
            return Handover::NotYet(None);
        };
        if due > now || !may_hand_over || awaits_clients {
            return Handover::NotYet(Some(due.max(now + HANDOVER_QUEUE_DELAY)));
        }
        Handover::To(heir)
    }

    /// The heir has the whole log before it leads, so it knows exactly which messages have been delivered.
    pub(super) fn hand_over(&mut self, heir: ReplicaId, queue: &mut Queue, context: &mut Context<'_>) {
        queue.prepare_handover(context);
        self.propose(context.store);
        self.last_handover = context.now;
        self.group.hand_over_to(heir, context.now);
    }

    pub(super) fn apply(
        &mut self,
        Progress { installed, committed }: Progress<Operation>,
        queue: &mut Queue,
        context: &mut Context<'_>,
    ) {
        if let Some(state) = installed {
            self.summary = Summary::decode(&state).expect("it was checked when it came");
        }
        for operation in committed.into_iter().flatten() {
            self.summary.apply(&operation);
            queue.apply(operation, context.now, context.store);
        }
    }
}
