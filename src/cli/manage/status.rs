//! `shardmq status`

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value as Json, json};
use ureq::http::StatusCode;

use super::{
    Run, api, cluster,
    context::Context,
    output::{self, Column, field},
};

const SUMMARY: &[Column] = &[
    ("Broker", "broker"),
    ("Name", "name"),
    ("Node", "node"),
    ("Uptime", "uptime"),
    ("I/O driver", "io_driver"),
    ("Alarms", "alarms"),
    ("Memory", "memory"),
    ("Free disk", "disk"),
    ("Objects", "objects"),
    ("Messages", "messages"),
    ("Per second", "rates"),
];

const SHARDS: &[Column] = &[
    ("shard", "id"),
    ("cpu", "cpu"),
    ("busy%", "busy"),
    ("connections", "connections"),
    ("queues", "queues"),
    ("consumers", "consumers"),
    ("ready", "messages_ready"),
    ("unacked", "messages_unacknowledged"),
    ("in/s", "message_stats.publish_details.rate"),
    ("out/s", "message_stats.deliver_get_details.rate"),
];

#[derive(Args)]
pub(in crate::cli) struct Status {}

impl Run for Status {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let overview = context.api.at("overview").get()?;
        // These routes need the monitoring tag, and RabbitMQ has no shards.
        let tolerated = [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND];
        let nodes = api::none_on_status(&tolerated, context.api.at("nodes").list())?.unwrap_or_default();
        let mut shards = api::none_on_status(&tolerated, context.api.at("shards").list())?.unwrap_or_default();

        context.print(&json!({ "overview": overview, "nodes": nodes, "shards": shards }), || {
            let summary = output::record(SUMMARY, &summarise(&overview, &nodes));
            if shards.is_empty() {
                return summary;
            }
            for busy in shards.iter_mut().filter_map(|shard| shard.get_mut("busy")) {
                *busy = json!(busy.as_f64().map(|share| share * 100.0));
            }
            summary + "\n" + &output::table(SHARDS, &shards, "")
        })
    }
}

fn summarise(overview: &Json, nodes: &[Json]) -> Json {
    let node = nodes.iter().find(|node| node["name"] == overview["node"]).or(nodes.first()).unwrap_or(&Json::Null);
    let text = |path: &str| output::text(field(overview, path));
    let size = |name: &str| node[name].as_u64().map(|bytes| ByteSize(bytes).to_string());
    let total = |path: &str| field(overview, path).as_u64().unwrap_or_default();
    let rate = |name: &str| field(overview, &format!("message_stats.{name}_details.rate")).as_f64().unwrap_or_default();
    let uptime = node["uptime"].as_u64().map(|ms| Duration::from_secs(ms / 1000));
    let mut messages = vec![
        format!("{} ready", total("queue_totals.messages_ready")),
        format!("{} unacked", total("queue_totals.messages_unacknowledged")),
    ];
    if let delayed @ 1.. = total("queue_totals.messages_delayed") {
        messages.push(format!("{delayed} delayed"));
    }
    json!({
        "broker": match overview["shardmq_version"].as_str() {
            Some(version) => format!("shardmq {version}"),
            None => format!("{} {}", text("product_name"), text("product_version")),
        },
        "name": overview["cluster_name"],
        "node": cluster::is_member(&overview["node"]).then(|| {
            let running = nodes.iter().filter(|node| node["running"] == true).count();
            format!("{} ({running} of {} running)", text("node"), output::count(nodes.len() as u64, "node"))
        }),
        "uptime": uptime.map(|uptime| humantime::format_duration(uptime).to_string()),
        "io_driver": node["io_driver"],
        "alarms": alarms(overview, nodes).map(|alarms| if alarms.is_empty() { json!("none") } else { json!(alarms) }),
        "memory": size("mem_used").zip(size("mem_limit")).map(|(used, limit)| format!("{used} of {limit}")),
        "disk": size("disk_free"),
        "objects": (["connection", "channel", "consumer", "queue", "exchange"]
            .map(|kind| output::count(total(&format!("object_totals.{kind}s")), kind))),
        "messages": messages,
        "rates": ([("publish", "published"), ("deliver_get", "delivered"), ("ack", "acknowledged")]
            .map(|(name, verb)| format!("{:.1} {verb}", rate(name)))),
    })
}

/// RabbitMQ reports alarms only for each node. Returns `None` if this user may not see them.
fn alarms(overview: &Json, nodes: &[Json]) -> Option<Vec<Json>> {
    let flags = [("mem_alarm", "memory"), ("disk_free_alarm", "disk")];
    let raised = flags.into_iter().filter(|(flag, _)| nodes.iter().any(|node| node[flag] == true));
    let of_nodes = (!nodes.is_empty()).then(|| raised.map(|(_, name)| json!(name)).collect());
    overview["alarms"].as_array().cloned().or(of_nodes)
}
