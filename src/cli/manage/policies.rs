//! `shardmq policies`

use anyhow::Context as _;
use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};

use super::{
    Run,
    context::{Context, Object},
    listing::Listed,
    output::{self, Column},
    parse_field, preview, table_of, terminal,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq policies set retention '^logs\\.' message-ttl=3600000 dead-letter-exchange=expired
  shardmq policies set hard-cap '.*' max-length=1000000 --operator";

const OPERATOR_ROUTE: &str = "operator-policies";

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Create or replace a policy. It applies at once
    Set {
        #[command(flatten)]
        policy: Policy,
        /// A regular expression for the names that it applies to
        pattern: String,
        /// What it sets, such as max-length=1000
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_field)]
        definition: Vec<(String, Json)>,
        /// What it applies to [default: all, or queues with --operator]
        #[arg(long, value_name = "KIND")]
        #[arg(value_parser = ["all", "queues", "classic_queues", "quorum_queues", "exchanges"])]
        apply_to: Option<String>,
        /// Of the policies that match, only the one with the highest applies
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
        priority: i32,
        /// Change nothing, and show what it would apply to and how many messages it would remove
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete a policy
    Delete(Policy),
}

#[derive(Args)]
pub(in crate::cli) struct Policy {
    name: String,

    /// An operator policy, whose limits cap those of arguments and of other policies
    #[arg(long)]
    operator: bool,
}

impl Listed for Verb {
    const NOUN: &str = "policies";
    const COLUMNS: &[Column] = &[
        ("vhost", "vhost"),
        ("name", "name"),
        ("operator", "operator"),
        ("pattern", "pattern"),
        ("apply-to", "apply-to"),
        ("priority", "priority"),
        ("definition", "definition"),
        ("warnings", "warnings"),
    ];

    fn rows(context: &Context, _: Option<&str>) -> anyhow::Result<Vec<Json>> {
        let mut rows = Vec::new();
        for route in [Self::NOUN, OPERATOR_ROUTE] {
            for mut policy in context.list(route, None)?.into_iter().filter(Json::is_object) {
                policy["operator"] = json!(route == OPERATOR_ROUTE);
                rows.push(policy);
            }
        }
        Ok(rows)
    }
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Set { policy, pattern, definition, apply_to, priority, dry_run } => {
                let body = json!({
                    "pattern": pattern,
                    "definition": table_of(&definition)?,
                    "apply-to": apply_to.as_deref().unwrap_or(if policy.operator { "queues" } else { "all" }),
                    "priority": priority,
                });
                let policy = policy.object(context);
                if dry_run {
                    context.api.require_shardmq("--dry-run")?;
                    let effects = policy.request.join(["preview"]).post(&body);
                    let effects = effects.with_context(|| format!("cannot set {policy}"))?;
                    return context.print(&effects, || preview::policy(&effects));
                }
                let is_new = policy.put("set", &body)?;
                for warning in output::items(&policy.get()?["warnings"]) {
                    terminal::say(&format!("warning: {}", output::text(warning)));
                }
                context.done(&format!("{} {policy}", if is_new { "added" } else { "replaced" }))
            }
            Self::Delete(policy) => context.delete(&policy.object(context), |_| String::new()),
        }
    }
}

impl Policy {
    fn object<'a>(&self, context: &'a Context) -> Object<'a> {
        let (kind, route) = if self.operator { ("operator policy", OPERATOR_ROUTE) } else { ("policy", Verb::NOUN) };
        context.in_vhost(kind, route, &self.name)
    }
}
