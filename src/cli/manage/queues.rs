//! `shardmq queues`

use std::time::Instant;

use anyhow::{Context as _, bail, ensure};
use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::{
    Partial, Run,
    chosen::{DeleteMessages, Download},
    clients, cluster,
    context::{Context, Object},
    delayed,
    listing::Listed,
    messages::{Browse, DeadLetters, Move, Redrive},
    output::{self, Column, number},
    parse_field, table_of, terminal,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq queues --sort ready
  shardmq queues declare jobs --arg x-max-length=10000 --arg x-dead-letter-exchange=failed
  shardmq queues convert jobs --to quorum
  shardmq queues browse reminders --delayed
  shardmq queues browse jobs --search order-17
  shardmq queues browse dead-letters --vhost shop
  shardmq queues redrive dead-letters --vhost shop";

const DETAILS: &[Column] = &[
    ("Name", "name"),
    ("Vhost", "vhost"),
    ("Type", "type"),
    ("State", "state"),
    ("Node", "node"),
    ("Members", "members"),
    ("Online", "online"),
    ("Lag", "lag"),
    ("Shard", "shard"),
    ("Durable", "durable"),
    ("Exclusive", "exclusive"),
    ("Auto-delete", "auto_delete"),
    ("Arguments", "arguments"),
    ("Policy", "policy"),
    ("Operator policy", "operator_policy"),
    ("Set by policies", "effective_policy_definition"),
    ("Ready", "messages_ready"),
    ("Unacked", "messages_unacknowledged"),
    ("Delayed", "messages_delayed"),
    ("Next due", "next_due"),
    ("Blocked", "messages_blocked"),
    ("Parked", "messages_parked"),
    ("Duplicates", "message_stats.duplicate"),
    ("Dedup keys", "dedup_keys"),
    ("Dropped", "messages_dropped_by_reason"),
    ("Bytes", "message_bytes"),
    ("In/s", "message_stats.publish_details.rate"),
    ("Out/s", "message_stats.deliver_get_details.rate"),
    ("Idle since", "idle_since"),
    ("Warnings", "warnings"),
];

/// These count what most queues never use, so they are shown only above 0.
const OCCASIONAL: &[&str] = &["/messages_delayed", "/messages_blocked", "/message_stats/duplicate", "/dedup_keys"];

const BLOCKED_GROUPS: &[Column] = &[("group", "group"), ("blocked", "messages")];

const CONSUMERS: &[Column] = &[
    ("consumer", "consumer_tag"),
    ("connection", "channel_details.connection_name"),
    ("user", "channel_details.user"),
    ("prefetch", "prefetch_count"),
    ("unacked", "messages_unacknowledged"),
    ("acks", "ack_required"),
    ("active", "active"),
];

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Show a queue's settings, counts, publishers and consumers
    Show { queue: String },
    /// Create a queue, durable unless --transient
    Declare {
        queue: String,
        /// Let a restart of the broker drop the queue
        #[arg(long)]
        transient: bool,
        /// Delete the queue when its last consumer leaves
        #[arg(long)]
        auto_delete: bool,
        /// Set an argument, such as x-queue-type=quorum or x-message-ttl=60000. May be repeated
        #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = parse_field)]
        arguments: Vec<(String, Json)>,
    },
    /// Delete a queue and its messages
    Delete {
        queue: String,
        /// Fail if it has ready, delayed or parked messages
        #[arg(long)]
        if_empty: bool,
        /// Fail if it has consumers
        #[arg(long)]
        if_unused: bool,
    },
    /// Drop a queue's ready, delayed and parked messages
    Purge {
        queue: String,
        /// Drop only the parked ones
        #[arg(long)]
        parked: bool,
    },
    /// Stop a queue's deliveries until it is resumed. It still takes messages
    Pause { queue: String },
    /// Let a paused queue deliver again
    Resume { queue: String },
    /// Make a durable classic queue a quorum queue, keeping its messages and its clients, and wait for its replicas
    Convert {
        queue: String,
        /// The type that the queue gets. This cannot be undone
        #[arg(long, value_name = "TYPE", value_parser = ["quorum"])]
        to: String,
    },
    /// Show ready and parked messages, or delayed ones, and leave them as they are
    Browse(Browse),
    /// Count a queue's dead letters by why and where they died
    DeadLetters(DeadLetters),
    /// Save one message's whole body
    Download(Download),
    /// Drop chosen messages, and leave the others as they are
    DeleteMessages(DeleteMessages),
    /// Make a delayed message ready now
    Deliver {
        queue: String,
        /// The message's handle, from `browse --delayed`
        handle: String,
    },
    /// Drop a delayed message
    Cancel {
        queue: String,
        /// The message's handle, from `browse --delayed`
        handle: String,
    },
    /// Move ready messages to another queue, losing none
    Move(Move),
    /// Send dead letters back to the queues that they died in, and parked messages to their own, losing none
    Redrive(Redrive),
}

