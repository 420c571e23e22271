//! `shardmq cluster`

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, bail};
use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};
use ureq::http::StatusCode;

use super::{
    Partial, Run,
    api::{self, Request},
    context::Context,
    output::{self, Column, number},
    rebalance,
    recover::Recover,
    removal, terminal,
};
use crate::model::{NodeId, parse_peer_address};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq cluster status
  shardmq cluster add 4 10.0.0.4:25672
  shardmq cluster rebalance
  shardmq cluster drain 2 --yes && ssh mq2 systemctl restart shardmq
  shardmq cluster remove 3
  shardmq cluster recover --data-dir /var/lib/shardmq/shardmq-data";

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Progress goes out at most this often, because it may go to a log, which cannot redraw a line.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

const SUMMARY: &[Column] = &[
    ("Cluster", "name"),
    ("Seen from", "node"),
    ("Majority", "majority"),
    ("Features", "features"),
    ("Queues", "queues"),
    ("Rebalancing", "rebalancing"),
];

const NODES: &[Column] = &[
    ("id", "id"),
    ("name", "name"),
    ("address", "address"),
    ("standing", "standing"),
    ("reachable", "reachable"),
    ("driver", "io_driver"),
    ("classic", "classic_queues"),
    ("leaders", "leaders"),
    ("replicas", "replicas"),
    ("lag", "greatest_lag"),
    ("notes", "notes"),
];

const TROUBLED_QUEUES: &[Column] =
    &[("vhost", "vhost"), ("queue", "name"), ("state", "state"), ("node", "node"), ("online", "online")];

#[derive(Args)]
pub(in crate::cli) struct Cluster {
    #[command(subcommand)]
    verb: Option<Verb>,
}

#[derive(Subcommand)]
enum Verb {
    /// Show the nodes, and the queues that are out of reach or short of replicas, as happens without a command
    Status,
    /// Make room for a new node; then start it
    Add {
        /// Its --node-id
        #[arg(value_parser = parse_id)]
        id: NodeId,
        /// Where it will listen for the other nodes
        #[arg(value_name = "HOST:PORT", value_parser = parse_peer_address)]
        address: String,
    },
    /// Even out the replicas and leaders of quorum queues, and wait until that is done
    Rebalance {
        /// End a rebalancing that is under way
        #[arg(long)]
        stop: bool,
    },
    /// Take a node out for good, and wait until others have taken over its replicas
    Remove {
        #[arg(value_parser = parse_id)]
        id: NodeId,
        /// Delete the queues that only it has, and restart those that lose their majority from one replica
        #[arg(long)]
        force: bool,
    },
    /// Close a node's clients and wait until it has handed over its leaders, so that it can be stopped
    Drain {
        #[arg(value_parser = parse_id)]
        id: NodeId,
    },
    /// Put a drained node back in service, as a restart does
    Resume {
        #[arg(value_parser = parse_id)]
        id: NodeId,
    },
    /// Turn a stopped node's data folder into a single broker's, once a majority is lost for good
    Recover(Recover),
}

impl Cluster {
    pub(super) fn as_recover(&self) -> Option<&Recover> {
        if let Some(Verb::Recover(recover)) = &self.verb { Some(recover) } else { None }
    }
}

impl Run for Cluster {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let cluster = fetch_status(context)?;
        match self.verb.unwrap_or(Verb::Status) {
            Verb::Status => context.print(&cluster, || describe(&cluster)),
            Verb::Add { id, address } => add(context, id, &address),
            Verb::Remove { id, force } => removal::run(context, &cluster, id, force),
            Verb::Rebalance { stop: false } => rebalance::run(context),
            Verb::Rebalance { stop: true } => rebalance::stop(context),
            Verb::Drain { id } => drain(context, &cluster, id),
            Verb::Resume { id } => {
                member(&cluster, id)?;
                route(context, id).join(["drain"]).delete().with_context(|| format!("cannot resume node {id}"))?;
                context.done(&format!("resumed node {id}"))
            }
            Verb::Recover(_) => unreachable!("it runs without an API"),
        }
    }
}

