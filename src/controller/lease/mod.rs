//! Leases on the catalog, so that no node routes a message by a catalog that lacks an answered change.
//!
//! The catalog's leader polls every node once a second. A node's reply confirms the leader's term, and also requests a
//! lease. The leader grants it once a majority has replied, and once the node has published what was committed at the
//! poll. A change is answered only when it is *visible*: each node has published it, or has no lease left.

mod grantor;
mod watchdog;

use std::{mem, time::Duration};

use serde::{Deserialize, Serialize};

use self::{grantor::Grantor, watchdog::Watchdog};
use crate::{
    catalog::Cluster,
    mail::Peers,
    model::{BootTime, FeatureLevel, NodeId, ReplicaId},
    replication::RaftGroup,
};

/// A lease outlasts a poll period plus the failover after the default `--peer-timeout`, so a failover causes no gap.
const LEASE_TIME: Duration = Duration::from_secs(3);
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Variants are sent by position: add new ones at the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum LeaseMessage {
    Poll(Poll),
    Request(Request),
    /// The duration counts from the request, by the requester's clock, so no delay on the way can prolong the lease.
    Grant {
        requested_at: BootTime,
        duration: Duration,
    },
    /// No node routes by a catalog older than this index any more. That stays true, whoever leads.
    Visible(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Poll {
    term: u64,
    /// This time is on the leader's clock.
    sent_at: BootTime,
    /// A node must have published this index to get a lease for this poll.
    index: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Request {
    poll: Poll,
    /// This time is on the requester's clock.
    requested_at: BootTime,
}

/// The current state that leases depend on.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) group: &'a RaftGroup,
    pub(super) cluster: &'a Cluster,
    pub(super) peers: &'a Peers,
    /// Returns the index that this node, or a reachable one, has published.
    pub(super) published_on: &'a dyn Fn(NodeId) -> u64,
    /// The clock must be read after all incoming messages were passed to [`Leases::receive`].
    pub(super) now: BootTime,
}

/// This node's lease and, while it leads, those that it has granted.
#[derive(Default)]
pub(super) struct Leases {
    end: BootTime,
    visible: u64,
    inbox: Vec<(NodeId, LeaseMessage)>,
    grantor: Option<Grantor>,
    watchdog: Watchdog,
}

impl Leases {
    /// Returns when this node's lease expires.
    pub(super) fn end(&self) -> BootTime {
        self.end
    }

    /// Changes up to this index may be answered.
    pub(super) fn visible(&self) -> u64 {
        self.visible
    }

    pub(super) fn receive(&mut self, from: NodeId, message: LeaseMessage) {
        self.inbox.push((from, message));
    }

    /// Drops the node's pending messages. Its next link may lead to another process, whose clock is unrelated to
    /// theirs.
    pub(super) fn link_changed(&mut self, node: NodeId) {
        self.inbox.retain(|(from, _)| *from != node);
        if let Some(grantor) = &mut self.grantor {
            grantor.link_changed(node);
        }
    }

    /// Whether the replica may hold a lease. Only the current leader can rule that out.
    pub(super) fn may_be_held_by(&self, replica: ReplicaId, group: &RaftGroup) -> bool {
        self.grantor.as_ref().is_none_or(|grantor| grantor.term() != group.term() || grantor.waits_for(replica))
    }

    /// Handles the received messages, and returns those to send.
    pub(super) fn work(&mut self, view: View<'_>) -> Vec<(NodeId, LeaseMessage)> {
        let own = view.group.own().node();
        let mut outgoing = Vec::new();
        let is_in_force = view.cluster.feature_level >= FeatureLevel::SAFE_DEFAULTS;
        if !is_in_force || !view.group.is_leader() {
            self.grantor = None;
        } else if self.grantor.as_ref().is_none_or(|grantor| grantor.term() != view.group.term()) {
            self.grantor = Some(Grantor::new(view));
        }
        let is_voter = view.group.voters().contains(&view.group.own());
        self.watchdog.watch(view.group.leader().filter(|it| is_in_force && is_voter && it.node() != own), view.now);
        loop {
            for (from, message) in mem::take(&mut self.inbox) {
                self.handle(from, message, view, &mut outgoing);
            }
            if let Some(grantor) = &mut self.grantor {
                grantor.work(view, &mut outgoing);
            }
            // The leader gets its own lease as every other node does.
            self.inbox.extend(outgoing.extract_if(.., |(to, _)| *to == own));
            if self.inbox.is_empty() {
                return outgoing;
            }
        }
    }

    /// Returns the leader if it has stopped polling while its link is up, as it does when its disk hangs.
    pub(super) fn take_stalled_leader(&mut self, now: BootTime) -> Option<ReplicaId> {
        self.watchdog.take_stalled(now)
    }

    pub(super) fn deadline(&self) -> Option<BootTime> {
        self.grantor.as_ref().map(Grantor::deadline).or(self.watchdog.deadline())
    }

    fn handle(
        &mut self,
        from: NodeId,
        message: LeaseMessage,
        view: View<'_>,
        outgoing: &mut Vec<(NodeId, LeaseMessage)>,
    ) {
        match message {
            // A reply would tell a deposed leader that it still leads.
            LeaseMessage::Poll(poll) if poll.term < view.group.term() => {}
            LeaseMessage::Poll(poll) => {
                self.watchdog.note_poll(from, view.now);
                outgoing.push((from, LeaseMessage::Request(Request { poll, requested_at: view.now })));
            }
            LeaseMessage::Request(request) => {
                if let Some(grantor) = &mut self.grantor {
                    grantor.receive(from, request, view);
                }
            }
            LeaseMessage::Grant { requested_at, duration } => {
                self.end = self.end.max(requested_at.min(view.now) + duration.min(LEASE_TIME));
            }
            LeaseMessage::Visible(index) => self.visible = self.visible.max(index),
        }
    }
}