impl Listed for Verb {
    const NOUN: &str = "queues";
    const COLUMNS: &[Column] = &[
        ("vhost", "vhost"),
        ("name", "name"),
        ("type", "type"),
        ("state", "state"),
        ("node", "node"),
        ("shard", "shard"),
        ("ready", "messages_ready"),
        ("unacked", "messages_unacknowledged"),
        ("delayed", "messages_delayed"),
        ("total", "messages"),
        ("consumers", "consumers"),
        ("in/s", "message_stats.publish_details.rate"),
        ("out/s", "message_stats.deliver_get_details.rate"),
        ("policy", "policy"),
        ("warnings", "warnings"),
    ];

    fn rows(context: &Context, fields: Option<&str>) -> anyhow::Result<Vec<Json>> {
        let mut rows = context.list(Self::NOUN, fields)?;
        for queue in &mut rows {
            hide_placement(context, queue);
        }
        Ok(rows)
    }
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Show { queue } => {
                let named = named(context, &queue);
                let mut queue = named.get()?;
                if let Some(publishers) = clients::publishers(&named)? {
                    queue["publisher_details"] = publishers;
                }
                hide_placement(context, &mut queue);
                context.print(&queue, || describe(queue.clone()))
            }
            Self::Declare { queue, transient, auto_delete, arguments } => {
                let (queue, arguments) = (named(context, &queue), table_of(&arguments)?);
                let body = json!({ "durable": !transient, "auto_delete": auto_delete, "arguments": arguments });
                let is_new = queue.put("declare", &body)?;
                if let Ok(declared) = queue.get() {
                    for warning in output::items(&declared["warnings"]) {
                        terminal::say(&format!("warning: {}", output::text(warning)));
                    }
                }
                context.done(&if is_new { format!("declared {queue}") } else { format!("{queue} already exists") })
            }
            Self::Delete { queue, if_empty, if_unused } => {
                let mut queue = named(context, &queue);
                queue.request = queue.request.query("if-empty", if_empty).query("if-unused", if_unused);
                context.delete(&queue, |found| format!(" with {}", all_messages(found)))
            }
            Self::Purge { queue, parked } => {
                let queue = named(context, &queue);
                let found = queue.get()?;
                let (route, lost) = if parked {
                    require_parking(&queue, &found)?;
                    ("parked", output::count(number(&found["messages_parked"]), "parked message"))
                } else {
                    ("contents", with_withheld(&found["messages_ready"], &found))
                };
                let contents = queue.request.join([route]).without_timeout();
                context.confirm(&format!("purge {queue} of {lost}"))?;
                terminal::with_progress(|| "purging".into(), || contents.delete())
                    .with_context(|| format!("cannot purge {queue}"))?;
                context.done(&format!("purged {queue}"))
            }
            Self::Pause { queue } => set_paused(context, &named(context, &queue), "pause"),
            Self::Resume { queue } => set_paused(context, &named(context, &queue), "resume"),
            Self::Convert { queue, to } => convert(context, &named(context, &queue), &to),
            Self::Browse(browse) => browse.run(context),
            Self::DeadLetters(summary) => summary.run(context),
            Self::Download(download) => download.run(context),
            Self::DeleteMessages(deletion) => deletion.run(context),
            Self::Deliver { queue, handle } => delayed::deliver(context, &named(context, &queue), &handle),
            Self::Cancel { queue, handle } => delayed::cancel(context, &named(context, &queue), &handle),
            Self::Move(transfer) => transfer.run(context),
            Self::Redrive(redrive) => redrive.run(context),
        }
    }
}

/// Outside a cluster, a queue's state is worth showing only if it is paused.
fn hide_placement(context: &Context, queue: &mut Json) {
    let mut fields = vec!["node", "members", "online"];
    if queue["state"] != "paused" {
        fields.push("state");
    }
    cluster::hide_unless_clustered(context, queue, &fields);
}

