//! Removes from the disk what is left of the replicas that a shard has given up, and then tells the catalog.
//!
//! Until then the catalog gives the node no new replica of those queues, and a restart ignores their files. The next
//! replica has the same id, so a discard also waits until no link has a message from or for the old one.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use super::peer_message::{PeerMessage, PeerSender};
use crate::{
    broker::{checkpoint::Checkpoint, table::QueueTable},
    catalog::{ClusterChange, Command, GroupChange, QueuePlacement},
    mail::Outbox,
    model::{NodeId, Timestamp},
    store::{Job, Purge, Store},
};

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// This maps a queue's id to the revision at which the catalog ordered the discard.
type Orders = BTreeMap<u64, u64>;

#[derive(Default)]
pub(in crate::broker) struct Discards {
    /// An order stays here for as long as the catalog has it, so that it is carried out only once.
    known: Orders,
    /// These nodes have yet to answer [`PeerMessage::Discarding`] for the queue with this id.
    unanswered: BTreeMap<u64, BTreeSet<NodeId>>,
    waiting: Orders,
    /// These share one checkpoint.
    current: Orders,
    stage: Stage,
    /// This is the serial of the last append that has been synced.
    synced: u64,
}

#[derive(Default, Clone, Copy)]
enum Stage {
    #[default]
    Idle,
    /// The replicas' last records are in the append with this serial, or an earlier one.
    Syncing(u64),
    /// The journals before this epoch must be replaced.
    Replacing(u64),
    /// A removal that has failed will be tried again, and could then hit a new replica's file. So that spoils the purge.
    Purging {
        before_epoch: u64,
        is_spoilt: bool,
    },
    Retrying {
        before_epoch: u64,
        at: Timestamp,
    },
}

impl Discards {
    /// Takes the catalog's current order for the queue, if it has one. The replica must be gone from memory.
    pub(super) fn follow(&mut self, queue: u64, placement: Option<&QueuePlacement>, sender: &mut PeerSender) {
        let order = placement.and_then(|it| Some((it.key, *it.group().discarding.get(&sender.own.node())?)));
        let Some((shard_key, revision)) = order else {
            self.known.remove(&queue);
            self.unanswered.remove(&queue);
            return;
        };
        if self.known.insert(queue, revision) == Some(revision) {
            return;
        }
        let nodes: BTreeSet<_> = sender.peers.links().map(|link| link.replica.node()).collect();
        for node in &nodes {
            sender.send(*node, shard_key, PeerMessage::Discarding { queue, shard_key });
        }
        if nodes.is_empty() {
            self.waiting.insert(queue, revision);
        } else {
            self.unanswered.insert(queue, nodes);
        }
    }

    pub(super) fn noted_by(&mut self, queue: u64, node: NodeId) {
        let Some(nodes) = self.unanswered.get_mut(&queue) else { return };
        nodes.remove(&node);
        if nodes.is_empty() {
            self.unanswered.remove(&queue);
            self.waiting.insert(queue, self.known[&queue]);
        }
    }

    /// The link's messages have ended with it.
    pub(super) fn link_down(&mut self, node: NodeId) {
        for queue in Vec::from_iter(self.unanswered.keys().copied()) {
            self.noted_by(queue, node);
        }
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        self.synced = serial;
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        match self.stage {
            Stage::Idle if !self.waiting.is_empty() => Some(Timestamp::default()),
            Stage::Retrying { at, .. } => Some(at),
            _ => None,
        }
    }

    pub(in crate::broker) fn note_failed_removal(&mut self) {
        if let Stage::Purging { is_spoilt, .. } = &mut self.stage {
            *is_spoilt = true;
        }
    }

    /// Call this after the checkpoint has advanced.
    pub(in crate::broker) fn advance(
        &mut self,
        has_failed_removals: bool,
        checkpoint: &mut Checkpoint,
        table: &mut QueueTable,
        store: &mut Store,
        now: Timestamp,
    ) {
        loop {
            self.stage = match self.stage {
                Stage::Idle if !self.waiting.is_empty() => {
                    self.current = mem::take(&mut self.waiting);
                    checkpoint.note_lost_queue();
                    Stage::Syncing(store.await_sync())
                }
                Stage::Syncing(serial) if serial <= self.synced => Stage::Replacing(checkpoint.next_epoch()),
                Stage::Retrying { before_epoch, at } if at <= now => Stage::Replacing(before_epoch),
                Stage::Replacing(before_epoch) => {
                    let is_replaced = checkpoint.replace_before(before_epoch, table, store, now);
                    if !is_replaced {
                        return;
                    }
                    store.submit(Job::Purge(Purge { queues: self.current.keys().copied().collect(), before_epoch }));
                    Stage::Purging { before_epoch, is_spoilt: has_failed_removals }
                }
                _ => return,
            };
        }
    }

    pub(in crate::broker) fn purged(&mut self, is_complete: bool, node: NodeId, outbox: &mut Outbox, now: Timestamp) {
        let Stage::Purging { before_epoch, is_spoilt } = self.stage else { return };
        if !is_complete || is_spoilt {
            self.stage = Stage::Retrying { before_epoch, at: now + RETRY_DELAY };
            return;
        }
        self.stage = Stage::Idle;
        for (queue, revision) in mem::take(&mut self.current) {
            let change = GroupChange::Discarded { node, revision };
            outbox.change_catalog(Command::Cluster(ClusterChange::Group { queue, change }), None);
        }
    }
}
