//! `shardmq bindings`

use anyhow::Context as _;
use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};

use super::{Run, context::Context, exchanges, listing::Listed, output::Column, parse_field, queues, table_of};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq bindings add events jobs 'order.*.paid'
  shardmq bindings add documents pdfs --arg x-match=all --arg format=pdf
  shardmq bindings remove events audit '#' --to-exchange";

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Bind a queue, or another exchange, to an exchange
    Add(Binding),
    /// Remove the binding that has this key and these arguments
    Remove(Binding),
}

#[derive(Args)]
pub(in crate::cli) struct Binding {
    /// The exchange that messages come from
    source: String,

    /// The queue that they go to
    destination: String,

    /// The binding key
    #[arg(default_value = "", hide_default_value = true)]
    key: String,

    /// The destination is an exchange
    #[arg(long)]
    to_exchange: bool,

    /// An argument, such as a header to match. May be repeated
    #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = parse_field)]
    arguments: Vec<(String, Json)>,
}

impl Listed for Verb {
    const NOUN: &str = "bindings";
    const COLUMNS: &[Column] = &[
        ("vhost", "vhost"),
        ("source", "source"),
        ("key", "routing_key"),
        ("to", "destination_type"),
        ("destination", "destination"),
        ("arguments", "arguments"),
    ];

    /// Omits the default exchange's bindings, which only repeat the list of queues.
    fn rows(context: &Context, fields: Option<&str>) -> anyhow::Result<Vec<Json>> {
        Ok(context.list(Self::NOUN, fields)?.into_iter().filter(|binding| binding["source"] != "").collect())
    }
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let (Self::Add(binding) | Self::Remove(binding)) = &self;
        let Binding { source, destination, key, to_exchange, arguments } = binding;
        let (letter, target) = if *to_exchange {
            ("e", exchanges::named(context, destination))
        } else {
            ("q", queues::named(context, destination))
        };
        // The API's 404 would not say which end is missing.
        exchanges::named(context, source).get()?;
        target.get()?;

        let between = context.api.at(Self::NOUN).join([context.vhost(), "e", source, letter, destination]);
        let arguments = table_of(arguments)?;
        let description = format!("binding from exchange {source:?} to {target} with key {key:?}");
        if let Self::Add(_) = self {
            let added = between.post(&json!({ "routing_key": key, "arguments": arguments }));
            added.with_context(|| format!("cannot add the {description}"))?;
            return context.done(&format!("added the {description}"));
        }

        let found = between.list()?.into_iter().find(|it| it["routing_key"] == *key && it["arguments"] == arguments);
        let id = found.as_ref().and_then(|found| found["properties_key"].as_str()).with_context(|| {
            format!("there is no {description} and arguments {arguments}\nhelp: `shardmq bindings` lists what there is")
        })?;
        context.confirm(&format!("remove the {description}"))?;
        between.join([id]).delete().with_context(|| format!("cannot remove the {description}"))?;
        context.done(&format!("removed the {description}"))
    }
}
