//! `shardmq connections`

use anyhow::{Context as _, ensure};
use clap::Subcommand;
use serde_json::Value as Json;
use ureq::http::{HeaderValue, StatusCode};

use super::{
    Partial, Run, api, cluster,
    context::Context,
    listing::Listed,
    output::{self, Column},
    terminal,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq connections --filter shop-app
  shardmq connections close '10.0.0.7:51234 -> 10.0.0.2:5672'
  shardmq connections close --user shop-app --reason 'new password'";

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Close a connection, or all of a user's. Their unacknowledged messages go back to the queues
    Close {
        /// The connection's name or label, as listed
        #[arg(required_unless_present = "user")]
        name: Option<String>,
        /// Close this user's connections
        #[arg(long, conflicts_with = "name")]
        user: Option<String>,
        /// What to tell the client
        #[arg(long, value_name = "TEXT", default_value = "closed by an operator")]
        reason: HeaderValue,
    },
}

impl Listed for Verb {
    const NOUN: &str = "connections";
    const COLUMNS: &[Column] = &[
        ("vhost", "vhost"),
        ("name", "name"),
        ("label", "client_properties.connection_name"),
        ("user", "user"),
        ("state", "state"),
        ("node", "node"),
        ("shard", "shard"),
        ("channels", "channels"),
        ("tls", "ssl"),
        ("client", "client_properties.product"),
    ];

    fn rows(context: &Context, _: Option<&str>) -> anyhow::Result<Vec<Json>> {
        let mut rows = context.api.at(Self::NOUN).list()?;
        rows.retain(|connection| context.scope.as_ref().is_none_or(|vhost| connection["vhost"] == *vhost));
        for connection in &mut rows {
            cluster::hide_unless_clustered(context, connection, &["node"]);
        }
        Ok(rows)
    }
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let Self::Close { name, user, reason } = self;
        let (fields, relation) = match user {
            Some(_) => (&["user"][..], "of user"),
            None => (&["name", "client_properties.connection_name"][..], "named"),
        };
        let wanted = user.or(name).unwrap_or_default();
        let mut chosen = Self::rows(context, None)?;
        let unlisted = unlisted_note(context)?;
        chosen.retain(|connection| fields.iter().any(|field| *output::field(connection, field) == wanted));
        ensure!(
            !chosen.is_empty(),
            "there is no connection {relation} {wanted:?}\nhelp: {}",
            unlisted.as_deref().unwrap_or("`shardmq connections` lists what there is")
        );

        let description = format!("{} {relation} {wanted:?}", output::count(chosen.len() as u64, "connection"));
        context.confirm(&format!("close {description}"))?;
        let close = |name| {
            let closed = context.api.at(Self::NOUN).join([name]).reason(reason.clone()).delete();
            // The connection may have closed by itself meanwhile.
            api::none_on_status(&[StatusCode::NOT_FOUND], closed)
                .map(drop)
                .with_context(|| format!("cannot close {name:?}"))
        };
        let mut names = chosen.iter().filter_map(|connection| connection["name"].as_str());
        terminal::with_progress(|| "closing".into(), || names.try_for_each(close))?;
        context.done(&format!("closed {description}"))?;
        // A connection's own name is unique, unlike a label or a user.
        match unlisted {
            Some(note) if chosen[0]["name"] != wanted => Err(Partial(note).into()),
            _ => Ok(()),
        }
    }
}

/// Names the nodes whose connections the list lacks, if there are any. RabbitMQ does not tell.
fn unlisted_note(context: &Context) -> anyhow::Result<Option<String>> {
    let answer = api::none_on_status(&[StatusCode::NOT_FOUND], context.api.at("availability").get())?;
    let nodes = &answer.unwrap_or_default()["unreachable_nodes"];
    let note = || format!("these nodes do not answer, so any connections there stay open:{}", output::bullets(nodes));
    Ok((!output::items(nodes).is_empty()).then(note))
}
