//! `shardmq vhosts`

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::{Run, context::Context, listing::Listed, output::Column, queues};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq vhosts add shop --description 'Orders and payments'
  shardmq vhosts limits shop --max-connections 200 --max-queues none";

const PROTECTION: [&str; 2] = ["deletion", "protection"];

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Create a vhost, or change these settings of one
    Add {
        vhost: String,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        /// The type of a queue that is declared without one: classic or quorum
        #[arg(long, value_name = "TYPE")]
        default_queue_type: Option<String>,
    },
    /// Delete a vhost and everything in it
    Delete { vhost: String },
    /// Refuse to delete a vhost, until `unprotect`
    Protect { vhost: String },
    /// Allow a vhost to be deleted again
    Unprotect { vhost: String },
    /// Show a vhost's limits, after changing those that are given
    Limits {
        vhost: String,
        /// The most connections that it may have, or `none`
        #[arg(long, value_name = "N", value_parser = parse_limit)]
        max_connections: Option<Limit>,
        /// The most queues that it may have, or `none`
        #[arg(long, value_name = "N", value_parser = parse_limit)]
        max_queues: Option<Limit>,
    },
}

#[derive(Clone)]
pub(in crate::cli) enum Limit {
    Lifted,
    AtMost(u32),
}

impl Listed for Verb {
    const NOUN: &str = "vhosts";
    const COLUMNS: &[Column] = &[
        ("name", "name"),
        ("queue-type", "default_queue_type"),
        ("ready", "messages_ready"),
        ("unacked", "messages_unacknowledged"),
        ("delayed", "messages_delayed"),
        ("protected", "protected_from_deletion"),
        ("tags", "tags"),
        ("description", "description"),
    ];
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let named = |name: &str| context.global("vhost", Self::NOUN, name);
        match self {
            Self::Add { vhost, description, default_queue_type } => {
                let vhost = named(&vhost);
                // The API resets any setting that is omitted.
                let old = vhost.find()?.unwrap_or_default();
                let given = [("description", description), ("default_queue_type", default_queue_type), ("tags", None)];
                let settings = given.map(|(name, new)| (name, new.map_or_else(|| old[name].clone(), Json::from)));
                let is_new = vhost.put("add", &settings.into_iter().filter(|(_, value)| !value.is_null()).collect())?;
                context.done(&format!("{} {vhost}", if is_new { "added" } else { "updated" }))
            }
            Self::Delete { vhost } => {
                let vhost = named(&vhost);
                ensure!(
                    vhost.get()?["protected_from_deletion"] != true,
                    "{vhost} is protected from deletion\nhelp: `shardmq vhosts unprotect` lifts that"
                );
                context.delete(&vhost, |found| format!(" with {} and all else in it", queues::all_messages(found)))
            }
            Self::Protect { vhost } => {
                let vhost = named(&vhost);
                vhost.get()?;
                vhost.request.join(PROTECTION).post(&json!({})).with_context(|| format!("cannot protect {vhost}"))?;
                context.done(&format!("{vhost} is now protected from deletion"))
            }
            Self::Unprotect { vhost } => {
                let vhost = named(&vhost);
                vhost.get()?;
                vhost.request.join(PROTECTION).delete().with_context(|| format!("cannot unprotect {vhost}"))?;
                context.done(&format!("{vhost} can now be deleted"))
            }
            Self::Limits { vhost, max_connections, max_queues } => {
                named(&vhost).get()?;
                let limits = context.api.at("vhost-limits").join([vhost.as_str()]);
                for (name, limit) in [("max-connections", max_connections), ("max-queues", max_queues)] {
                    let changed = match limit {
                        Some(Limit::AtMost(value)) => limits.join([name]).put(&json!({ "value": value })).map(drop),
                        Some(Limit::Lifted) => limits.join([name]).delete(),
                        None => Ok(()),
                    };
                    changed.with_context(|| format!("cannot set {name}"))?;
                }
                let now = limits.get()?;
                let limit = |name| now[0]["value"][name].as_u64();
                let shown = json!({ "max-connections": limit("max-connections"), "max-queues": limit("max-queues") });
                context.print(&shown, || {
                    let text = |name| limit(name).map_or_else(|| "none".into(), |value| value.to_string());
                    ["max-connections", "max-queues"].map(|name| format!("{name:17}{}\n", text(name))).concat()
                })
            }
        }
    }
}

fn parse_limit(text: &str) -> Result<Limit, &'static str> {
    match text {
        "none" => Ok(Limit::Lifted),
        number => number.parse().map(Limit::AtMost).map_err(|_| "give a whole number, or `none`"),
    }
}
