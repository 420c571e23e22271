//! Gives up a damaged node's replicas, so that the other nodes rebuild them.
//!
//! The node gets a new replica id. Its Raft groups then treat it as a new learner, which has no vote until it has
//! caught up. The old replicas are moved to the folder for damaged files, in case the other copies are damaged too.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Context;
use shardmq_shards::Placement;

use super::opening::{is_node_folder, read_node_catalog};
use crate::{
    catalog::{Catalog, QueuePlacement},
    controller::Stored,
    replication::is_shared,
    server::DataDir,
    store::{self, CATALOG, CLUSTER, CatalogFile, DAMAGED, Disk, StoreError},
};

/// This file exists from when a node finds damage until its rebuild has begun.
const MARKER_FILE: &str = "rebuild";

pub fn is_rebuild_due(folder: &DataDir) -> bool {
    folder.path().join(MARKER_FILE).exists()
}

/// Makes the next start rebuild the node, because that start might not notice the damage itself.
pub fn order_rebuild(folder: &DataDir) -> Result<(), StoreError> {
    let written = folder.create(MARKER_FILE).and_then(|_| folder.sync_folder(""));
    written.map_err(|error| StoreError::Io { path: MARKER_FILE.into(), error })
}

pub(super) fn cancel_rebuild(folder: &DataDir) -> Result<(), StoreError> {
    let removed = folder.remove(MARKER_FILE).and_then(|()| folder.sync_folder(""));
    removed.map_err(|error| StoreError::Io { path: MARKER_FILE.into(), error })
}

/// Whether the node votes in a queue's group, and yet has no journal at all.
pub(super) fn has_lost_journals(folder: &DataDir, catalog: &Catalog) -> Result<bool, StoreError> {
    let votes = catalog
        .cluster
        .iter()
        .any(|it| it.placements().any(|placement| placement.is_bootstrapped && placement.voters.contains(&it.own)));
    Ok(votes && !store::has_journals(folder)?)
}

/// Returns false, and changes nothing, if a rebuild might lose messages of which no other node has a copy.
pub(super) fn rebuild_if_harmless(folder: &Arc<DataDir>, has_peers: bool) -> anyhow::Result<bool> {
    let findings = store::check(&**folder).map_err(|error| folder.explain(error))?;
    let catalog = match read_node_catalog(folder) {
        Err(error) if !error.is_damage() => return Err(folder.explain(error)),
        read => read.ok().flatten().filter(|it| findings.queues.range(it.next_queue_id()..).next().is_none()),
    };
    let is_harmless = match catalog.as_ref().and_then(|catalog| catalog.cluster.as_ref()) {
        Some(cluster) => {
            let is_only_here = |placement: &QueuePlacement| {
                if placement.address.is_replicated() {
                    placement.voters == [cluster.own]
                } else {
                    placement.address.is_durable() && !placement.address.is_relayed()
                }
            };
            findings.is_intact() || !cluster.placements().any(is_only_here)
        }
        None => has_peers && was_member(folder)? && findings.queues.is_subset(&shared_queues(folder)?),
    };
    if is_harmless {
        folder.prepare()?;
        folder.create_folder(DAMAGED).context("cannot make a folder for the damaged files")?;
        let repair = || -> Result<(), StoreError> {
            order_rebuild(folder)?;
            store::give_up_missing_files(&**folder)?;
            for damage in &findings.damaged {
                store::repair(&**folder, damage)?;
            }
            give_up_replicas(folder, catalog.as_ref())
        };
        repair().map_err(|error| folder.explain(error))?;
    }
    Ok(is_harmless)
}

/// Call this once the damaged files are repaired. Without a `catalog`, the folder stops being a node's, and keeps only
/// the messages of which no other node has a copy.
pub fn give_up_replicas(folder: &Arc<DataDir>, catalog: Option<&Catalog>) -> Result<(), StoreError> {
    order_rebuild(folder)?;
    match catalog.and_then(|catalog| catalog.cluster.as_ref()) {
        // The cluster has no other node to rebuild from.
        Some(cluster)
            if cluster.membership.members.values().all(|it| it.replica.is_none_or(|it| it == cluster.own)) => {}
        Some(cluster) => {
            let shared = cluster
                .placements()
                .filter(|placement| placement.address.is_replicated() && placement.voters != [cluster.own]);
            store::quarantine_queues(
                &**folder,
                &shared.map(|placement| placement.address.id()).collect::<BTreeSet<_>>(),
            )?;
            Stored::renew(folder.clone(), rand::random())?;
        }
        None => {
            store::quarantine_queues(&**folder, &shared_queues(folder)?)?;
            if is_node_folder(folder) {
                store::move_aside(&**folder, CLUSTER, |_| true)?;
            }
            store::move_aside(&**folder, "", |path| path == CATALOG)?;
            CatalogFile::create(folder.path(), &Catalog::new(Placement::new(1)))?;
        }
    }
    cancel_rebuild(folder)
}

/// Whether the folder has belonged to a cluster, as far as its damaged files show.
pub fn was_member(folder: &DataDir) -> Result<bool, StoreError> {
    if !matches!(read_node_catalog(folder), Ok(None)) {
        return Ok(true);
    }
    // A standalone broker that waits to bootstrap a cluster has the folder `cluster` too, and its queues have logs.
    let mut own = Catalog::new(Placement::new(1));
    let has_own_queues = folder.read_catalog(&mut own).is_err() || own.queue_addresses().next().is_some();
    let has_had_catalog = is_node_folder(folder) || store::lists_cluster_files(folder)?;
    Ok(!has_own_queues && (has_had_catalog || !store::salvage_wal(folder)?.is_empty()))
}

/// Finds the queues that other nodes have too from the WAL alone, for a node that has lost its catalog.
fn shared_queues(folder: &DataDir) -> Result<BTreeSet<u64>, StoreError> {
    Ok(store::salvage_wal(folder)?
        .into_iter()
        .filter(|(_, records)| is_shared(records))
        .map(|(queue, _)| queue)
        .collect())
}
