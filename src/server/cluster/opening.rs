//! Reads a node's data folder at start-up.

use std::sync::Arc;

use anyhow::anyhow;
use shardmq_shards::Placement;

use super::rebuilding::{has_lost_journals, is_rebuild_due, rebuild_if_harmless};
use crate::{
    admin::Definitions,
    broker::RecoveredShard,
    catalog::{Catalog, DEFAULT_VHOST},
    controller::{BootstrapSeed, Setup, Stored},
    model::{FeatureLevel, NodeId, ReplicaId, ShardId},
    server::{ClusterConfig, Config, DataDir, administrator_reset, recover, seed},
    store::{CLUSTER, DAMAGED, StoreError, Takeover},
};

/// Each sync takes 4 KiB, so this is a few thousand changes.
const JOURNAL_SIZE: u64 = 8 << 20;

pub(in crate::server) struct Opened {
    pub(in crate::server) catalog: Catalog,
    pub(in crate::server) stored: Stored,
    pub(in crate::server) setup: Setup,
    pub(in crate::server) recovered_shards: Vec<RecoveredShard>,
    pub(in crate::server) takeover: Takeover,
}

impl Opened {
    /// Reads the folder. It changes the folder only to set aside damage that the other nodes can repair.
    pub(in crate::server) fn read(
        folder: &Arc<DataDir>,
        (config, cluster): (&Config, &ClusterConfig),
        definitions: Vec<Definitions>,
        incarnation: u64,
    ) -> anyhow::Result<Self> {
        let mut opened = match Self::read_whole(folder, config, cluster, incarnation) {
            Err(Fault::Store(error)) if error.is_damage() && try_to_rebuild(folder, config, cluster)? => {
                tracing::warn!(%error, "this node's replicas will be rebuilt from the others; see the folder {DAMAGED}");
                Self::read_whole(folder, config, cluster, incarnation)
            }
            opened => opened,
        }
        .map_err(|fault| match fault {
            Fault::Store(error) => folder.explain(error),
            Fault::OtherNode(owner) => anyhow!(
                "{} is the data folder of node {owner}, and this is node {}\nhelp: check --node-id and --data-dir",
                folder.path().display(),
                cluster.node
            ),
        })?;
        opened.setup.seed = plan_seed(&opened.catalog, definitions, config)?;
        Ok(opened)
    }

    fn read_whole(folder: &DataDir, config: &Config, cluster: &ClusterConfig, incarnation: u64) -> Result<Self, Fault> {
        let shard_count = config.shards.get();
        let mut stored =
            if is_node_folder(folder) { Stored::read(folder, incarnation, shard_count)? } else { Stored::default() };
        let (catalog, has_data) = match stored.catalog.take() {
            Some(catalog) => (catalog, false),
            None => read_own(folder, stored.replica_for(cluster.node, rand::random()), incarnation, shard_count)?,
        };
        if catalog.own_node() != cluster.node {
            return Err(Fault::OtherNode(catalog.own_node()));
        } else if is_rebuild_due(folder) {
            return Err(StoreError::ReplicaDamaged("the last run found damage".into()).into());
        } else if has_lost_journals(folder, &catalog)? {
            return Err(StoreError::ReplicaDamaged("the journals are missing".into()).into());
        }
        let (recovered_shards, takeover) = recover(folder, &catalog, shard_count.into())?;
        let setup = Setup {
            addresses: cluster.peers.clone(),
            shard_count,
            has_data,
            seed: BootstrapSeed::default(),
            cluster_id: rand::random(),
            journal_size: JOURNAL_SIZE,
        };
        Ok(Self { catalog, stored, setup, recovered_shards, takeover })
    }
}

/// Bad definitions stop the start before the rebuilding changes the folder.
fn try_to_rebuild(folder: &Arc<DataDir>, config: &Config, cluster: &ClusterConfig) -> anyhow::Result<bool> {
    let catalog = read_node_catalog(folder).ok().flatten().unwrap_or_else(|| Catalog::new(Placement::new(1)));
    plan_seed(&catalog, seed::read_definitions(config)?, config)?;
    rebuild_if_harmless(folder, cluster.peers.len() > 1)
}

enum Fault {
    Store(StoreError),
    OtherNode(NodeId),
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

pub(super) fn is_node_folder(folder: &DataDir) -> bool {
    folder.path().join(CLUSTER).is_dir()
}

/// Returns `None` unless the folder has belonged to a node of a cluster.
pub fn read_node_catalog(folder: &DataDir) -> Result<Option<Catalog>, StoreError> {
    if is_node_folder(folder) { Stored::read(folder, 0, 1).map(|stored| stored.catalog) } else { Ok(None) }
}

/// Returns the catalog that the folder has from a broker on its own, and whether that broker was ever used.
fn read_own(
    folder: &DataDir,
    replica: ReplicaId,
    incarnation: u64,
    shards: ShardId,
) -> Result<(Catalog, bool), StoreError> {
    let empty = Catalog::of_node(replica, incarnation, shards);
    let mut own = empty.clone();
    // A broker on its own may have stored anything of the current level, so it links with no node that lacks that.
    own.set_feature_level(FeatureLevel::CURRENT);
    folder.read_catalog(&mut own)?;
    let mut untouched = Catalog::new(Placement::new(1));
    seed::add_guest(&DEFAULT_VHOST.into(), &mut untouched, &mut Default::default())
        .expect("a new catalog takes a user");
    let untouched: Vec<_> = untouched.records().map(|record| record.encode()).collect();
    let has_data =
        own.next_queue_id() > empty.next_queue_id() || own.records().any(|it| !untouched.contains(&it.encode()));
    Ok((if has_data { own } else { empty }, has_data))
}

/// Plans the commands for a new cluster and those for an existing one. The cluster picks one when the node joins.
fn plan_seed(catalog: &Catalog, definitions: Vec<Definitions>, config: &Config) -> anyhow::Result<BootstrapSeed> {
    let is_known = catalog.has_users();
    let mut trial = if is_known { catalog.clone() } else { Catalog::new(Placement::new(1)) };
    let seeded = seed::seed(&mut trial, definitions, config)?;
    let mut seed = BootstrapSeed { later: seeded.definitions.into_iter().collect(), first: seeded.commands };
    if let Some(reset) = administrator_reset::command(&config.data_dir, &trial)? {
        seed.first.push(reset.clone());
        seed.later.push(reset);
    }
    Ok(seed)
}
