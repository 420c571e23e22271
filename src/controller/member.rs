//! A node's part in the catalog's Raft group. It takes the place of a single broker's catalog writer.
//!
//! A change is answered once it is committed, is on this node's disk, and every node with a lease has published it.
//! A driver hands over what has come, calls [`Controller::work`], publishes [`Controller::take_publication`], and only then
//! sends the mail and the packets. It writes the store's appends to a journal of their own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    BootstrapSeed, Stored,
    bootstrap::LISTENING_TIME,
    lease::{LeaseMessage, Leases, View},
    motion::CatalogEntry,
    petitions::Petitions,
    publication::{Publication, Round},
    stored::{encode_image, install_image},
    upgrade::Support,
};
use crate::{
    catalog::{Catalog, Cluster, Command},
    mail::{CatalogRequest, Event, Outbox, PeerEvent, Peers, Port, Reply, encode_to},
    model::{BootTime, ConnectionId, NodeId, ReplicaId, ShardId, Timestamp},
    replication::{BadMessage, Message, Progress, RaftGroup},
    store::{InheritedJournals, Job, Limits, Report, Store, StoreError},
};

/// A proposal that a leader has not committed by then is taken to be lost.
const REPEAT_DELAY: Duration = Duration::from_secs(1);
/// A node with links to a majority, and yet no leader for this long, is not just waiting for an election.
const LEADERLESS_MAX: Duration = Duration::from_secs(3);
/// A node that has missed no more than this much of the log needs no image.
const LOG_SIZE: usize = 1 << 20;

pub struct Setup {
    /// From `--peers`, with this node.
    pub addresses: BTreeMap<NodeId, String>,
    pub shard_count: ShardId,
    /// From running on its own.
    pub has_data: bool,
    pub seed: BootstrapSeed,
    /// The cluster's, should this node found one.
    pub cluster_id: u64,
    /// The journal is replaced once this much more than an image is in it.
    pub journal_size: u64,
}

pub struct Controller {
    pub(super) setup: Setup,
    pub(super) group: RaftGroup,
    pub(super) store: Store,
    pub(super) peers: Peers,
    /// With all that is committed. Shards see it once that is on the disk.
    pub(super) catalog: Catalog,
    pub(super) statuses: BTreeMap<NodeId, Status>,
    /// Since when each member has been out of reach.
    pub(super) lost_at: BTreeMap<NodeId, Timestamp>,
    pub(super) chores_at: Option<Timestamp>,
    /// Until then it founds no cluster.
    pub(super) listens_until: Option<Timestamp>,
    pub(super) leases: Leases,
    lease_deadline: Option<Timestamp>,
    publication: Publication,
    /// Until then it sends no status, or a cluster could be founded on a replica id that the next start has forgotten.
    is_on_disk: bool,
    /// How many committed motions `catalog` had from the start.
    known_motions: usize,
    petitions: Petitions,
    last_proposal: Option<(Attempt, Timestamp)>,
    leaderless_since: Option<Timestamp>,
    journal: Journal,
    outbox: Outbox,
    failure: Option<StoreError>,
}

#[derive(Serialize, Deserialize)]
enum Note {
    Raft(Box<Message>),
    Status(Status),
    /// Only from the feature level `SAFE_DEFAULTS` on.
    Lease(LeaseMessage),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) is_in_cluster: bool,
    pub(super) has_data: bool,
    run: u64,
    published_index: u64,
}

/// The term, its leader, and which join or batch was proposed to that.
type Attempt = (u64, ReplicaId, u64);

struct Journal {
    /// It is replaced when the store has journaled this much.
    full_at: u64,
    /// After this append, the files before this epoch can go.
    retiring: Option<(u64, u64)>,
    inherited: Arc<InheritedJournals>,
}

