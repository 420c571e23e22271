//! Turns the data folder of a node into that of a standalone broker, for a cluster that has lost its majority.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::Path,
};

use anyhow::{Context, bail, ensure};
use shardmq_shards::Placement;

use super::{
    opening::{is_node_folder, read_node_catalog},
    rebuilding::{cancel_rebuild, is_rebuild_due, was_member},
};
use crate::{
    broker::replay_wal,
    catalog::Catalog,
    controller::Stored,
    mail::decode_all,
    server::{DataDir, repair_files},
    store::{self, CLUSTER, CatalogFile, DAMAGED, Disk, Findings, Operation, RESERVE, StoreError, WalReader},
};

/// While this file exists, the folder is neither a node's nor a standalone broker's, and nothing may start on it.
const MARKER_FILE: &str = "recovering";
/// The folder [`CLUSTER`] gets this name in the one step that ends the node's membership.
const FORMER_CLUSTER: &str = "cluster.former";

/// The data folder of a stopped node. It stays locked, and unchanged until [`Survivor::make_standalone`].
pub struct Survivor {
    folder: DataDir,
    /// If the catalog is damaged, this is the latest state that its intact part shows, and may have no cluster.
    pub catalog: Catalog,
    pub is_catalog_damaged: bool,
    /// These queues have stored data but had no definition, so `catalog` has new ones.
    pub adopted: BTreeSet<u64>,
    pub findings: Findings,
    /// Each queue id has its number of messages here. This is `None` if damaged files prevent counting.
    pub message_counts: Option<BTreeMap<u64, u64>>,
    /// The node has noticed that its replicas are damaged or out of date.
    pub needs_rebuild: bool,
    /// An earlier rebuild or repair has put files in [`DAMAGED`].
    pub has_files_set_aside: bool,
}

#[derive(Default)]
struct Holdings {
    message_counts: BTreeMap<u64, u64>,
    /// Only the uncommitted ends of the queues' Raft logs have these.
    uncommitted: Vec<(u64, Operation)>,
}

impl Survivor {
    /// Returns `None` if an interrupted recovery had already ended the node's membership. This then finishes it.
    pub fn open(path: &Path) -> anyhow::Result<Option<Self>> {
        let folder = DataDir::open(path)?;
        let explain = |error| folder.explain(error);
        if is_marked(&folder) && !is_node_folder(&folder) {
            let mut catalog = Catalog::new(Placement::new(1));
            folder.read_catalog(&mut catalog).map_err(explain)?;
            return finish(&folder, &catalog, &store::check(&folder).map_err(explain)?).map(|()| None);
        }
        let findings = store::check(&folder).map_err(explain)?;
        let (mut catalog, is_readable) = match read_node_catalog(&folder) {
            Ok(Some(catalog)) => (catalog, true),
            Err(error) if !error.is_damage() => return Err(explain(error)),
            _ => {
                let has_lost_catalog = findings.missing.iter().any(|path| path.starts_with(CLUSTER));
                ensure!(
                    is_marked(&folder) || has_lost_catalog || was_member(&folder).map_err(explain)?,
                    "{} is not the data folder of a cluster's node\nhelp: `shardmq serve` runs it as it is",
                    path.display()
                );
                (salvage_catalog(&folder).map_err(explain)?, false)
            }
        };
        let adopted = BTreeSet::from_iter(catalog.adopt_unknown_queues(&findings.queues)?.into_keys());
        let mut message_counts = None;
        if is_readable && findings.is_intact() {
            message_counts = Some(read_holdings(&folder, &catalog).map_err(explain)?.message_counts);
        }
        Ok(Some(Self {
            is_catalog_damaged: !is_readable || !adopted.is_empty(),
            needs_rebuild: is_rebuild_due(&folder),
            has_files_set_aside: folder.list(DAMAGED).is_ok_and(|paths| !paths.is_empty()),
            folder,
            catalog,
            adopted,
            findings,
            message_counts,
        }))
    }

    /// Every step can be repeated, so a recovery that was interrupted is simply run again.
    pub fn make_standalone(self) -> anyhow::Result<()> {
        let Self { folder, catalog, findings, .. } = &self;
        folder.prepare()?;
        begin(folder).with_context(|| cannot_change(folder))?;
        CatalogFile::create(folder.path(), catalog).map_err(|error| folder.explain(error))?;
        // This also marks every message as redelivered, since later leaders may have delivered any of them.
        store::forget_cluster_files(folder).map_err(|error| folder.explain(error))?;
        self.leave_cluster().with_context(|| cannot_change(folder))?;
        finish(folder, catalog, findings)
    }

    fn leave_cluster(&self) -> io::Result<()> {
        let folder = &self.folder;
        if self.is_catalog_damaged {
            // The records after the damage still have the names and arguments of the queues that were declared then.
            folder.create_folder(DAMAGED)?;
            folder.rename(CLUSTER, &format!("{DAMAGED}/{}-{CLUSTER}", folder.list(DAMAGED)?.len() + 1))?;
            folder.sync_folder(DAMAGED)?;
        } else {
            folder.rename(CLUSTER, FORMER_CLUSTER)?;
        }
        folder.sync_folder("")
    }
}

pub fn check_not_recovering(folder: &DataDir) -> anyhow::Result<()> {
    if is_marked(folder) {
        let path = folder.path().display();
        bail!("the recovery of {path} was interrupted\nhelp: run `shardmq cluster recover --data-dir {path}` again");
    }
    Ok(())
}

/// A node that began as a standalone broker still has the catalog of that time, which is better than none.
fn salvage_catalog(folder: &DataDir) -> Result<Catalog, StoreError> {
    if let Some(catalog) = Stored::salvage(folder)? {
        return Ok(catalog);
    }
    let mut standalone = Catalog::new(Placement::new(1));
    match folder.read_catalog(&mut standalone) {
        Err(error) if error.is_damage() => Ok(Catalog::new(Placement::new(1))),
        read => read.map(|()| standalone),
    }
}

fn begin(folder: &DataDir) -> io::Result<()> {
    // The disk may be full, and the next start makes a new reserve.
    for spare in folder.list(RESERVE)? {
        folder.remove(&spare)?;
    }
    // The marker without this folder means that the standalone catalog is written.
    folder.create_folder(CLUSTER)?;
    folder.sync_folder("")?;
    // A replica that rejoined its group after the next steps would take uncommitted messages for committed ones.
    folder.create(MARKER_FILE)?;
    folder.sync_folder("")
}

/// Call it once the folder has left its cluster.
fn finish(folder: &DataDir, catalog: &Catalog, findings: &Findings) -> anyhow::Result<()> {
    if !findings.is_intact() {
        repair_files(folder, findings, catalog, |_, _| {})?;
    }
    let added = read_holdings(folder, catalog).and_then(|it| store::add_operations(folder, it.uncommitted));
    added.and_then(|()| cancel_rebuild(folder)).map_err(|error| folder.explain(error))?;
    clean_up(folder).with_context(|| cannot_change(folder))
}

/// The other replicas may have committed and confirmed what this one has not seen committed, so the messages at the end
/// of its log are kept. The settlements there are not, as they may never have been committed.
fn read_holdings(folder: &DataDir, catalog: &Catalog) -> Result<Holdings, StoreError> {
    // What is left of a replica that the node was discarding counts too, since no better copy exists.
    let queues: BTreeSet<_> = catalog.queue_addresses().map(|address| address.id()).collect();
    let recovered = store::recover(folder, catalog.next_queue_id(), |id| queues.contains(&id))?;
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
