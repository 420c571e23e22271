//! Loads a node's copy of the cluster's catalog from its data folder, and encodes its snapshots.

use std::sync::Arc;

use bytes::Bytes;

use super::entry::CatalogEntry;
use crate::{
    catalog::{Catalog, CatalogSnapshot},
    mail::{decode_all, encode_to},
    model::{FeatureLevel, NodeId, ReplicaId, ShardId, Timestamp},
    replication::{RaftGroup, Recovered, Replay},
    store::{self, CLUSTER, Disk, JournalSeries, JournalWriter, Limits, Store, StoreError, SyncMode, WalRecords},
};

#[derive(Default)]
pub struct Stored {
    /// This is `None` unless the node has belonged to a cluster.
    pub catalog: Option<Catalog>,
    pub(super) group: Option<Recovered>,
    /// A node that waits for a bootstrap keeps this replica id, because the cluster may include it already.
    waiting_as: Option<ReplicaId>,
    /// This is the serial of the last WAL record.
    pub(super) serial: u64,
    pub(super) journals: Vec<String>,
}

impl Stored {
    /// The folder `cluster` must exist.
    pub fn read(disk: &dyn Disk, incarnation: u64, shard_count: ShardId) -> Result<Self, StoreError> {
        let (records, journals) = store::recover_catalog(disk)?;
        Ok(Self { journals, ..Self::replay(records, incarnation, shard_count)? })
    }

    /// Gives the latest catalog that a damaged log still shows. An entry cannot be applied without all those before it,
    /// because queues get their ids in order.
    pub fn salvage(disk: &dyn Disk) -> Result<Option<Catalog>, StoreError> {
        let mut records = store::salvage_catalog(disk)?;
        let follows_gap = |serial: &&u64| !records.contains_key(&serial.wrapping_sub(1));
        let run_starts: Vec<_> = records.keys().filter(follows_gap).copied().collect();
        for start in run_starts.iter().rev() {
            match Self::replay(records.split_off(start), 0, 1) {
                Ok(Self { catalog: Some(catalog), .. }) => return Ok(Some(catalog)),
                Err(error) if !error.is_damage() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    fn replay(records: WalRecords, incarnation: u64, shard_count: ShardId) -> Result<Self, StoreError> {
        let damaged = |why: &str| StoreError::ReplicaDamaged(format!("the catalog in {CLUSTER}/ is damaged: {why}"));
        let undecodable = |cause: postcard::Error| StoreError::undecodable(format!("the catalog in {CLUSTER}/"), cause);
        let Some(&serial) = records.keys().next_back() else { return Ok(Self::default()) };
        let mut replay = Replay::default();
        for (serial, record) in records {
            replay.take(serial, &record).map_err(undecodable)?;
        }
        let group = replay.finish().ok_or_else(|| damaged("a part of it is missing"))?;
        if group.data.is_empty() {
            return Ok(Self { waiting_as: Some(group.replica), serial, ..Self::default() });
        }
        let (snapshot, level) = decode_snapshot(&group.data).map_err(undecodable)?;
        let catalog = Catalog::from_snapshot(snapshot, group.replica, incarnation, shard_count);
        let mut catalog = catalog.map_err(|error| damaged(error.detail()))?;
        catalog.set_feature_level(level);
        for data in group.committed() {
            for entry in decode_all::<CatalogEntry>(data).map_err(undecodable)? {
                entry.apply(&mut catalog);
            }
        }
        if catalog.feature_level() > FeatureLevel::CURRENT {
            let cause = format!("it is at feature level {}", catalog.feature_level().0);
            return Err(StoreError::undecodable(format!("the catalog in {CLUSTER}/"), cause));
        }
        if let Some(cluster) = &mut catalog.cluster {
            cluster.take_changed_queues();
        }
        catalog.queues_created = 0;
        catalog.queues_deleted = 0;
        Ok(Self { catalog: Some(catalog), group: Some(group), serial, ..Self::default() })
    }

    /// Chooses the replica id of a node that has no catalog.
    pub fn replica_for(&self, node: NodeId, random: u64) -> ReplicaId {
        self.waiting_as.filter(|replica| replica.node() == node).unwrap_or(ReplicaId::new(node, random))
    }

    /// Gives the node a new replica id. It keeps its catalog, so that it knows its own queues until it has joined
    /// again.
    pub fn renew(disk: Arc<dyn Disk>, random: u64) -> Result<(), StoreError> {
        let Self { catalog: Some(catalog), serial, .. } = Self::read(&*disk, 0, 1)? else { return Ok(()) };
        let own = ReplicaId::new(catalog.own_node(), random);
        let mut store = Store::new(Limits::new(u64::MAX, 1));
        RaftGroup::begin(0, own, &[], encode_snapshot(&catalog), serial, &mut store);
        store.await_sync();
        let series = JournalSeries { incarnation: random, shard: JournalSeries::OF_CATALOG };
        let mut journal = JournalWriter::new(disk, series, SyncMode::Always);
        if let Some(append) = store.take_append(Timestamp::default()) {
            journal.add(append);
        }
        journal.close()
    }
}

/// A node that is in no cluster has an empty snapshot. The feature level and the groups are appended only once the
/// level has risen, so that the first release can read all that is written until then.
pub(super) fn encode_snapshot(catalog: &Catalog) -> Bytes {
    let mut bytes = Vec::new();
    if catalog.cluster.as_ref().is_some_and(|cluster| cluster.membership.id.is_some()) {
        let snapshot = catalog.snapshot();
        encode_to(&mut bytes, &snapshot);
        if catalog.feature_level() > FeatureLevel::INITIAL {
            encode_to(&mut bytes, &catalog.feature_level());
            encode_to(&mut bytes, &snapshot.groups);
        }
    }
    bytes.into()
}

/// Replaces the catalog with the leader's snapshot.
pub(super) fn install_snapshot(bytes: &[u8], catalog: &mut Catalog) -> Result<(), StoreError> {
    let what = "the leader's snapshot of the catalog";
    let (snapshot, level) = decode_snapshot(bytes).map_err(|error| StoreError::undecodable(what, error))?;
    catalog.install(snapshot).map_err(|error| StoreError::undecodable(what, error.detail()))?;
    catalog.set_feature_level(level);
    Ok(())
}

fn decode_snapshot(bytes: &[u8]) -> postcard::Result<(CatalogSnapshot, FeatureLevel)> {
    let (mut snapshot, rest) = postcard::take_from_bytes::<CatalogSnapshot>(bytes)?;
    let (level, rest) = if rest.is_empty() { (FeatureLevel::INITIAL, rest) } else { postcard::take_from_bytes(rest)? };
    if !rest.is_empty() {
        snapshot.groups = postcard::from_bytes(rest)?;
    }
    Ok((snapshot, level))
}
