//! `shardmq queues browse`, `dead-letters`, `move` and `redrive`

use std::num::NonZeroU64;

use anyhow::{Context as _, ensure};
use clap::{Args, builder::NonEmptyStringValueParser, value_parser};
use serde_json::{Value as Json, json};

use super::{
    Partial, Run,
    api::Request,
    chosen,
    context::{Context, Object},
    delayed,
    output::{self, Column, number},
    queues, terminal,
};

/// How much of a body fits beside the other columns.
const PREVIEW_BYTES: u64 = 60;

const PREVIEW: &[Column] = &[
    ("offset", "offset"),
    ("id", "id"),
    ("due", "due"),
    ("handle", "handle"),
    ("exchange", "exchange"),
    ("key", "routing_key"),
    ("died-in", "properties.headers.x-last-death-queue"),
    ("reason", "reason"),
    ("bytes", "payload_bytes"),
    ("body", "body"),
];

const DETAILS: &[Column] = &[
    ("Offset", "offset"),
    ("Id", "id"),
    ("Due", "due"),
    ("Handle", "handle"),
    ("Exchange", "exchange"),
    ("Routing key", "routing_key"),
    ("Redelivered", "redelivered"),
    ("Parked", "parked"),
    ("Properties", "properties"),
    ("Bytes", "payload_bytes"),
    ("Body", "body"),
];

const DEATHS: &[Column] = &[("reason", "reason"), ("died-in", "queue"), ("messages", "messages")];

#[derive(Args)]
pub(in crate::cli) struct Browse {
    queue: String,

    #[command(flatten)]
    page: Page,

    /// Show only parked messages [default: they follow the ready ones]
    #[arg(long)]
    parked: bool,

    /// Show the delayed messages instead, in the order in which they are due
    #[arg(long, conflicts_with = "parked")]
    delayed: bool,

    /// Show only messages with this text in their body, headers, message id or correlation id
    #[arg(long, value_name = "TEXT", conflicts_with = "delayed", value_parser = NonEmptyStringValueParser::new())]
    search: Option<String>,

    /// Show only dead letters that last died in this queue
    #[arg(long, value_name = "QUEUE", conflicts_with = "delayed", value_parser = NonEmptyStringValueParser::new())]
    died_in: Option<String>,

    /// Show only dead letters that last died for this reason, such as rejected or expired
    #[arg(long, value_name = "REASON", conflicts_with = "delayed", value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
}

#[derive(Args)]
pub(in crate::cli) struct DeadLetters {
    queue: String,
}

#[derive(Args)]
pub(in crate::cli) struct Page {
    /// Show at most this many
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u64).range(1..=1000))]
    count: u64,

    /// Skip this many at the front
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u64,

    /// Show each message's properties and whole body
    #[arg(long)]
    full: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Move {
    /// The queue to take from
    source: String,

    /// The queue to add to, in the same vhost
    target: String,

    /// Stop after this many [default: all that are ready now]
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,

    /// Move the parked messages instead of the ready ones
    #[arg(long)]
    parked: bool,

    /// Move only the message with this id, from `browse`. May be repeated
    #[arg(long = "id", value_name = "ID", conflicts_with_all = ["count", "parked"])]
    ids: Vec<String>,
}

#[derive(Args)]
pub(in crate::cli) struct Redrive {
    /// The queue that holds the dead letters or the parked messages
    queue: String,

    /// Stop after this many [default: all that are ready now]
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,

    /// Redrive only the message with this id, from `browse`. May be repeated
    #[arg(long = "id", value_name = "ID", conflicts_with = "count")]
    ids: Vec<String>,
}

impl Run for Browse {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        context.api.require_shardmq("browse")?;
        let queue = queues::named(context, &self.queue);
        if self.delayed {
            return delayed::browse(context, &queue, &self.page);
        }
        let (found, mut request) = (queue.get()?, queue.request.join(["messages"]));
        let mut if_empty = "no ready messages";
        if self.parked {
            queues::require_parking(&queue, &found)?;
            (request, if_empty) = (request.query("parked", true), "no parked messages");
        }
        for (name, value) in [("search", self.search), ("death_queue", self.died_in), ("death_reason", self.reason)] {
            if let Some(value) = value {
                // The first release, which lacks this count, would ignore the condition and show every message.
                ensure!(
                    found["messages_parked"].is_u64(),
                    "{queue} is out of reach, or the broker is too old to search"
                );
                (request, if_empty) = (request.query(name, value).without_timeout(), "no matching messages");
            }
        }
        self.page.show(context, &queue, request, if_empty)
    }
}