impl Controller {
    /// `catalog` is the stored one, or the node's own if there is none.
    pub fn new(setup: Setup, stored: Stored, catalog: Arc<Catalog>, now: Timestamp) -> Self {
        let (mut store, own) = (Store::new(Limits::new(u64::MAX, 1)), cluster_of(&catalog).own);
        let known_motions = stored.group.as_ref().map_or(0, |group| group.committed().count());
        let is_on_disk = stored.group.is_some();
        let group = match stored.group {
            Some(recovered) => RaftGroup::resume(0, recovered),
            None => RaftGroup::begin(0, own, &[], encode_image(&catalog), stored.serial, &mut store),
        };
        let inherited = Arc::new(InheritedJournals::of_catalog(stored.journals));
        let mut controller = Self {
            outbox: Outbox::off_shard(setup.shard_count.into()),
            listens_until: (setup.addresses.len() == 1).then(|| now + LISTENING_TIME),
            setup,
            group,
            store,
            peers: Peers::default(),
            catalog: Catalog::clone(&catalog),
            statuses: BTreeMap::new(),
            lost_at: BTreeMap::new(),
            chores_at: None,
            leases: Leases::default(),
            lease_deadline: None,
            publication: Publication::new(catalog),
            is_on_disk,
            known_motions,
            petitions: Petitions::default(),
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
            if let Err(refusal) = (Support { cluster: self.cluster(), peers: &self.peers }).check(&request.command) {
                if let Some((channel, _)) = request.then {
                    self.outbox.event_at(request.reply_shard, channel, Event::Reply(Reply::Refused(refusal)));
                }
                continue;
            }
            // Each replica of a deleted queue says so.
            let is_old_news =
                matches!(request.command, Command::DeleteQueue(queue) if self.catalog.queue(queue).is_none());
            if request.then.is_some() || !is_old_news {
                self.petitions.add(request, now);
            }
        }
    }

    pub fn receive(&mut self, event: PeerEvent, now: Timestamp) {
        match event {
            PeerEvent::Up(link) => {
                let node = link.replica.node();
                self.peers.add(link, now);
                self.lost_at.remove(&node);
                self.group.link_changed(node);
                self.leases.link_changed(node);
                self.send_status(Some(node));
            }
            PeerEvent::Down(node) => {
                self.peers.remove(node);
                self.statuses.remove(&node);
                self.group.link_changed(node);
                self.leases.link_changed(node);
            }
            PeerEvent::Packet(node, bytes) => {
                for note in self.peers.decode(node, &bytes) {
                    match note {
                        Note::Status(status) => drop(self.statuses.insert(node, status)),
                        Note::Lease(message) => self.leases.receive(node, message),
                        Note::Raft(message) => self.receive_raft(node, *message, now),
                    }
                }
            }
        }
    }

    fn receive_raft(&mut self, node: NodeId, message: Message, now: Timestamp) {
        // Raft would store the image in place of the log, so it is tried first.
        if let Some(Err(error)) =
            message.snapshot_data().map(|snapshot| install_image(snapshot, &mut self.catalog.clone()))
        {
            self.failure = Some(error);
        } else if !message.proposed_data().all(CatalogEntry::is_sound) {
            self.peers.close(node, "it proposes a change of the catalog that cannot be decoded or applied");
        } else if let Err(BadMessage(cause)) = self.group.receive(node, message, now) {
            self.peers.close(node, cause);
        }
    }

    pub fn receive_report(&mut self, report: Report, now: Timestamp) {
        let Report::Journaled { serial } = report else { return };
        self.group.synced(serial);
        if !std::mem::replace(&mut self.is_on_disk, true) {
            self.send_status(None);
        }
        while self.publication.advance(serial, &mut self.outbox, now) {
            self.send_status(None);
        }
        if let Some((_, before_epoch)) = self.journal.retiring.take_if(|(append, _)| *append <= serial) {
            self.store.submit(Job::Retire { before_epoch, inherited: self.journal.inherited.clone() });
        }
    }

    /// Both clocks must be read after all that has come was handed over.
    pub fn work(&mut self, now: Timestamp, boot_time: BootTime) {
        self.advance(now);
        self.renew_leases(boot_time);
        if let Some(leader) = self.leases.take_stalled_leader(boot_time) {
            tracing::warn!(node = leader.node(), "the catalog's leader has stopped renewing leases");
            // It is given up as if its link had broken. If it works after all, it answers the call for votes.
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
            self.do_chores(now);
            self.propose(now);
            let applied = self.group.applied();
            let Some(progress) = self.group.advance(&mut self.store) else { break };
            if self.group.applied() > applied {
                self.apply(progress, now);
            }
        }
        self.send_messages();
        self.group.trim(LOG_SIZE, 64 * LOG_SIZE, &self.peers);
        if self.store.journaled() >= self.journal.full_at && self.journal.retiring.is_none() {
            self.replace_journal();
        }
        self.leaderless_since = self.group.leader().is_none().then(|| self.leaderless_since.unwrap_or(now));
        self.publication.set_cut_off(self.is_cut_off(now), &mut self.outbox);
    }

