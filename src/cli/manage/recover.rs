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
    catalog::{Cluster, QueuePlacement},
    server::Survivor,
    store::DAMAGED,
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
            let node = survivor.cluster().own.node();
            report = json!({ "node": node, "queues": queues(&survivor), "warnings": warnings(&survivor) });
            let table = output::table(QUEUES, output::items(&report["queues"]), "no durable queues");
            let warnings = output::bullets(&report["warnings"]);
            terminal::say(&format!("This is what node {node} holds:\n\n{table}\nBefore you go on:{warnings}\n\n"));
            if !options.yes {
                terminal::confirm(&format!("take node {node} out of its cluster for good, as a single broker"))?;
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
    for placement in survivor.cluster().placements().filter(|placement| placement.address.is_durable()) {
        let Some(queue) = survivor.catalog.queue(placement.address) else { continue };
        let counts = survivor.message_counts.as_ref();
        rows.push(json!({
            "vhost": queue.spec.vhost.to_string(),
            "name": queue.spec.name.to_string(),
            "messages": counts.map(|counts| counts.get(&placement.address.id()).copied().unwrap_or(0)),
            "may_be_missing": may_be_missing(placement, survivor.cluster()),
        }));
    }
    rows.sort_by_cached_key(|row| (output::text(&row["vhost"]), output::text(&row["name"])));
    rows
}

fn may_be_missing(placement: &QueuePlacement, cluster: &Cluster) -> String {
    let own = cluster.own.node();
    let others: Vec<_> = placement.nodes.iter().filter(|node| **node != own).map(ToString::to_string).collect();
    let others = format!("node{} {}", if others.len() == 1 { "" } else { "s" }, others.join(", "));
    if !placement.address.is_relayed() || placement.is_only_on(cluster.own) {
        "nothing".into()
    } else if placement.voters.contains(&cluster.own) {
        "what was confirmed without this node".into()
    } else if placement.nodes.contains(&own) {
        format!("any message: its copy from {others} was not finished")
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
    for path in &survivor.findings.missing {
        warnings.push(format!("{path} is missing, and so are the messages that only it had."));
    }
    for damage in &survivor.findings.damaged {
        warnings
            .push(format!("{} is damaged. Its intact records are kept, and a copy goes to {DAMAGED}/.", damage.path));
    }
    warnings
}
