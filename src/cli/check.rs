//! `shardmq check`

use std::{
    collections::HashMap,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::bail;
use clap::Args;
use shardmq_shards::Placement;

use crate::{
    catalog::Catalog,
    server::{
        DataDir, check_not_recovering, give_up_replicas, is_rebuild_due, order_rebuild, read_node_catalog,
        repair_files, was_member,
    },
    store::{self, CATALOG, CatalogFile, DAMAGED, Damage, Findings, Loss, StoreError},
};

/// Like `println!`, but it ignores errors, so that a reader that exits early, such as `head`, cannot abort a repair.
macro_rules! say {
    ($($line:tt)*) => {
        drop(writeln!(io::stdout(), $($line)*))
    };
}

#[derive(Args)]
pub(super) struct Check {
    /// The data folder of a broker that is not running
    #[arg(value_name = "DIR")]
    data_dir: PathBuf,

    /// Keep all that is intact, copy each damaged file to DIR/damaged, and list what was lost
    #[arg(long)]
    repair: bool,
}

impl Check {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let shared = Arc::new(DataDir::open(&self.data_dir)?);
        let folder = &*shared;
        check_not_recovering(folder)?;
        let findings = store::check(folder).map_err(|error| folder.explain(error))?;
        let mut catalog = Catalog::new(Placement::new(1));
        let node_catalog = read_node_catalog(folder);
        let is_node = was_member(folder).map_err(|error| folder.explain(error))?;
        let read = node_catalog.and_then(|node_catalog| match node_catalog {
            Some(node_catalog) => {
                catalog = node_catalog;
                Ok(())
            }
            None => folder.read_catalog(&mut catalog),
        });
        let catalog_damage = match read {
            Ok(()) => None,
            Err(error) if error.is_damage() => Some(error),
            Err(error) => return Err(folder.explain(error)),
        };
        let unknown_queues: Vec<_> = findings.queues.range(catalog.next_queue_id()..).copied().collect();

        print_findings(&findings, &catalog);
        // A missing catalog journal has already been printed with the findings.
        if let Some(error) = catalog_damage.as_ref().filter(|error| !matches!(error, StoreError::Missing { .. })) {
            say!("{error}");
        }
        if !unknown_queues.is_empty() {
            say!("{CATALOG} does not know {} of the queues that have stored data", unknown_queues.len());
        }
        let needs_catalog = catalog_damage.is_some() || !unknown_queues.is_empty();
        if is_rebuild_due(folder) {
            say!("this node has found its replicas damaged or out of date");
        } else if findings.is_intact() && !needs_catalog {
            say!("no damage in the catalog and {} other files", findings.files);
            return Ok(());
        }
        if !self.repair {
            let path = folder.path().display();
            // A backup is not suggested for a cluster node, because it would vote with a stale log.
            let backup = if is_node { "" } else { "restore a backup, or " };
            bail!("{path} is damaged\nhelp: {backup}run `shardmq check --repair {path}`");
        }

        folder.prepare()?;
        if is_node {
            // The rebuild is ordered first, so that an interrupted repair cannot leave a replica that looks complete.
            order_rebuild(folder).map_err(|error| folder.explain(error))?;
        }
        repair_files(folder, &findings, &catalog, |damage, copy| {
            say!("repaired {}; the damaged file is now {copy}", damage.path);
        })?;
        if !findings.missing.is_empty() {
            say!("the messages that only the missing files had are lost");
        }
        if is_node {
            return repair_node(&shared, Some(&catalog).filter(|_| !needs_catalog));
        }
        if catalog_damage.is_some() {
            if folder.has_catalog()? {
                let copy = store::set_aside(folder, CATALOG).map_err(|error| folder.explain(error))?;
                say!("the damaged catalog is now {copy}");
            }
            say!("the catalog's definitions are lost and must be declared again");
            catalog = Catalog::new(Placement::new(1));
        }
        if needs_catalog {
            adopt_and_list(&mut catalog, &findings)?;
            CatalogFile::create(folder.path(), &catalog).map_err(|error| folder.explain(error))?;
        }
        Ok(())
    }
}

fn repair_node(folder: &Arc<DataDir>, catalog: Option<&Catalog>) -> anyhow::Result<()> {
    give_up_replicas(folder, catalog).map_err(|error| folder.explain(error))?;
    say!("the other nodes rebuild this one's replicas when it starts; the old ones are in {DAMAGED}");
    if catalog.is_none() {
        let left = store::check(&**folder).map_err(|error| folder.explain(error))?;
        let mut standalone = Catalog::new(Placement::new(1));
        adopt_and_list(&mut standalone, &left)?;
        CatalogFile::create(folder.path(), &standalone).map_err(|error| folder.explain(error))?;
        if !left.queues.is_empty() {
            say!("to get those messages, run this folder without cluster flags; the node itself needs an empty one");
        }
    }
    Ok(())
}

fn print_findings(findings: &Findings, catalog: &Catalog) {
    let specs = catalog.queue_addresses().filter_map(|address| Some((address.id(), catalog.queue(address)?)));
    let specs: HashMap<_, _> = specs.collect();
    for (path, offset) in &findings.torn_tails {
        say!("{path} has a torn tail from offset {offset}, as a crash leaves; the next start cuts it off");
    }
    for path in &findings.missing {
        say!("{}", StoreError::Missing { path: path.clone() });
    }
    for Damage { path, bytes, losses, has_unnamed_losses } in &findings.damaged {
        for bytes in bytes {
            say!("{path} is damaged at offset {}: {} bytes are lost", bytes.start, bytes.end - bytes.start);
        }
        if *has_unnamed_losses {
            say!("  lost: perhaps messages of any queue, which the damaged bytes would have named");
        }
        for &Loss { queue, position } in losses {
            let name = specs.get(&queue).map(|queue| format!("{:?} in vhost {:?}", queue.spec.name, queue.spec.vhost));
            let log = store::LogId::of(position);
            let number = position - log.first_position() + 1;
            let lost = match log.priority() {
                Some(0) => format!("message {number}"),
                Some(priority) => format!("message {number} at priority {priority}"),
                None if log == store::LogId::KEYS => "some de-duplication keys".into(),
                None => "a delayed message".into(),
            };
            say!("  lost: {lost} of queue {}", name.unwrap_or(format!("number {queue}")));
        }
    }
}

fn adopt_and_list(catalog: &mut Catalog, findings: &Findings) -> anyhow::Result<()> {
    for (id, name) in catalog.adopt_unknown_queues(&findings.queues)? {
        say!("the messages of queue number {id} are now in the queue {name}");
    }
    Ok(())
}
