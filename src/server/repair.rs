//! Repairs the journals and segments of a stopped broker.

use anyhow::Context;

use super::DataDir;
use crate::{
    catalog::Catalog,
    store::{self, DAMAGED, Damage, Findings, QueueMetadata, StoreError},
};

/// Keeps all that is intact. `on_repaired` gets each damaged file, and the path of the copy that was made of it first.
/// The folder must be [prepared](DataDir::prepare), because repaired files are written in this release's format.
pub fn repair_files(
    folder: &DataDir,
    findings: &Findings,
    catalog: &Catalog,
    mut on_repaired: impl FnMut(&Damage, &str),
) -> anyhow::Result<()> {
    folder.create_folder(DAMAGED).context("cannot make a folder for the damaged files")?;
    let mut repair = || -> Result<(), StoreError> {
        store::add_fallback_metadata(folder, declared_ttls(findings, catalog))?;
        if !findings.missing.is_empty() {
            store::give_up_missing_files(folder)?;
        }
        for damage in &findings.damaged {
            on_repaired(damage, &store::repair(folder, damage)?);
        }
        Ok(())
    };
    repair().map_err(|error| folder.explain(error))
}

/// No policy can lengthen a queue's declared TTL, so that TTL is valid for all of the queue's messages.
fn declared_ttls(findings: &Findings, catalog: &Catalog) -> Vec<(u64, QueueMetadata)> {
    let stored = catalog.queue_addresses().filter(|address| findings.queues.contains(&address.id()));
    let queues = stored.filter_map(|address| catalog.queue(address));
    queues.map(|queue| (queue.address.id(), QueueMetadata::at_upgrade(queue.spec.settings().message_ttl))).collect()
}
