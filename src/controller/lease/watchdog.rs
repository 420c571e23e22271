//! Notices a leader that has stopped polling. Followers otherwise trust a leader for as long as its link is up, so one
//! hanging disk would cost every node its lease.

use std::time::Duration;

use crate::model::{BootTime, NodeId, ReplicaId};

/// After this long one poll has been missed, and a second of the lease is left for a leader election.
const SILENCE_MAX: Duration = Duration::from_secs(2);
/// Each timeout within this time of the last doubles the next, so that a cluster on slow disks keeps a leader.
const BACKOFF_TIME: Duration = Duration::from_secs(60);
const DOUBLINGS_MAX: u32 = 4;

#[derive(Default)]
pub(super) struct Watchdog {
    leader: Option<ReplicaId>,
    heard_at: BootTime,
    timed_out_at: BootTime,
    doublings: u32,
}

impl Watchdog {
    /// `leader` is `None` while there is no leader to watch.
    pub(super) fn watch(&mut self, leader: Option<ReplicaId>, now: BootTime) {
        if self.leader != leader {
            self.leader = leader;
            self.heard_at = now;
        }
    }

    pub(super) fn note_poll(&mut self, from: NodeId, now: BootTime) {
        if self.leader.is_some_and(|leader| leader.node() == from) {
            self.heard_at = now;
            if now.since(self.timed_out_at) >= BACKOFF_TIME {
                self.doublings = 0;
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<BootTime> {
        self.leader.map(|_| self.heard_at + SILENCE_MAX * (1 << self.doublings))
    }

    pub(super) fn take_stalled(&mut self, now: BootTime) -> Option<ReplicaId> {
        if self.deadline()? > now {
            return None;
        }
        self.timed_out_at = now;
        self.doublings = DOUBLINGS_MAX.min(self.doublings + 1);
        self.leader.take()
    }
}
