//! The leader's side of leases: grants them, and works out which changes are visible on every node that has one.

use std::{collections::BTreeMap, mem, time::Duration};

use super::{LEASE_TIME, LeaseMessage, POLL_PERIOD, Poll, Request, View};
use crate::{
    catalog::MemberState,
    model::{BootTime, NodeId, ReplicaId},
};

/// The leader waits this much longer than a lease lasts, so clocks may differ in speed by 3%.
const DRIFT_MARGIN: Duration = Duration::from_millis(100);

/// A grantor lasts for one term. Every lease ends within `LEASE_TIME` of a poll that a majority has replied to, and so
/// within that time of the next leader's election.
pub(super) struct Grantor {
    term: u64,
    /// Until this entry is applied, the leader may not know of all that is committed.
    first_index: u64,
    next_poll_at: BootTime,
    /// For each node, this is when the last poll that it replied to was sent.
    replies: BTreeMap<ReplicaId, BootTime>,
    /// Each request comes with the time at which it arrived.
    requests: Vec<(ReplicaId, Request, BootTime)>,
    new_links: Vec<NodeId>,
    /// These nodes may hold a lease, so a change is answered only once they have published it.
    holders: BTreeMap<ReplicaId, Holder>,
    visible: u64,
}

#[derive(Default)]
struct Holder {
    until: BootTime,
    published: u64,
}

impl Grantor {
    /// Any member may still have a lease from an earlier leader.
    pub(super) fn new(view: View<'_>) -> Self {
        let mut grantor = Self {
            term: view.group.term(),
            first_index: view.group.last_index(),
            next_poll_at: view.now,
            replies: BTreeMap::new(),
            requests: Vec::new(),
            new_links: Vec::new(),
            holders: BTreeMap::new(),
            visible: 0,
        };
        for replica in members(view) {
            grantor.wait_for(replica, view.now);
        }
        grantor
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    pub(super) fn waits_for(&self, replica: ReplicaId) -> bool {
        self.holders.contains_key(&replica)
    }

    pub(super) fn deadline(&self) -> BootTime {
        self.holders.values().map(|holder| holder.until).fold(self.next_poll_at, Ord::min)
    }

    pub(super) fn link_changed(&mut self, node: NodeId) {
        self.requests.retain(|(replica, ..)| replica.node() != node);
        self.new_links.push(node);
    }

    pub(super) fn receive(&mut self, from: NodeId, request: Request, view: View<'_>) {
        let own = view.group.own();
        let sender = if from == own.node() { Some(own) } else { view.peers.link(from).map(|link| link.replica) };
        if let Some(sender) = sender.filter(|_| request.poll.term == self.term && request.poll.sent_at <= view.now) {
            self.replies.insert(sender, request.poll.sent_at);
            self.requests.push((sender, request, view.now));
        }
    }

    pub(super) fn work(&mut self, view: View<'_>, outgoing: &mut Vec<(NodeId, LeaseMessage)>) {
        for node in mem::take(&mut self.new_links) {
            if let Some(link) = view.peers.link(node) {
                // The node is about to get a lease and may have clients already, so changes wait for it from now on.
                if may_hold_lease(link.replica, view) {
                    self.wait_for(link.replica, view.now);
                }
                outgoing.push((node, LeaseMessage::Visible(self.visible)));
                self.next_poll_at = view.now;
            }
        }
        if self.next_poll_at <= view.now {
            self.next_poll_at = view.now + POLL_PERIOD;
            let poll = Poll { term: self.term, sent_at: view.now, index: view.group.applied().max(self.first_index) };
            broadcast(LeaseMessage::Poll(poll), view, outgoing);
        }
        self.holders.retain(|_, holder| holder.until > view.now);
        self.requests.retain(|(_, request, _)| request.poll.sent_at + LEASE_TIME > view.now);
        if view.group.applied() < self.first_index {
            return;
        }
        self.grant(view, outgoing);
        self.announce_visible(view, outgoing);
    }

    fn grant(&mut self, view: View<'_>, outgoing: &mut Vec<(NodeId, LeaseMessage)>) {
        for (replica, request, received_at) in mem::take(&mut self.requests) {
            let Request { poll, requested_at } = request;
            let published = published_by(replica, view);
            let is_due = published >= poll.index && may_hold_lease(replica, view) && self.is_confirmed(poll, view);
            if is_due {
                // This also stops `visible` from running ahead of a slow node for ever.
                self.wait_for(replica, poll.sent_at);
            }
            if is_due && published >= self.visible {
                // The node counts from its request, so the wait since then is already part of the lease.
                let duration = (poll.sent_at + LEASE_TIME).since(received_at);
                outgoing.push((replica.node(), LeaseMessage::Grant { requested_at, duration }));
            } else {
                self.requests.push((replica, request, received_at));
            }
        }
    }

    fn announce_visible(&mut self, view: View<'_>, outgoing: &mut Vec<(NodeId, LeaseMessage)>) {
        let mut visible = view.group.applied();
        for (replica, holder) in &mut self.holders {
            holder.published = holder.published.max(published_by(*replica, view));
            visible = visible.min(holder.published);
        }
        if visible > self.visible {
            self.visible = visible;
            broadcast(LeaseMessage::Visible(visible), view, outgoing);
        }
    }

    /// Whether no other leader had been elected when the poll was sent.
    fn is_confirmed(&self, poll: Poll, view: View<'_>) -> bool {
        let voters = view.group.voters();
        let replied = voters.iter().filter(|voter| self.replies.get(voter).is_some_and(|at| *at >= poll.sent_at));
        replied.count() > voters.len() / 2
    }

    /// Makes changes wait for the replica until a lease that began no later than `start` has expired.
    fn wait_for(&mut self, replica: ReplicaId, start: BootTime) {
        let holder = self.holders.entry(replica).or_default();
        holder.until = holder.until.max(start + LEASE_TIME + DRIFT_MARGIN);
    }
}

/// Lists the members of the catalog and those of its Raft group, because either list may be ahead of the other.
fn members(view: View<'_>) -> impl Iterator<Item = ReplicaId> {
    view.cluster.membership.members.values().filter_map(|member| member.replica).chain(view.group.members())
}

/// A node that is being removed gets no lease, so that its last one can expire before the cluster forgets it.
fn may_hold_lease(replica: ReplicaId, view: View<'_>) -> bool {
    view.cluster
        .member(replica.node())
        .is_some_and(|it| it.replica == Some(replica) && it.state != MemberState::Leaving)
}

fn published_by(replica: ReplicaId, view: View<'_>) -> u64 {
    if replica == view.group.own() || view.peers.reaches(replica) { (view.published_on)(replica.node()) } else { 0 }
}

fn broadcast(message: LeaseMessage, view: View<'_>, outgoing: &mut Vec<(NodeId, LeaseMessage)>) {
    outgoing.push((view.group.own().node(), message));
    outgoing.extend(view.peers.links().map(|link| (link.replica.node(), message)));
}