impl Run for DeadLetters {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        context.api.require_shardmq("summaries of dead letters")?;
        let queue = queues::named(context, &self.queue);
        queue.get()?;
        let request = queue.request.join(["dead-letters"]).without_timeout();
        let summary = terminal::with_progress(|| "reading".into(), || request.get())
            .with_context(|| format!("cannot sum up the dead letters of {queue}"))?;
        context.print(&summary, || output::table(DEATHS, output::items(&summary["groups"]), "no dead letters"))
    }
}

impl Page {
    /// Prints this page of the messages that `request` lists.
    pub(super) fn show(
        &self,
        context: &Context,
        holder: &Object<'_>,
        request: Request<'_>,
        if_empty: &str,
    ) -> anyhow::Result<()> {
        let is_preview = !self.full && !context.wants_json;
        let mut request = request.query("offset", self.offset).query("count", self.count);
        if is_preview {
            request = request.query("truncate", PREVIEW_BYTES);
        }
        let messages = terminal::with_progress(|| "reading".into(), || request.get())
            .with_context(|| format!("cannot browse {holder}"))?;
        let shown = output::items(&messages);
        if (shown.len() as u64) < self.count && shown.last().is_some_and(|last| number(&last["message_count"]) > 0) {
            let next = self.offset + shown.len() as u64;
            terminal::say(&format!("note: the page has reached its size limit; --offset {next} shows the next"));
        }

        context.print(&messages, || {
            let numbered = output::items(&messages).iter().filter(|message| message.is_object()).zip(self.offset..);
            let rows: Vec<_> = numbered.map(|(message, offset)| row(message, offset, is_preview)).collect();
            if rows.is_empty() && self.offset > 0 {
                return format!("{if_empty} from offset {} on\n", self.offset);
            }
            if is_preview || rows.is_empty() {
                return output::table(PREVIEW, &rows, if_empty);
            }
            rows.iter().map(|row| output::record(DETAILS, row)).collect::<Vec<_>>().join("\n")
        })
    }
}

impl Run for Move {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        queues::named(context, &self.target).get()?;
        if self.parked {
            let source = queues::named(context, &self.source);
            queues::require_parking(&source, &source.get()?)?;
        }
        let destination = format!("to queue {:?}", self.target);
        if !self.ids.is_empty() {
            let body = json!({ "to": self.target, "ids": self.ids });
            return chosen::transfer(context, "move", &self.source, &destination, &body);
        }
        transfer(
            context,
            "move",
            &self.source,
            &destination,
            json!({ "to": self.target, "parked": self.parked }),
            self.count,
        )
    }
}

impl Run for Redrive {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        if !self.ids.is_empty() {
            return chosen::transfer(context, "redrive", &self.queue, "back", &json!({ "ids": self.ids }));
        }
        transfer(context, "redrive", &self.queue, "back", json!({}), self.count)
    }
}

fn row(message: &Json, offset: u64, is_preview: bool) -> Json {
    let encoding = if message["payload_encoding"] == "base64" { "base64:" } else { "" };
    let is_cut = is_preview && message["payload_bytes"].as_u64() > Some(PREVIEW_BYTES);
    let body = [encoding, message["payload"].as_str().unwrap_or_default(), if is_cut { "…" } else { "" }].concat();
    let mut row = message.clone();
    row["offset"] = offset.into();
    row["due"] = output::time(&message["due"]);
    row["body"] = body.into();
    row["reason"] = if message["parked"] == true {
        "parked".into()
    } else {
        message["properties"]["headers"]["x-last-death-reason"].clone()
    };
    row
}

fn transfer(
    context: &Context,
    verb: &str,
    source: &str,
    destination: &str,
    mut body: Json,
    count: Option<NonZeroU64>,
) -> anyhow::Result<()> {
    context.api.require_shardmq(verb)?;
    let source = queues::named(context, source);
    let depth = |queue: Json| {
        let count = |field: &str| number(&queue[field]);
        count("messages").saturating_sub(count("messages_delayed")) + count("messages_parked")
    };
    let depth_at_start = depth(source.get()?);
    let total = count.map_or(depth_at_start, |count| count.get().min(depth_at_start));
    if let Some(count) = count {
        body["count"] = count.get().into();
    }

    // Progress is an estimate, because the source may have publishers and consumers of its own.
    let progress = || match source.get() {
        Ok(queue) => format!("moved about {} of {total}", depth_at_start.saturating_sub(depth(queue)).min(total)),
        Err(_) => "moving".into(),
    };
    let request = source.request.join([verb]).without_timeout();
    let outcome = terminal::with_progress(progress, || request.post(&body))
        .with_context(|| format!("cannot {verb} the messages of {source}"))?;

    context.print(&outcome, || format!("moved {} {destination}\n", queues::messages(&outcome["moved"])))?;
    if outcome["left"] == 0 {
        return Ok(());
    }
    let (left, reasons) = (queues::messages(&outcome["left"]), output::bullets(&outcome["reasons"]));
    Err(Partial(format!("{left} stayed in {source}:{reasons}")).into())
}
