//! A node's copy of the cluster's catalog, as its data folder has it.

use std::sync::Arc;

use bytes::Bytes;

use super::motion::CatalogEntry;
use crate::{
    catalog::{Catalog, CatalogSnapshot},
    mail::{decode_all, encode_to},
    model::{FeatureLevel, NodeId, ReplicaId, ShardId, Timestamp},
    replication::{RaftGroup, Recovered, Replay},
    store::{self, CLUSTER, Disk, JournalSeries, JournalWriter, Limits, Store, StoreError, SyncMode},
};

#[derive(Default)]
pub struct Stored {
    /// None unless the node has had a part in a cluster.
    pub catalog: Option<Catalog>,
    pub(super) group: Option<Recovered>,
    /// Of a node that waits for a cluster, which may count on it already.
    waiting_as: Option<ReplicaId>,
    /// Of the last step.
    pub(super) serial: u64,
    pub(super) journals: Vec<String>,
}

impl Stored {
    /// The folder `cluster` must exist.
    pub fn read(disk: &dyn Disk, run: u64, shard_count: ShardId) -> Result<Self, StoreError> {
        let damaged = |why: &str| StoreError::ReplicaDamaged(format!("the catalog in {CLUSTER}/ is damaged: {why}"));
        let undecodable = |cause: postcard::Error| StoreError::undecodable(format!("the catalog in {CLUSTER}/"), cause);
        let (steps, journals) = store::recover_catalog(disk)?;
        let Some(&serial) = steps.keys().next_back() else {
            return Ok(Self { journals, ..Self::default() });
        };
        let mut replay = Replay::default();
        for (serial, step) in steps {
            replay.take(serial, &step).map_err(undecodable)?;
        }
        let group = replay.finish().ok_or_else(|| damaged("a part of it is missing"))?;
        if group.data.is_empty() {
            return Ok(Self { waiting_as: Some(group.replica), serial, journals, ..Self::default() });
        }
        let (snapshot, level) = decode_image(&group.data).map_err(undecodable)?;
        let catalog = Catalog::from_snapshot(snapshot, group.replica, run, shard_count);
        let mut catalog = catalog.map_err(|error| damaged(error.detail()))?;
        set_level(&mut catalog, level);
        for entry in group.committed() {
            for motion in decode_all::<CatalogEntry>(entry).map_err(undecodable)? {
                motion.apply(&mut catalog);
            }
        }
        if catalog.feature_level() > FeatureLevel::CURRENT {
            let cause = format!("it is at feature level {}", catalog.feature_level().0);
            return Err(StoreError::undecodable(format!("the catalog in {CLUSTER}/"), cause));
        }
        catalog.cluster.iter_mut().for_each(|cluster| drop(cluster.take_changed_queues()));
        (catalog.queues_created, catalog.queues_deleted) = (0, 0);
        Ok(Self { catalog: Some(catalog), group: Some(group), waiting_as: None, serial, journals })
    }

    /// For a node without a catalog.
    pub fn replica_for(&self, node: NodeId, random: u64) -> ReplicaId {
        self.waiting_as.filter(|replica| replica.node() == node).unwrap_or(ReplicaId::new(node, random))
    }

    /// Gives the node a new replica id. It keeps the catalog, to know its own queues by until it has joined again.
    pub fn renew(disk: Arc<dyn Disk>, random: u64) -> Result<(), StoreError> {
        let Self { catalog: Some(catalog), serial, .. } = Self::read(&*disk, 0, 1)? else { return Ok(()) };
        let (own, mut store) = (ReplicaId::new(catalog.own_node(), random), Store::new(Limits::new(u64::MAX, 1)));
        RaftGroup::begin(0, own, &[], encode_image(&catalog), serial, &mut store);
        store.await_sync();
        let series = JournalSeries { run: random, shard: JournalSeries::OF_CATALOG };
        let mut journal = JournalWriter::new(disk, series, SyncMode::Always);
        store.take_append(Timestamp::default()).into_iter().for_each(|append| journal.add(append));
        journal.close()
    }
}

/// Empty for a node that has no part in a cluster. The feature level follows the image once it has risen, so that the
/// first release can read all that is written until then.
pub(super) fn encode_image(catalog: &Catalog) -> Bytes {
    let mut bytes = Vec::new();
    if catalog.cluster.as_ref().is_some_and(|cluster| cluster.membership.id.is_some()) {
        encode_to(&mut bytes, &catalog.snapshot());
        if catalog.feature_level() > FeatureLevel::INITIAL {
            encode_to(&mut bytes, &catalog.feature_level());
        }
    }
    bytes.into()
}

/// Makes the catalog what the leader's snapshot says.
pub(super) fn install_image(bytes: &[u8], catalog: &mut Catalog) -> Result<(), StoreError> {
    let what = "the leader's snapshot of the catalog";
    let (snapshot, level) = decode_image(bytes).map_err(|error| StoreError::undecodable(what, error))?;
    catalog.install(snapshot).map_err(|error| StoreError::undecodable(what, error.detail()))?;
    set_level(catalog, level);
    Ok(())
}

fn decode_image(bytes: &[u8]) -> postcard::Result<(CatalogSnapshot, FeatureLevel)> {
    let (snapshot, rest) = postcard::take_from_bytes(bytes)?;
    let level = if rest.is_empty() { FeatureLevel::INITIAL } else { postcard::from_bytes(rest)? };
    Ok((snapshot, level))
}

fn set_level(catalog: &mut Catalog, level: FeatureLevel) {
    if let Some(cluster) = &mut catalog.cluster {
        cluster.feature_level = level;
    }
}
