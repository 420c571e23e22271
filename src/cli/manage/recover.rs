//! `shardmq cluster recover`, the one cluster command that works on a data folder and not on a running broker.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value as Json, json};

use super::{
    context::Options,
    output::{self, Column},
    terminal,
};
use crate::{
    server::Survivor,
    store::{CLUSTER, DAMAGED},
};

const QUEUES: &[Column] =
    &[("vhost", "vhost"), ("queue", "name"), ("messages", "messages"), ("may be missing", "may_be_missing")];

#[derive(Args)]
pub(super) struct Recover {
    /// The data folder of a surviving node, which must be stopped
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

impl Recover {
    pub(super) fn run(&self, options: &Options) -> anyhow::Result<()> {
        let mut report = json!({});
        if let Some(survivor) = Survivor::open(&self.data_dir)? {
            let node = survivor.catalog.cluster.as_ref().map(|cluster| cluster.own.node());
            report = json!({ "node": node, "queues": queues(&survivor), "warnings": warnings(&survivor) });
            let node = node.map_or("this node".into(), |id| format!("node {id}"));
            let table = output::table(QUEUES, output::items(&report["queues"]), "no durable queues");
            let warnings = output::bullets(&report["warnings"]);
            terminal::say(&format!("This is what {node} holds:\n\n{table}\nBefore you go on:{warnings}\n\n"));
            if !options.yes {
                terminal::confirm(&format!("take {node} out of its cluster for good, as a single broker"))?;
            }
            survivor.make_standalone()?;
        }
        let path = self.data_dir.display();
        let result = format!("recovered {path}; start it without the cluster flags, or with new, empty nodes");
        report["result"] = result.as_str().into();
        output::write(&if options.json { output::json(&report) } else { output::escape(&result) + "\n" })
    }
}

fn queues(survivor: &Survivor) -> Vec<Json> {
    let mut rows = Vec::new();
    for queue in survivor.catalog.durable_queues() {
        let (address, counts) = (queue.address, survivor.message_counts.as_ref());
        rows.push(json!({
            "vhost": queue.spec.vhost.to_string(),
            "name": queue.spec.name.to_string(),
            "messages": counts.map(|counts| counts.get(&address.id()).copied().unwrap_or(0)),
            "may_be_missing": may_be_missing(address.id(), survivor),
        }));
    }
    rows.sort_by_cached_key(|row| (output::text(&row["vhost"]), output::text(&row["name"])));
    rows
}

fn may_be_missing(queue: u64, survivor: &Survivor) -> String {
    if survivor.adopted.contains(&queue) {
        return "any message, and its name, arguments and bindings".into();
    }
    let cluster = survivor.catalog.cluster.as_ref().filter(|_| !survivor.is_catalog_damaged);
    let Some((own, placement)) = cluster.and_then(|cluster| Some((cluster.own, cluster.placement(queue)?))) else {
        return "any message: its nodes are not known".into();
    };
    let others: Vec<_> = placement.nodes.iter().filter(|node| **node != own.node()).map(ToString::to_string).collect();
    let others = format!("node{} {}", if others.len() == 1 { "" } else { "s" }, others.join(", "));
    let is_intact = survivor.findings.is_intact();
    if placement.is_discarded_by(own.node()) {
        format!("any message: it had moved to {others}")
    } else if !placement.address.is_relayed() || placement.is_only_on(own) {
        if is_intact { "nothing" } else { "what the damaged files had" }.into()
    } else if placement.voters.contains(&own) {
        format!("what was confirmed without this node{}", if is_intact { "" } else { ", or was in the damaged files" })
    } else if placement.holders().contains(&own.node()) {
        "any message: this node's copy was not complete".into()
    } else {
        format!("every message: it was on {others}")
    }
}

fn warnings(survivor: &Survivor) -> Vec<String> {
    let mut warnings: Vec<String> = vec![
        "Messages and definitions that the others took while this node was down, cut off or behind are missing.".into(),
        "Consumed messages may come back, so every message will be marked redelivered.".into(),
        "Exclusive and transient queues are dropped.".into(),
        "The other nodes cannot join this broker with their data. Keep them stopped: a majority of them would go on \
         as a second cluster."
            .into(),
    ];
    if survivor.needs_rebuild {
        warnings.push("This node has found its replicas damaged or out of date. Prefer another survivor.".into());
    }
    if survivor.has_files_set_aside {
        warnings.push(format!("A rebuild or a repair has put files in {DAMAGED}/. They stay there, and are not used."));
    }
    if survivor.is_catalog_damaged {
        warnings.push(format!(
            "The catalog in {CLUSTER}/ is damaged, and goes to {DAMAGED}/. Definitions are as they were before the \
             damaged part, or are lost, so deleted users and old policies may come back. Prefer another survivor."
        ));
    }
    for path in survivor.findings.missing.iter().filter(|path| !path.starts_with(CLUSTER)) {
        warnings.push(format!("{path} is missing, and so are the messages that only it had."));
    }
    for damage in &survivor.findings.damaged {
        warnings
            .push(format!("{} is damaged. Its intact records are kept, and a copy goes to {DAMAGED}/.", damage.path));
    }
    warnings
}
