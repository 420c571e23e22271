//! A shard's work as part of a cluster.
//!
//! Every node assigns each queue to one of its shards, and channels send their requests to that local shard. If the
//! queue is replicated or on another node, a [proxy] forwards the requests to the queue's host or leader. A
//! [proxy session](proxy_session) there turns them into ordinary requests again, so connections know nothing of nodes.

mod discards;
mod early_messages;
mod group_reporter;
mod host;
mod intake;
mod leaderless;
mod node_statuses;
mod pacing;
mod peer_message;
mod producer_state;
mod proxies;
mod proxy;
mod proxy_consumers;
mod proxy_session;
mod proxy_sessions;
mod redirects;
mod remote_clients;
mod replica;
mod replica_report;
mod replicas;
mod returning_consumers;
mod snapshot_transfer;
mod unhealthy_followers;
mod usage_reports;

use std::{collections::BTreeSet, mem};

use self::{
    discards::Discards,
    early_messages::EarlyMessages,
    host::Host,
    node_statuses::NodeStatuses,
    peer_message::{PeerMessage, PeerSender},
    proxies::Proxies,
    proxy_session::OpenRequest,
    redirects::{Redirect, Redirects},
    replicas::cluster_of,
    usage_reports::UsageReports,
};
pub use self::{producer_state::replay_wal, replica_report::ReplicaReport};
use super::turn::Turn;
use crate::{
    catalog::{Catalog, ClusterHealth, QuorumStatus},
    mail::{Batch, Event, PeerEvent, Peers, Request},
    model::{DiskAlarm, NodeId, QueueAddress, ShardId, Timestamp},
    protocol::amqp091::Pool,
    replication::Replay,
    store::{Store, StoreError},
};

/// A shard handles its messages to itself in the same turn, for at most this many rounds.
const ROUNDS_MAX: usize = 4;

pub(super) struct Clustered {
    shard: ShardId,
    sender: PeerSender,
    proxies: Proxies,
    host: Host,
    redirects: Redirects,
    early_messages: EarlyMessages,
    next_queue_id: u64,
    membership_revision: Option<u64>,
    statuses: NodeStatuses,
    usage: UsageReports,
}

impl Clustered {
    pub(super) fn new(shard: ShardId, catalog: &Catalog, now: Timestamp) -> Self {
        Self {
            shard,
            sender: PeerSender {
                own: cluster_of(catalog).own,
                started_at: now,
                peers: Peers::default(),
                to_self: Vec::new(),
            },
            proxies: Proxies::default(),
            host: Host::new(catalog),
            redirects: Redirects::default(),
            early_messages: EarlyMessages::default(),
            next_queue_id: 0,
            membership_revision: None,
            statuses: NodeStatuses::new(shard, catalog),
            usage: UsageReports::new(shard, catalog),
        }
    }

    /// All of a node's shards share this budget.
    pub(super) fn set_leaderless_pool(&mut self, pool: Pool) {
        self.proxies.leaderless_pool = Some(pool);
    }

    pub(super) fn peers(&mut self) -> &mut Peers {
        &mut self.sender.peers
    }

    /// Returns the bytes that count against the send windows.
    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> usize {
        self.proxies.in_flight() + self.host.replicas.in_flight()
    }

    pub(super) fn take_failure(&mut self) -> Option<StoreError> {
        self.host.replicas.take_failure()
    }

    pub(super) fn recover(&mut self, address: QueueAddress, replay: Replay, store: &mut Store) {
        self.host.replicas.recover(address, replay, store);
    }

    /// A checkpoint has just recorded the queue's messages. Its log must follow in the same append.
    pub(super) fn checkpoint(&mut self, address: QueueAddress, store: &mut Store) {
        self.host.replicas.checkpoint(address, store);
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        self.host.replicas.journaled(serial);
        self.host.discards.journaled(serial);
    }

    pub(super) fn discards(&mut self) -> &mut Discards {
        &mut self.host.discards
    }

    /// Continues the queue's snapshot transfers, since a page that they wait for may have been loaded.
    pub(super) fn resume_snapshots(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        if self.host.replicas.get(address.id()).is_some_and(|replica| replica.snapshots.is_sending()) {
            self.host.replicas.send_output(address.id(), &mut self.sender, turn);
        }
    }

    pub(super) fn report(&self, address: QueueAddress) -> Option<ReplicaReport> {
        Some(ReplicaReport::new(self.host.replicas.get(address.id())?, &self.sender.peers))
    }

    /// Whether this replica is about to serve as the leader, or is the first that is left after the leader was lost.
    pub(super) fn stands_in_for_leader(&self, address: QueueAddress) -> bool {
        let Some(group) = self.host.replicas.get(address.id()).map(|replica| &replica.group) else { return false };
        let is_reachable = |replica: &_| *replica == group.own() || self.sender.peers.reaches(*replica);
        if let Some(leader) = group.leader().filter(is_reachable) {
            return leader == group.own();
        }
        // A replica that reaches all the others may just not have heard from their leader yet.
        let voters = group.voters();
        !voters.iter().all(is_reachable) && voters.into_iter().find(is_reachable) == Some(group.own())
    }