/// Whether this is the name of a node in a shardmq cluster.
pub(super) fn is_member(name: &Json) -> bool {
    name.as_str().is_some_and(|name| name.starts_with("shardmq-"))
}

/// Hides the node fields on a single broker, where they would be the same in every row.
pub(super) fn hide_unless_clustered(context: &Context, row: &mut Json, fields: &[&str]) {
    let is_hidden = !context.wants_json && !is_member(&row["node"]);
    if let Some(row) = row.as_object_mut().filter(|_| is_hidden) {
        row.retain(|name, _| !fields.contains(&name.as_str()));
    }
}

fn add(context: &Context, id: NodeId, address: &str) -> anyhow::Result<()> {
    let added = route(context, id).put(&json!({ "address": address }));
    if !added.with_context(|| format!("cannot add node {id}"))? {
        return context.done(&format!("node {id} is a member already"));
    }
    let cluster = fetch_status(context)?;
    let peers: Vec<_> = nodes(&cluster).map(|it| format!("{}={}", it["id"], output::text(&it["address"]))).collect();
    let peers = peers.join(",");
    context.done(&format!(
        "added node {id}; start it with --node-id {id}, and from now on every node with --peers {peers}"
    ))
}

fn drain(context: &Context, cluster: &Json, id: NodeId) -> anyhow::Result<()> {
    member(cluster, id)?;
    context.confirm(&format!("drain node {id}, and close its clients' connections"))?;
    route(context, id).join(["drain"]).put(&json!({})).with_context(|| format!("cannot drain node {id}"))?;

    let start = Instant::now();
    let cluster = wait(context, |cluster| {
        let node = member(cluster, id)?;
        let has_successor = nodes(cluster).any(|other| other["standing"] == "active" && other["reachable"] == true);
        let another_leads = nodes(cluster).any(|other| other["id"] != id && other["catalog_leader"] == true);
        let led = match number(&node["movable_leaders"]) {
            0 if has_successor && cluster["has_majority"] == true && !another_leads => "the catalog".into(),
            0 => return Ok(None),
            queues => output::count(queues, "queue"),
        };
        if start.elapsed() > context.timeout {
            bail!(Partial(format!(
                "node {id} is drained, but has not handed over {led}\nhelp: --timeout allows it more time"
            )));
        }
        Ok(Some(format!("node {id} is handing over {led}")))
    })?;

    let node = member(&cluster, id)?;
    if let Some(affected) = dependants(node) {
        bail!(Partial(format!(
            "node {id} is drained, but stopping it now would leave {affected} without a majority\n\
             help: `shardmq cluster status` shows what is missing, and `shardmq cluster resume {id}` undoes the drain"
        )));
    }
    context.done(&match number(&node["classic_queues"]) {
        0 => format!("drained node {id}; it can be stopped"),
        queues => format!(
            "drained node {id}; it can be stopped, and its {} will be out of reach meanwhile",
            output::count(queues, "classic queue")
        ),
    })
}

