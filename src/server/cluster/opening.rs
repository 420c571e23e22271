//! Reads a node's data folder at start-up.

use anyhow::{Context, ensure};

use crate::{
    admin::Definitions,
    broker::Inheritance,
    catalog::{Catalog, DEFAULT_VHOST, GUEST, Record},
    cluster::{Seed, Setup, Stored},
    model::{ReplicaId, ShardId},
    server::{ClusterConfig, Config, DataDir, recover, seed},
    store::{CLUSTER, CatalogFile, Disk, StoreError},
};
use shardmq_shards::Placement;

/// Each sync takes 4 KiB, so this is a few thousand changes.
const JOURNAL_SIZE: u64 = 8 << 20;

pub(in crate::server) struct Opened {
    pub(in crate::server) catalog: Catalog,
    pub(in crate::server) stored: Stored,
    pub(in crate::server) setup: Setup,
    pub(in crate::server) inheritances: Vec<Inheritance>,
}

impl Opened {
    pub(in crate::server) fn read(
        folder: &DataDir,
        (config, cluster): (&Config, &ClusterConfig),
        definitions: Option<Definitions>,
        run: u64,
    ) -> anyhow::Result<Self> {
        let (shard_count, path) = (config.shards.get(), folder.path().display());
        folder
            .create_folder(CLUSTER)
            .and_then(|()| folder.sync_folder(""))
            .with_context(|| format!("cannot write to {path}"))?;
        let mut stored = Stored::read(folder, run, shard_count).map_err(|error| folder.explain(error))?;
        let (catalog, has_data) = match stored.catalog.take() {
            Some(catalog) => (catalog, false),
            None => read_own(folder, cluster, run, shard_count).map_err(|error| folder.explain(error))?,
        };
        ensure!(
            catalog.own_node() == cluster.node,
            "{path} is the data folder of node {}, and this is node {}\nhelp: check --node-id and --data-dir",
            catalog.own_node(),
            cluster.node
        );
        let seed = plan_seed(&catalog, definitions, config)?;
        let inheritances = recover(folder, &catalog, shard_count.into()).map_err(|error| folder.explain(error))?;
        let (addresses, cluster_id) = (cluster.peers.clone(), rand::random());
        let setup = Setup { addresses, shard_count, has_data, seed, cluster_id, journal_size: JOURNAL_SIZE };
        Ok(Self { catalog, stored, setup, inheritances })
    }
}

pub fn is_node_folder(folder: &DataDir) -> bool {
    folder.path().join(CLUSTER).is_dir()
}

/// None unless the folder has had a part in a cluster.
pub fn read_node_catalog(folder: &DataDir) -> Result<Option<Catalog>, StoreError> {
    if is_node_folder(folder) { Stored::read(folder, 0, 1).map(|stored| stored.catalog) } else { Ok(None) }
}

/// The catalog that the folder has from a broker on its own, and whether that broker was ever used.
fn read_own(
    folder: &DataDir,
    cluster: &ClusterConfig,
    run: u64,
    shards: ShardId,
) -> Result<(Catalog, bool), StoreError> {
    let empty = Catalog::of_node(ReplicaId::new(cluster.node, rand::random()), run, shards);
    let mut own = empty.clone();
    CatalogFile::inspect(folder.path(), &mut own)?;
    let is_from_first_start = |record: Record| match record {
        Record::Vhost(vhost) => vhost.name.as_short() == DEFAULT_VHOST,
        Record::User(user) => user.name.as_short() == GUEST,
        record => matches!(record, Record::VhostNotes { .. } | Record::Permission(_)),
    };
    let has_data = own.next_queue_id() > empty.next_queue_id() || !own.records().all(is_from_first_start);
    Ok((if has_data { own } else { empty }, has_data))
}

/// The cluster decides which of the two it takes when the node joins.
fn plan_seed(catalog: &Catalog, definitions: Option<Definitions>, config: &Config) -> anyhow::Result<Seed> {
    let is_known = catalog.has_users();
    let mut trial = if is_known { catalog.clone() } else { Catalog::new(Placement::new(1)) };
    let seeded = seed::seed(&mut trial, definitions, config)?;
    Ok(Seed { later: seeded.definitions.into_iter().collect(), first: seeded.commands })
}
