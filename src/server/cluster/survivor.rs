//! Turns the data folder of a node into that of a standalone broker, for a cluster that has lost its majority.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::Path,
};

use anyhow::{Context, bail, ensure};

use super::{
    opening::read_node_catalog,
    rebuilding::{cancel_rebuild, is_rebuild_due},
};
use crate::{
    broker::replay_wal,
    catalog::{Catalog, Cluster},
    mail::decode_all,
    server::{DataDir, repair_files},
    store::{self, CLUSTER, CatalogFile, Disk, Findings, Operation, StoreError, WalReader},
};

/// While this file exists, the folder is neither a node's nor a standalone broker's, and nothing may start on it.
const MARKER_FILE: &str = "recovering";
/// The folder [`CLUSTER`] gets this name in the one step that ends the node's membership.
const FORMER_CLUSTER: &str = "cluster.former";

/// The data folder of a stopped node. It stays locked, and unchanged until [`Survivor::make_standalone`].
pub struct Survivor {
    folder: DataDir,
    pub catalog: Catalog,
    pub findings: Findings,
    /// Each queue id has its number of messages here. This is `None` if damaged files prevent counting.
    pub message_counts: Option<BTreeMap<u64, u64>>,
    /// The node has noticed that its replicas are damaged or out of date.
    pub needs_rebuild: bool,
}

#[derive(Default)]
struct Holdings {
    message_counts: BTreeMap<u64, u64>,
    /// Only the uncommitted ends of the queues' Raft logs have these.
    uncommitted: Vec<(u64, Operation)>,
}

impl Survivor {
    /// Returns `None` if an interrupted recovery had only its clean-up left, which this does.
    pub fn open(path: &Path) -> anyhow::Result<Option<Self>> {
        let folder = DataDir::open(path)?;
        let Some(catalog) = read_node_catalog(&folder).map_err(|error| folder.explain(error))? else {
            ensure!(
                is_marked(&folder),
                "{} is not the data folder of a cluster's node\nhelp: `shardmq serve` runs it as it is",
                path.display()
            );
            return clean_up(&folder).map(|()| None).with_context(|| cannot_change(&folder));
        };
        let findings = store::check(&folder).map_err(|error| folder.explain(error))?;
        if let Some(&queue) = findings.queues.range(catalog.next_queue_id()..).next() {
            let error = format!("the catalog in {CLUSTER}/ is older than the messages of queue {queue}");
            return Err(folder.explain(StoreError::ReplicaDamaged(error)));
        }
        let mut message_counts = None;
        if findings.is_intact() {
            let holdings = read_holdings(&folder, &catalog).map_err(|error| folder.explain(error))?;
            message_counts = Some(holdings.message_counts);
        }
        Ok(Some(Self { needs_rebuild: is_rebuild_due(&folder), folder, catalog, findings, message_counts }))
    }

    pub fn cluster(&self) -> &Cluster {
        self.catalog.cluster.as_ref().expect("a node has a node's catalog")
    }

    /// Every step can be repeated, so a recovery that was interrupted is simply run again.
    pub fn make_standalone(self) -> anyhow::Result<()> {
        let Self { folder, catalog, findings, .. } = &self;
        folder.prepare()?;
        // A replica that rejoined its group after the next steps would take uncommitted messages for committed ones.
        folder.create(MARKER_FILE).and_then(|_| folder.sync_folder("")).with_context(|| cannot_change(folder))?;
        if !findings.is_intact() {
            repair_files(folder, findings, catalog, |_, _| {})?;
        }
        let store_alone = || -> Result<(), StoreError> {
            store::add_operations(folder, read_holdings(folder, catalog)?.uncommitted)?;
            // This also marks every message as redelivered, since later leaders may have delivered any of them.
            store::forget_cluster_files(folder)?;
            CatalogFile::create(folder.path(), catalog)?;
            cancel_rebuild(folder)
        };
        store_alone().map_err(|error| folder.explain(error))?;
        let left = folder.rename(CLUSTER, FORMER_CLUSTER).and_then(|()| folder.sync_folder(""));
        left.and_then(|()| clean_up(folder)).with_context(|| cannot_change(folder))
    }
}

pub fn check_not_recovering(folder: &DataDir) -> anyhow::Result<()> {
    if is_marked(folder) {
        let path = folder.path().display();
        bail!("the recovery of {path} was interrupted\nhelp: run `shardmq cluster recover --data-dir {path}` again");
    }
    Ok(())
}

/// The other replicas may have committed and confirmed what this one has not seen committed, so the messages at the end
/// of its log are kept. The settlements there are not, as they may never have been committed.
fn read_holdings(folder: &DataDir, catalog: &Catalog) -> Result<Holdings, StoreError> {
    let stored: BTreeSet<_> = catalog.stored_queues().map(|address| address.id()).collect();
    let exists = |id| stored.contains(&id);
    let recovered = store::recover(folder, catalog.next_queue_id(), exists)?;
    let mut wal_reader = WalReader::new(folder, &recovered.journals);
    let mut holdings = Holdings::default();
    for (id, mut queue) in recovered.queues {
        let replay = replay_wal(&mut queue, id, |place| wal_reader.read(place))?;
        for data in replay.uncommitted() {
            let operations = decode_all::<Operation>(data);
            for operation in operations.map_err(|it| StoreError::undecodable(format!("the log of queue {id}"), it))? {
                let is_kept = match operation {
                    Operation::Enqueue { position, .. } => queue.is_vacant(position),
                    // It has the time to live of the messages after it.
                    Operation::Metadata(_) => true,
                    _ => false,
                };
                if is_kept {
                    queue.add(operation.clone());
                    holdings.uncommitted.push((id, operation));
                }
            }
        }
        holdings.message_counts.insert(id, queue.message_count());
    }
    Ok(holdings)
}

fn clean_up(folder: &DataDir) -> io::Result<()> {
    let former = folder.path().join(FORMER_CLUSTER);
    if former.try_exists()? {
        fs::remove_dir_all(former)?;
    }
    folder.remove(MARKER_FILE)?;
    folder.sync_folder("")
}

fn is_marked(folder: &DataDir) -> bool {
    folder.path().join(MARKER_FILE).exists()
}

fn cannot_change(folder: &DataDir) -> String {
    format!("cannot change {}", folder.path().display())
}