    /// Returns the nodes' health if it may have changed since the last call.
    pub(super) fn take_changed_health(&mut self) -> Option<&ClusterHealth> {
        self.statuses.take_changed_health()
    }

    /// Sets or clears the alarm of this node's own disk.
    pub(super) fn set_alarm(&mut self, alarm: Option<DiskAlarm>, now: Timestamp) {
        self.statuses.set_own_alarm(alarm, &mut self.sender.peers, now);
        self.host.replicas.mark_all_dirty();
    }

    /// Handles the requests that are not for this shard's own queues, and removes them from the batch.
    pub(super) fn take_requests(&mut self, batch: &mut Batch, turn: &mut Turn<'_>) {
        if !self.redirects.is_empty() {
            self.redirects.apply(batch, &self.proxies, &mut self.host.sessions, &mut turn.context);
        }
        self.proxies.take_requests(batch, &mut turn.context);
        batch.requests.retain(|request| {
            let &Request::Reconfigure(address) = request else { return true };
            self.reconfigure(address, turn);
            !address.is_relayed() || turn.table.stored(address).is_some()
        });
    }

    /// A queue on another node has been converted, and has this address now.
    pub(super) fn convert_proxy(&mut self, address: QueueAddress) {
        self.proxies.convert(address);
    }

    /// Starts the Raft group of a converted queue that this node hosts, and puts a proxy between the queue and the
    /// node's own clients. No client notices either.
    pub(super) fn convert_hosted(&mut self, before: QueueAddress, after: QueueAddress, turn: &mut Turn<'_>) {
        let catalog = turn.context.catalog;
        let Some(queue) = turn.table.stored(after) else { return };
        let clients = queue.lead_in_place(&mut turn.context);
        let (own, proxy) = (catalog.own_node(), self.proxies.get_and_mark_dirty(after, catalog));
        let request = proxy.open_in_place(own, cluster_of(catalog).incarnation);
        let session = self.host.lead_in_place(after, request, &self.statuses, &self.sender, turn);
        for consumer in clients.consumers {
            let address = consumer.address;
            turn.context.outbox.event(address.channel, Event::Converted { consumer: address.id, queue: after });
            proxy.consumers.adopt(consumer);
            self.host.sessions.adopt_consumer((after.id(), own), address, turn);
        }
        for (from, call) in clients.calls {
            proxy.call(Some(from), call, &turn.context);
        }
        self.redirects.add(Redirect { before, after, session });
        // A node that is cut off or still joining must not lead.
        self.host.stop_serving_if_deposed(after.id(), &mut self.sender, turn);
    }

    pub(super) fn receive(&mut self, event: PeerEvent, turn: &mut Turn<'_>) {
        self.host.sessions.run(turn);
        match event {
            PeerEvent::Packet(node, bytes) => {
                for message in self.sender.peers.decode(node, &bytes) {
                    self.handle_message(node, message, turn);
                }
            }
            PeerEvent::Up(link) => {
                let node = link.replica.node();
                self.sender.peers.add(link, turn.context.now);
                self.statuses.link_up(link, &mut self.sender.peers);
                self.usage.link_up(&link, turn.context.catalog, &mut self.sender.peers);
                self.host.replicas.link_changed(node);
            }
            PeerEvent::Down(node) => {
                self.sender.peers.remove(node);
                self.statuses.link_down(node, &mut self.sender.peers);
                self.usage.link_down(node, turn.context.catalog);
                self.host.discards.link_down(node);
                self.early_messages.forget(node);
                self.proxies.node_down(node, &mut turn.context);
                for key in self.host.sessions.of_node(node) {
                    self.host.disconnect(key, turn);
                }
                self.host.replicas.link_changed(node);
            }
        }
    }

