//! `shardmq cluster rebalance`

use std::time::Instant;

use anyhow::{Context as _, bail};
use serde_json::{Value as Json, json};

use super::{
    Partial,
    cluster::{nodes, wait},
    context::Context,
    output::{self, count, number},
};

/// The report names this many of the queues that could not move.
const QUEUES_NAMED_MAX: usize = 10;

pub(super) fn run(context: &Context) -> anyhow::Result<()> {
    context.api.at("rebalance").join(["queues"]).post(&json!({})).context("cannot rebalance the cluster")?;
    // Copying replicas may take any time, so the timeout runs only while the cluster has no majority.
    let mut had_majority_at = Instant::now();
    let cluster = wait(context, |cluster| {
        if cluster["has_majority"] == true {
            had_majority_at = Instant::now();
        } else if had_majority_at.elapsed() > context.timeout {
            bail!(Partial(format!(
                "{} so far, but the node has lost its majority; the rebalancing goes on without this command",
                moved(cluster)
            )));
        }
        Ok((cluster["rebalance"]["active"] == true).then(|| progress(cluster)))
    })?;

    let shortfalls = shortfalls(&cluster);
    if !shortfalls.is_empty() {
        bail!(Partial(format!(
            "{}, but:\n  {}\nhelp: `shardmq cluster status` shows each node's share",
            moved(&cluster),
            shortfalls.join("\n  ")
        )));
    }
    let classic = match nodes(&cluster).map(|node| number(&node["classic_queues"])).sum() {
        0 => String::new(),
        queues => format!(", apart from {}, which cannot move", count(queues, "classic queue")),
    };
    context.done(&format!("{}; the cluster is even{classic}", moved(&cluster)))
}

pub(super) fn stop(context: &Context) -> anyhow::Result<()> {
    context.api.at("rebalance").join(["queues"]).delete().context("cannot stop the rebalancing")?;
    context.done("stopped the rebalancing; what has moved stays where it is")
}

pub(super) fn progress(cluster: &Json) -> String {
    let moves = output::items(&cluster["rebalance"]["moves"]).iter();
    let copying: Vec<_> = moves.map(|it| format!("{} to node {}", it["name"], it["to"])).collect();
    let is_missing = |node: &&Json| {
        let has_share = node["standing"] == "active" || node["standing"] == "drained";
        has_share && (node["reachable"] == false || !node["disk_alarm"].is_null())
    };
    if !copying.is_empty() {
        format!("{}; copying {}", moved(cluster), copying.join(", "))
    } else if let Some(node) = nodes(cluster).find(is_missing) {
        format!("{}; waiting for node {}", moved(cluster), node["id"])
    } else {
        moved(cluster)
    }
}

fn moved(cluster: &Json) -> String {
    let counted = |field, noun| count(number(&cluster["rebalance"][field]), noun);
    format!("moved {} and {}", counted("replicas_moved", "replica"), counted("leaders_moved", "leader"))
}

/// Says what is still uneven, and why.
fn shortfalls(cluster: &Json) -> Vec<String> {
    let rebalance = &cluster["rebalance"];
    let (available, others): (Vec<_>, Vec<_>) =
        nodes(cluster).partition(|node| output::items(&rebalance["available_nodes"]).contains(&node["id"]));
    let mut lines = Vec::new();
    for node in others {
        let state = match node["standing"].as_str() {
            Some("active") if node["reachable"] == true => "unhealthy",
            Some("active") | None => "out of reach",
            Some(standing) => standing,
        };
        lines.push(format!("node {} was left out, because it is {state}", node["id"]));
    }
    let mut is_even = true;
    for field in ["replicas", "leaders"] {
        let shares = || available.iter().map(|node| number(&node[field]));
        let (least, most) = (shares().min().unwrap_or(0), shares().max().unwrap_or(0));
        if most > least + 1 {
            is_even = false;
            lines.push(format!("the nodes still have from {least} to {most} {field}"));
        }
    }
    if !is_even {
        let named = output::items(&rebalance["restrictions"]).iter().take(QUEUES_NAMED_MAX);
        lines.extend(
            named.map(|it| format!("queue {} in vhost {}: {}", it["name"], it["vhost"], output::text(&it["reason"]))),
        );
        if let unnamed @ 1.. = number(&rebalance["restricted_queues"]).saturating_sub(QUEUES_NAMED_MAX as u64) {
            lines.push(format!("and {unnamed} more such queues"));
        }
    }
    lines
}