/// Polls the cluster until `pending` returns `None`, and returns the last status.
pub(super) fn wait(
    context: &Context,
    mut pending: impl FnMut(&Json) -> anyhow::Result<Option<String>>,
) -> anyhow::Result<Json> {
    let (mut printed, mut printed_at) = (String::new(), Instant::now());
    loop {
        let cluster = fetch_status(context)?;
        let Some(progress) = pending(&cluster)? else { return Ok(cluster) };
        if !progress.is_empty() && progress != printed && printed_at.elapsed() >= PROGRESS_INTERVAL {
            terminal::say(&progress);
            printed = progress;
            printed_at = Instant::now();
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn describe(cluster: &Json) -> String {
    let troubles = [("unavailable_queues", "out of reach"), ("under_replicated_queues", "short of replicas")];
    let counts = troubles.map(|(field, trouble)| (number(&cluster[field]), trouble));
    let troubles = Vec::from_iter(counts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")));
    let summary = json!({
        "name": cluster["name"],
        "node": cluster["node"],
        "majority": yes_or_no(&cluster["has_majority"]),
        "features": describe_level(cluster),
        "queues": if troubles.is_empty() { json!("all in order") } else { json!(troubles) },
        "rebalancing": if cluster["rebalance"]["active"] == true { rebalance::progress(cluster) } else { "no".into() },
    });
    let rows = nodes(cluster).map(|node| {
        let alarm = node["disk_alarm"].as_str().map(|reason| format!("alarm: {reason}"));
        let leads = (node["catalog_leader"] == true).then(|| "leads the catalog".to_owned());
        let needed = dependants(node).map(|affected| format!("needed by {affected}"));
        let mut row = node.clone();
        row["reachable"] = yes_or_no(&node["reachable"]).into();
        row["notes"] = alarm.into_iter().chain(leads).chain(needed).collect();
        row
    });
    let mut text = output::record(SUMMARY, &summary) + "\n" + &output::table(NODES, &Vec::from_iter(rows), "no nodes");
    let queues = output::items(&cluster["troubled_queues"]);
    if !queues.is_empty() {
        text += &format!("\n{}", output::table(TROUBLED_QUEUES, queues, ""));
    }
    let unlisted = (counts[0].0 + counts[1].0).saturating_sub(queues.len() as u64);
    if unlisted > 0 {
        text += &format!("and {unlisted} more\n");
    }
    text
}

/// Names the nodes that keep the feature level from rising.
fn describe_level(cluster: &Json) -> String {
    // The first release does not report its level.
    let level = cluster["feature_level"].as_u64().unwrap_or(1);
    let mut text = format!("level {level}");
    if nodes(cluster).any(|node| number(&node["supported_feature_level"]) > level) {
        for node in nodes(cluster) {
            match node["supported_feature_level"].as_u64() {
                None => text += &format!("; node {} is out of reach", node["id"]),
                Some(supported) if supported <= level => text += &format!("; node {} needs an upgrade", node["id"]),
                Some(_) => {}
            }
        }
    }
    text
}

/// Describes what would lose its majority if the node stopped.
fn dependants(node: &Json) -> Option<String> {
    let queues = Some(number(&node["critical_queues"])).filter(|count| *count > 0);
    let catalog = (node["critical_to_catalog"] == true).then(|| "the catalog".to_owned());
    let queues = queues.map(|count| output::count(count, "quorum queue"));
    catalog.into_iter().chain(queues).reduce(|first, second| format!("{first} and {second}"))
}

fn fetch_status(context: &Context) -> anyhow::Result<Json> {
    if let Some(cluster) = api::none_on_status(&[StatusCode::NOT_FOUND], context.api.at("cluster").get())? {
        return Ok(cluster);
    }
    context.api.require_shardmq("these commands")?;
    bail!(
        "the broker at {} is in no cluster\nhelp: a node is started with --node-id, --peers and --cluster-secret-file",
        context.api.root()
    )
}

pub(super) fn route(context: &Context, id: NodeId) -> Request<'_> {
    context.api.at("cluster").join(["nodes", &id.to_string()])
}

pub(super) fn nodes(cluster: &Json) -> impl Iterator<Item = &Json> {
    output::items(&cluster["nodes"]).iter()
}

pub(super) fn member(cluster: &Json, id: NodeId) -> anyhow::Result<&Json> {
    let node = nodes(cluster).find(|node| node["id"] == id);
    node.with_context(|| format!("there is no node {id}\nhelp: `shardmq cluster status` lists what there is"))
}

fn yes_or_no(flag: &Json) -> &'static str {
    if *flag == true { "yes" } else { "no" }
}

fn parse_id(text: &str) -> Result<NodeId, &'static str> {
    text.parse().ok().filter(|id| *id > 0).ok_or("expected a node id from 1 to 255")
}