fn describe(mut queue: Json) -> String {
    for pointer in OCCASIONAL {
        if let Some(count) = queue.pointer_mut(pointer).filter(|count| **count == 0) {
            *count = Json::Null;
        }
    }
    queue["next_due"] = output::time(&queue["next_due"]);
    let mut parts = vec![output::record(DETAILS, &queue)];
    if let groups @ [_, ..] = output::items(&queue["blocked_groups"]) {
        parts.push(output::table(BLOCKED_GROUPS, groups, ""));
    }
    if let publishers @ [_, ..] = output::items(&queue["publisher_details"]) {
        parts.push(output::table(clients::PUBLISHERS, publishers, ""));
    }
    parts.push(output::table(CONSUMERS, output::items(&queue["consumer_details"]), "no consumers"));
    parts.join("\n")
}

fn set_paused(context: &Context, queue: &Object<'_>, verb: &str) -> anyhow::Result<()> {
    context.api.require_shardmq("the pausing of queues")?;
    queue.get()?;
    queue.request.join([verb]).put(&json!({})).with_context(|| format!("cannot {verb} {queue}"))?;
    context.done(&format!("{verb}d {queue}"))
}

/// Repeats the request until the conversion is done. Each one waits for a moment, and only the first changes anything.
fn convert(context: &Context, queue: &Object<'_>, to: &str) -> anyhow::Result<()> {
    context.api.require_shardmq("the conversion of queues")?;
    queue.get()?;
    let (request, body) = (queue.request.join(["convert"]), json!({ "to": to }));
    let replicas = |count: &Json| output::count(count.as_u64().unwrap_or_default(), "replica");
    let mut progress = request.post(&body)?;
    if progress["changed"] == false && progress["done"] == true {
        return context.done(&format!("{queue} is a quorum queue already"));
    }
    let (mut printed, mut healthy_at) = (String::new(), Instant::now());
    while progress["done"] != true {
        let state = if progress["stored"] == true {
            format!("it has {} of {}", progress["replicas"], replicas(&progress["replicas_wanted"]))
        } else {
            "it is storing its messages".into()
        };
        // Copying may take any time, so the timeout runs only while a node cannot take its copy.
        if output::items(&progress["waits_for"]).is_empty() {
            healthy_at = Instant::now();
        } else if healthy_at.elapsed() > context.timeout {
            bail!(Partial(format!(
                "{queue} is a quorum queue now, but {state}, and waits for {}; that goes on without this command\n\
                 help: start the node, or end its disk alarm",
                output::text(&progress["waits_for"])
            )));
        }
        if state != printed {
            terminal::say(&format!("waiting for {queue}: {state}"));
            printed = state;
        }
        progress = request.post(&body).with_context(|| format!("cannot follow the conversion of {queue}"))?;
    }
    context.done(&format!("converted {queue} to a quorum queue with {}", replicas(&progress["replicas"])))
}

pub(super) fn named<'a>(context: &'a Context, name: &str) -> Object<'a> {
    context.in_vhost("queue", Verb::NOUN, name)
}

/// Describes every message of a queue or a vhost.
pub(super) fn all_messages(holder: &Json) -> String {
    let undelayed = holder["messages"].as_u64().map(|all| all.saturating_sub(number(&holder["messages_delayed"])));
    with_withheld(&undelayed.into(), holder)
}

/// Describes a `count` of messages, plus the holder's delayed and parked ones, which that count excludes.
fn with_withheld(count: &Json, holder: &Json) -> String {
    let mut parts = vec![messages(count)];
    let delayed = number(&holder["messages_delayed"]) + number(&holder["exchange_messages_delayed"]);
    for (count, noun) in [(delayed, "delayed message"), (number(&holder["messages_parked"]), "parked message")] {
        if count > 0 {
            parts.push(output::count(count, noun));
        }
    }
    parts.join(" and ")
}

/// RabbitMQ and the first release have no parked messages, and would browse or move the ready ones instead.
pub(super) fn require_parking(queue: &Object<'_>, found: &Json) -> anyhow::Result<()> {
    ensure!(
        found["messages_parked"].is_u64(),
        "{queue} has no count of parked messages: it is out of reach, or the broker is too old for --parked"
    );
    Ok(())
}

/// The count may be absent, because RabbitMQ has no counts for a new queue.
pub(super) fn messages(count: &Json) -> String {
    count.as_u64().map_or_else(|| "its messages".into(), |count| output::count(count, "message"))
}