    /// Does all the work that has become possible, and sends the output.
    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) {
        self.follow_catalog(turn);
        self.usage.send_changes(turn.context.catalog, &mut self.sender.peers, turn.context.outbox, turn.context.now);
        self.host.review_deletions(turn);
        let has_health_settled = self.statuses.health.settle(turn.context.now);
        if has_health_settled {
            self.host.replicas.mark_all_dirty();
        }
        for _ in 0..ROUNDS_MAX {
            self.host.sessions.run(turn);
            for message in mem::take(&mut self.sender.to_self) {
                self.handle_message(self.sender.own.node(), message, turn);
            }
            self.host.poll(&self.statuses, &mut self.sender, turn);
            let leader_of = |queue| Some(self.host.replicas.get(queue)?.group.leader()?.node());
            self.proxies.poll(leader_of, &mut self.sender, &mut turn.context);
            if self.sender.to_self.is_empty() && turn.context.store.proposals.is_empty() {
                break;
            }
        }
    }

    pub(super) fn deadline(&self, store: &Store) -> Option<Timestamp> {
        if !self.sender.to_self.is_empty() || !store.proposals.is_empty() || self.usage.is_due() {
            return Some(Timestamp::default());
        }
        [self.host.deadline(), self.proxies.deadline(), self.statuses.health.deadline(), self.usage.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn handle_message(&mut self, from: NodeId, message: PeerMessage, turn: &mut Turn<'_>) {
        let next_queue_id = turn.context.catalog.next_queue_id();
        // This handles the early messages first, so that a later one cannot overtake them.
        self.follow_catalog(turn);
        match message {
            PeerMessage::Open { queue, .. } | PeerMessage::Raft { queue, .. } | PeerMessage::Chunk { queue, .. }
                if queue >= next_queue_id =>
            {
                self.early_messages.push(from, message, &turn.context.store.limits);
            }
            PeerMessage::Open { queue, shard_key, session, incarnation } => {
                let request = OpenRequest { shard_key, number: session, incarnation };
                self.host.open_session((queue, from), request, &mut self.sender, turn);
            }
            PeerMessage::ToHost { queue, session, items } => self.host.serve((queue, from), session, items, turn),
            PeerMessage::ToProxy { queue, session, items } => {
                self.proxies.receive(queue, session, items, &mut turn.context)
            }
            PeerMessage::Raft { message, .. } if message.to != self.sender.own => {}
            PeerMessage::Raft { queue, message } => {
                self.host.replicas.receive_raft(queue, from, *message, &mut self.sender.peers, turn);
                self.host.stop_serving_if_deposed(queue, &mut self.sender, turn);
            }
            PeerMessage::Chunk { to, .. } if to != self.sender.own => {}
            PeerMessage::Chunk { queue, number, data, .. } => {
                self.host.replicas.receive_chunk(queue, from, number, data, turn)
            }
            PeerMessage::ChunkStored { queue, number, ends } => {
                if let Some(replica) = self.host.replicas.get_and_mark_dirty(queue, turn) {
                    replica.snapshots.chunk_stored(number, ends, turn.context.now);
                }
            }
            PeerMessage::Status(status) => {
                // That node may now be able to accept a leadership transfer.
                let is_news = self.statuses.receive_status(from, status, &self.sender.peers, turn.context.now);
                if is_news {
                    self.host.replicas.mark_all_dirty();
                }
            }
            PeerMessage::Health(report) => {
                let is_news = self.statuses.receive_health(from, report, turn.context.now);
                if is_news {
                    self.host.replicas.mark_all_dirty();
                }
            }
            PeerMessage::Settled { to, .. } if to != self.sender.own => {}
            PeerMessage::Settled { queue, positions, .. } => self.host.replicas.receive_settled(queue, positions, turn),
            PeerMessage::Discarding { queue, shard_key } => {
                self.host.note_discard(queue, from, shard_key, &mut self.sender)
            }
            PeerMessage::DiscardNoted { queue } => self.host.discards.noted_by(queue, from),
            PeerMessage::Usage(counts) => self.usage.receive(from, counts, turn.context.catalog, turn.context.now),
        }
    }

    /// Reacts to a queue that was declared or deleted, or whose placement or rules have changed.
    fn reconfigure(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        if turn.context.catalog.queue(address).is_none() && self.redirects.remove(address) {
            // Without its redirect, the queue could be given the positions of its proxy.
            turn.table.delete(address, None, &mut turn.context);
        }
        self.host.reconfigure(address.id(), &mut self.sender, turn);
        self.proxies.wake(address.id());
    }

    fn follow_catalog(&mut self, turn: &mut Turn<'_>) {
        let catalog = turn.context.catalog;
        let cluster = cluster_of(catalog);
        let has_quorum_changed = turn.table.quorum_status() != cluster.quorum_status();
        if has_quorum_changed {
            turn.table.set_quorum_status(cluster.quorum_status(), catalog, turn.context.now);
            turn.table.dispatch(&mut turn.context);
            self.statuses.set_own_quorum(cluster.quorum_status() == QuorumStatus::InQuorum, &mut self.sender.peers);
        }
        let revision = Some(cluster.membership.revision);
        if self.membership_revision != revision || has_quorum_changed {
            self.membership_revision = revision;
            turn.context.flow_control.set_node_count(cluster.membership.members.len());
            let addresses = cluster.placements().map(|placement| placement.address);
            let on_this_shard: BTreeSet<_> = addresses.filter(|address| address.shard() == self.shard).collect();
            for address in on_this_shard {
                self.reconfigure(address, turn);
            }
        }
        if self.next_queue_id != catalog.next_queue_id() {
            self.next_queue_id = catalog.next_queue_id();
            self.host.sessions.run(turn);
            for (from, message) in self.early_messages.take() {
                self.handle_message(from, message, turn);
            }
        }
    }
}
