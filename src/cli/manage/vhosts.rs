//! `shardmq vhosts`

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::{Run, context::Context, limits::VhostLimits, listing::Listed, output::Column, queues};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq vhosts add shop --description 'Orders and payments'
  shardmq vhosts limits shop --max-connections 200 --max-queues none
  shardmq vhosts limits shop --max-publish-rate 5000 --max-message-bytes 10GiB";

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
    /// Copy a vhost's publishes and deliveries to its exchange amq.rabbitmq.trace, or stop that
    Tracing {
        vhost: String,
        #[arg(value_parser = ["on", "off"])]
        state: String,
    },
    /// Show a vhost's limits, after changing those that are given
    Limits(VhostLimits),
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
        ("tracing", "tracing"),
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
            Self::Tracing { vhost, state } => {
                context.api.require_shardmq("this command")?;
                let vhost = named(&vhost);
                vhost.get()?;
                let switch = vhost.request.join(["tracing"]);
                let changed = if state == "on" { switch.put(&json!({})).map(drop) } else { switch.delete() };
                changed.with_context(|| format!("cannot turn tracing {state} in {vhost}"))?;
                context.done(&format!("tracing is {state} in {vhost}"))
            }
            Self::Limits(limits) => limits.run(context),
        }
    }
}
