//! `shardmq exchanges`

use anyhow::Context as _;
use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::{
    Run, clients,
    context::{Context, Object},
    delayed,
    listing::Listed,
    messages::Page,
    output::{self, Column, items, text},
    parse_field, preview, table_of, terminal,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq exchanges declare events --type topic
  shardmq exchanges declare later --type x-delayed-message --arg x-delayed-type=direct
  shardmq exchanges explain events order.eu.paid
  shardmq exchanges explain documents -H format=pdf -H version=2";

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Create an exchange, durable unless --transient
    Declare {
        exchange: String,
        /// direct, fanout, topic, headers, x-consistent-hash, x-local-random or x-delayed-message
        #[arg(long = "type", value_name = "TYPE", default_value = "direct")]
        kind: String,
        /// Let a restart of the broker drop the exchange
        #[arg(long)]
        transient: bool,
        /// Delete the exchange when its last binding goes
        #[arg(long)]
        auto_delete: bool,
        /// Take messages only from other exchanges
        #[arg(long)]
        internal: bool,
        /// Set an argument, such as alternate-exchange=unrouted. May be repeated
        #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = parse_field)]
        arguments: Vec<(String, Json)>,
    },
    /// Delete an exchange, its bindings and any delayed messages that it holds
    Delete {
        exchange: String,
        /// Fail if anything is bound to it
        #[arg(long)]
        if_unused: bool,
    },
    /// Show the messages that a delayed exchange holds, in the order in which they are due
    Browse {
        exchange: String,
        #[command(flatten)]
        page: Page,
    },
    /// Route a delayed message now
    Deliver {
        exchange: String,
        /// The message's handle, from `browse`
        handle: String,
    },
    /// Drop a delayed message
    Cancel {
        exchange: String,
        /// The message's handle, from `browse`
        handle: String,
    },
    /// Show the last few routing keys that reached no queue, and who sent them
    Unroutable { exchange: String },
    /// Show which bindings and queues a message would reach, without publishing it
    Explain {
        exchange: String,
        /// The message's routing key
        #[arg(default_value = "", hide_default_value = true)]
        key: String,
        /// Give the message a header: n=2 is a number, and n='"2"' is text. May be repeated
        #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_field)]
        headers: Vec<(String, Json)>,
    },
}

impl Listed for Verb {
    const NOUN: &str = "exchanges";
    const COLUMNS: &[Column] = &[
        ("vhost", "vhost"),
        ("name", "name"),
        ("type", "type"),
        ("durable", "durable"),
        ("internal", "internal"),
        ("in/s", "message_stats.publish_in_details.rate"),
        ("delayed", "messages_delayed"),
        ("policy", "policy"),
        ("arguments", "arguments"),
    ];
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Declare { exchange, kind, transient, auto_delete, internal, arguments } => {
                let exchange = named(context, &exchange);
                let body = json!({
                    "type": kind,
                    "durable": !transient,
                    "auto_delete": auto_delete,
                    "internal": internal,
                    "arguments": table_of(&arguments)?,
                });
                let is_new = exchange.put("declare", &body)?;
                context.done(&if is_new {
                    format!("declared {exchange}")
                } else {
                    format!("{exchange} already exists")
                })
            }
            Self::Delete { exchange, if_unused } => {
                let mut exchange = named(context, &exchange);
                // RabbitMQ and older nodes lack this route, and the deletion reports any other failure.
                let removal = exchange.request.join(["removal"]).get().unwrap_or_default();
                for warning in preview::exchange_warnings(&removal) {
                    terminal::say(&warning);
                }
                let bindings =
                    removal["bindings"].as_u64().map_or("bindings".into(), |it| output::count(it, "binding"));
                exchange.request = exchange.request.query("if-unused", if_unused);
                context.delete(&exchange, |shown| match shown["messages_delayed"].as_u64() {
                    Some(held @ 1..) => format!(" with its {bindings} and {}", output::count(held, "delayed message")),
                    _ => format!(" with its {bindings}"),
                })
            }
            Self::Browse { exchange, page } => delayed::browse(context, &named(context, &exchange), &page),
            Self::Deliver { exchange, handle } => delayed::deliver(context, &named(context, &exchange), &handle),
            Self::Cancel { exchange, handle } => delayed::cancel(context, &named(context, &exchange), &handle),
            Self::Unroutable { exchange } => clients::show_unroutable(context, &named(context, &exchange)),
            Self::Explain { exchange, key, headers } => {
                context.api.require_shardmq("explain")?;
                let exchange = named(context, &exchange);
                exchange.get()?;
                let message = json!({ "routing_key": key, "headers": table_of(&headers)? });
                let route = exchange.request.join(["explain"]).post(&message);
                let route = route.with_context(|| format!("cannot explain the route from {exchange}"))?;
                context.print(&route, || describe(&route))
            }
        }
    }
}

pub(super) fn named<'a>(context: &'a Context, name: &str) -> Object<'a> {
    context.in_vhost("exchange", Verb::NOUN, if name.is_empty() { "amq.default" } else { name })
}

fn describe(route: &Json) -> String {
    let mut lines = Vec::new();
    for step in items(&route["steps"]) {
        let matching = items(&step["bindings"]);
        let all = output::count(matching.len() as u64 + step["unmatched"].as_u64().unwrap_or_default(), "binding");
        let (name, kind) = (text(&step["exchange"]), text(&step["type"]));
        lines.push(format!("exchange {name} ({kind}): {} of {all} matched", matching.len()));
        if let Some(delay) = step["delay"].as_u64() {
            lines.push(format!("  it holds the message for {delay} ms, and routes it by the bindings of that time"));
        }
        if step["picks_at_random"] == true {
            lines.push("  it picks one of them at random".into());
        }
        lines.extend(matching.iter().map(|binding| format!("  {}", describe_binding(binding))));
        let missed = items(&step["missed"]);
        lines.extend(missed.iter().map(|it| format!("  missed {}: {}", describe_binding(it), text(&it["reason"]))));
        if let rest @ 1.. = output::number(&step["unmatched"]).saturating_sub(missed.len() as u64) {
            lines.push(format!("  missed {rest} more"));
        }
        if step["alternate_exchange"].is_string() {
            lines.push(format!("  its alternate exchange {} takes over", text(&step["alternate_exchange"])));
        }
    }
    let one_of = items(&route["one_of"]);
    match items(&route["queues"]).len() {
        0 if route["refused"].is_string() => lines.push(format!("a publish is refused: {}", text(&route["refused"]))),
        0 if one_of.is_empty() => lines.push("reaches no queue".into()),
        0 => {}
        number => lines.push(format!("reaches {}: {}", output::count(number as u64, "queue"), text(&route["queues"]))),
    }
    lines.extend(one_of.iter().map(|queues| format!("reaches one of these at random: {}", text(queues))));
    if route["not_permitted"].is_string() {
        lines.push(format!("you may not publish it: {}", text(&route["not_permitted"])));
    }
    lines.join("\n") + "\n"
}

fn describe_binding(binding: &Json) -> String {
    let has_arguments = binding["arguments"].as_object().is_some_and(|arguments| !arguments.is_empty());
    let rule = text(&binding[if has_arguments { "arguments" } else { "routing_key" }]);
    format!("{rule} -> {} {}", text(&binding["destination_type"]), text(&binding["destination"]))
}
