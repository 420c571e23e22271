//! `shardmq cluster remove`

use std::time::Instant;

use anyhow::{Context as _, bail, ensure};
use serde_json::Value as Json;
use ureq::http::StatusCode;

use super::{
    Partial, api,
    cluster::{member, nodes, route, wait},
    context::Context,
    output::{self, count, number},
};
use crate::model::NodeId;

const QUEUES_NAMED_MAX: usize = 20;

/// One kind of harm that a removal can do.
struct Loss {
    field: &'static str,
    noun: &'static str,
    /// This completes "node 1 has ... 2 quorum queues".
    holding: &'static str,
    /// This completes "remove node 1 from the cluster for good, and ... 2 quorum queues".
    effect: &'static str,
    help: &'static str,
}

const LOSSES: [Loss; 3] = [
    Loss {
        field: "classic_queues",
        noun: "classic queue",
        holding: "the only copy of",
        effect: "delete its",
        help: "`shardmq queues convert NAME --to quorum` keeps a classic queue, if its node is running; --force \
               deletes them, with their messages",
    },
    Loss {
        field: "only_replicas",
        noun: "quorum queue",
        holding: "the only replica of",
        effect: "delete its",
        help: "start the node, and the removal moves these quorum queues; --force deletes them, with their messages",
    },
    Loss {
        field: "lost_majorities",
        noun: "quorum queue",
        holding: "the majority of",
        effect: "risk the latest messages of",
        help: "start the node, so that they have a majority again; with --force each goes on from its most complete \
               replica, which may lack the latest messages",
    },
];

pub(super) fn run(context: &Context, cluster: &Json, id: NodeId, force: bool) -> anyhow::Result<()> {
    let node = member(cluster, id)?;
    ensure!(
        node["name"] != cluster["node"] || nodes(cluster).count() == 1,
        "node {id} is the one at {}, and could not report the end of its removal\nhelp: give another node in --url",
        context.api.root()
    );
    // A node of the first release lacks this route, and refuses a harmful removal by itself.
    let losses = api::none_on_status(&[StatusCode::NOT_FOUND], route(context, id).join(["removal"]).get())?;
    let losses = losses.unwrap_or_default();
    let harms = LOSSES.iter().map(|loss| (loss, output::items(&losses[loss.field])));
    let harms: Vec<_> = harms.filter(|(_, queues)| !queues.is_empty()).collect();
    if !force && !harms.is_empty() {
        let causes = harms.iter().map(|(loss, queues)| {
            format!("node {id} has {} {}\nhelp: {}", loss.holding, describe(loss, queues), loss.help)
        });
        bail!("cannot remove node {id}: {}", causes.collect::<Vec<_>>().join("\n"));
    }
    let mut action = format!("remove node {id} from the cluster for good");
    for (loss, queues) in &harms {
        action += &format!(", and {} {}", loss.effect, describe(loss, queues));
    }
    if force && losses.is_null() {
        action += ", and delete its classic queues";
    }
    context.confirm(&action)?;
    route(context, id).query("force", force).delete().with_context(|| format!("cannot remove node {id}"))?;
    await_removal(context, id)?;
    context.done(&format!("removed node {id}"))
}

fn describe(loss: &Loss, queues: &[Json]) -> String {
    let named = queues.iter().take(QUEUES_NAMED_MAX);
    let mut names: Vec<_> = named.map(|queue| format!("{} in vhost {}", queue["name"], queue["vhost"])).collect();
    if queues.len() > QUEUES_NAMED_MAX {
        names.push(format!("and {} more", queues.len() - QUEUES_NAMED_MAX));
    }
    format!("{} ({})", count(queues.len() as u64, loss.noun), names.join(", "))
}

/// Copying replicas may take any time, so the timeout runs only while a majority or a queue is unavailable.
fn await_removal(context: &Context, id: NodeId) -> anyhow::Result<Json> {
    let mut healthy_at = Instant::now();
    wait(context, |cluster| {
        let Ok(node) = member(cluster, id) else { return Ok(None) };
        if cluster["has_majority"] == true && cluster["unavailable_queues"] == 0 {
            healthy_at = Instant::now();
        }
        let left = count(number(&node["replicas"]), "replica");
        if healthy_at.elapsed() > context.timeout {
            bail!(Partial(format!(
                "node {id} is still leaving, with {left}; that goes on without this command\n\
                 help: `shardmq cluster status` shows the nodes and queues that are out of reach; start those nodes, \
                 or remove them too"
            )));
        }
        // A node with no replica left stays a member for a few seconds, until its lease expires.
        Ok(Some(if number(&node["replicas"]) == 0 { String::new() } else { format!("node {id} has {left} left") }))
    })
}