    fn renew_leases(&mut self, now: BootTime) {
        let (own, earlier_end) = (self.group.own().node(), self.leases.end());
        let published_on = |node| match self.statuses.get(&node) {
            _ if node == own => self.publication.index,
            status => status.map_or(0, |status| status.published_index),
        };
        let (group, cluster, peers) = (&self.group, cluster_of(&self.catalog), &self.peers);
        for (node, message) in self.leases.work(View { group, cluster, peers, published_on: &published_on, now }) {
            self.peers.send(node, Port::Controller, false, &Note::Lease(message));
        }
        if self.leases.end() > earlier_end {
            self.publication.renew_lease(self.leases.end(), now, &mut self.outbox);
        }
    }

    fn send_answers(&mut self, now: Timestamp) {
        let mut due = self.petitions.expire(self.leaderless_since, now);
        let published_on = |node| self.statuses.get(&node).map_or(0, |status| status.published_index);
        let everywhere = self.serving_peers().map(published_on).min().unwrap_or(u64::MAX);
        due.extend(self.publication.take_answers(everywhere, self.leases.visible(), now));
        due.into_iter().for_each(|(shard, to, reply)| self.outbox.event_at(shard, to, Event::Reply(reply)));
        self.propose(now);
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.deadline_apart_from_leases().into_iter().chain(self.lease_deadline).min()
    }

    /// None in an idle cluster.
    pub fn deadline_apart_from_leases(&self) -> Option<Timestamp> {
        let repeat_at = self.last_proposal.map(|(_, at)| at + REPEAT_DELAY);
        let at_once = self.group.has_work().then(Timestamp::default);
        let answers = [self.petitions.deadline(self.leaderless_since), self.publication.deadline()];
        let cut_off_at = self.leaderless_since.filter(|_| self.is_in_touch()).map(|since| since + LEADERLESS_MAX);
        let others = [
            cut_off_at,
            at_once,
            self.group.deadline(),
            self.chores_at,
            self.listens_until,
            repeat_at,
            self.store.deadline(),
        ];
        answers.into_iter().chain(others).flatten().min()
    }

    pub fn take_publication(&mut self) -> Option<Arc<Catalog>> {
        self.publication.take()
    }

    /// Why this node must stop.
    pub fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take().or_else(|| self.group.take_failure())
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.group.leader().map(ReplicaId::node)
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

    fn is_in_touch(&self) -> bool {
        cluster_of(&self.publication.catalog).has_joined() && !self.publication.is_cut_off
    }

    fn is_cut_off(&self, now: Timestamp) -> bool {
        let (own, cluster) = (self.group.own().node(), cluster_of(&self.publication.catalog));
        let Some(leader) = self.leader() else {
            let reaches_majority = cluster.is_majority(|node| node == own || self.peers.link(node).is_some());
            let is_overdue = self.leaderless_since.is_some_and(|since| now.since(since) >= LEADERLESS_MAX);
            return self.publication.is_cut_off || (cluster.has_joined() && (!reaches_majority || is_overdue));
        };
        let goal = match leader == own {
            true => Some(self.group.last_index()),
            false => self.statuses.get(&leader).map(|status| status.published_index),
        };
        self.publication.is_cut_off && goal.is_none_or(|goal| goal > self.publication.index)
    }

    /// Those within reach that may have clients. One that joins later sees all changes so far before it has any.
    fn serving_peers(&self) -> impl Iterator<Item = NodeId> {
        self.peers.links().map(|link| link.replica.node()).filter(|node| {
            let joined = self.cluster().member(*node).map(|member| member.incarnation);
            joined.is_some_and(|run| self.statuses.get(node).is_none_or(|status| status.run == run))
        })
    }

    fn status(&self) -> Status {
        let cluster = cluster_of(&self.publication.catalog);
        Status {
            is_in_cluster: cluster.membership.id.is_some(),
            has_data: self.setup.has_data,
            run: cluster.incarnation,
            published_index: self.publication.index,
        }
    }

    fn propose(&mut self, now: Timestamp) {
        let (cluster, node) = (cluster_of(&self.catalog), self.group.own().node());
        let (run, has_joined) = (cluster.incarnation, cluster.has_joined());
        let subject = match cluster.member(node) {
            _ if self.group.leader().is_none() => None,
            _ if has_joined => self.petitions.seal(),
            member => member.filter(|_| self.may_join()).map(|member| !member.incarnation),
        };
        let Some((subject, leader)) = subject.zip(self.group.leader()) else { return self.last_proposal = None };
        let attempt = (self.group.term(), leader, subject);
        if self.last_proposal.is_some_and(|(last, at)| last == attempt && now < at + REPEAT_DELAY) {
            return;
        }
        let mut motion = Vec::new();
        if has_joined {
            motion = self.petitions.encode(run, [node].into_iter().chain(self.serving_peers()).collect());
        } else {
            self.setup.seed.fit_to(&self.catalog);
            let (own_entry, seed) = (self.setup.addresses[&node].clone(), self.setup.seed.clone());
            encode_to(&mut motion, &CatalogEntry::Join { node, run, replaced: !subject, own_entry, seed });
        }
        self.group.propose(motion);
        self.last_proposal = Some((attempt, now));
    }

    fn apply(&mut self, Progress { installed, committed }: Progress<CatalogEntry>, now: Timestamp) {
        let (node, run, mut answers) = (self.group.own().node(), self.cluster().incarnation, Vec::new());
        if let Some(snapshot) = installed {
            install_image(&snapshot, &mut self.catalog).expect("the image was tried when it came");
            let own = self.cluster().member(node).filter(|member| member.incarnation == run);
            answers = self.petitions.skipped(own.map_or(0, |member| member.last_batch));
        }
        for motion in committed.into_iter().skip(std::mem::take(&mut self.known_motions)).flatten() {
            let results = motion.apply(&mut self.catalog);
            match motion {
                CatalogEntry::Batch(batch) if batch.run == run && !results.is_empty() => {
                    match self.petitions.applied(batch.number, results) {
                        Some(more) => answers.extend(more),
                        None => batch.commands.iter().for_each(|(command, owner)| self.disown(command, *owner, now)),
                    }
                }
                CatalogEntry::Join { run: joined, .. } if joined == run => {
                    for error in results.into_iter().filter_map(Result::err) {
                        tracing::error!(cause = error.detail(), "the cluster has refused this node's definitions");
                    }
                }
                _ => {}
            }
        }
        let news = self.catalog.cluster.iter_mut().flat_map(Cluster::take_changed_queues).collect();
        let (append, index, catalog) = (self.store.await_sync(), self.group.applied(), Arc::new(self.catalog.clone()));
        self.publication.prepare(Round { append, index, catalog, news, answers });
    }

    /// For a command that was applied after its refusal. That closed the connection, so nobody would delete its queue.
    fn disown(&mut self, command: &Command, owner: Option<ConnectionId>, now: Timestamp) {
        let Some(owner) = owner.filter(|_| matches!(command, Command::DeclareQueue(_))) else { return };
        let mut queues: Vec<_> = self.catalog.queues_owned_by(owner).collect();
        queues.sort_unstable();
        for command in queues.into_iter().map(Command::DeleteQueue) {
            self.petitions.add(CatalogRequest { command, then: None, reply_shard: 0 }, now);
        }
    }

    /// Without a node it goes to all.
    fn send_status(&mut self, to: Option<NodeId>) {
        let (status, nodes) = (Note::Status(self.status()), self.peers.links().map(|link| link.replica.node()));
        for node in Vec::from_iter(nodes.filter(|node| self.is_on_disk && to.is_none_or(|to| to == *node))) {
            self.peers.send(node, Port::Controller, false, &status);
        }
    }

    fn send_messages(&mut self) {
        let (mut messages, laggards) = self.group.take_messages(&self.peers);
        for follower in laggards {
            messages.push(self.group.snapshot_for(follower, encode_image(&self.catalog)));
            self.group.end_snapshot(follower, true);
        }
        for message in messages {
            self.peers.send(message.to.node(), Port::Controller, true, &Note::Raft(Box::new(message)));
        }
    }

    fn replace_journal(&mut self) {
        let (epoch, snapshot) = (self.store.rotate(), encode_image(&self.catalog));
        self.journal.full_at = self.store.journaled() + self.setup.journal_size + 3 * snapshot.len() as u64;
        self.group.checkpoint(snapshot, Vec::new(), &mut self.store);
        self.journal.retiring = Some((self.store.await_sync(), epoch));
    }
}

pub(super) fn cluster_of(catalog: &Catalog) -> &Cluster {
    catalog.cluster.as_ref().expect("a council has a node's catalog")
}
