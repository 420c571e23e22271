//! The commands that manage a running broker over its HTTP API.

mod address;
mod api;
mod backup;
mod bindings;
mod chosen;
mod clients;
mod cluster;
mod connections;
mod context;
mod definitions;
mod delayed;
mod exchanges;
mod limits;
mod listing;
mod messages;
mod output;
mod policies;
mod preview;
mod queues;
mod rebalance;
mod recover;
mod removal;
mod status;
mod terminal;
mod trace;
mod trace_lines;
mod users;
mod vhosts;

use std::process::ExitCode;

use anyhow::Context as _;
use clap::{Args, Subcommand};
use serde_json::Value as Json;

use self::{
    context::{Context, Options},
    listing::Noun,
};
pub(super) use self::{output::count, terminal::with_progress};

const EXIT_PARTIAL: u8 = 3;

#[derive(Subcommand)]
pub(super) enum Manage {
    /// Show a running broker's version, totals, rates, alarms and shards
    Status(Global<status::Status>),
    /// Show a cluster's nodes; add, remove, drain, resume or recover one
    #[command(after_help = cluster::EXAMPLES)]
    Cluster(Global<cluster::Cluster>),
    /// List queues; declare, delete, purge or browse one; search, move or delete its messages
    #[command(after_help = queues::EXAMPLES)]
    Queues(Scoped<Noun<queues::Verb>>),
    /// List exchanges; declare or delete one; explain a route; manage its delayed messages
    #[command(after_help = exchanges::EXAMPLES)]
    Exchanges(Scoped<Noun<exchanges::Verb>>),
    /// List, add and remove bindings
    #[command(after_help = bindings::EXAMPLES)]
    Bindings(Scoped<Noun<bindings::Verb>>),
    /// List and close clients' connections
    #[command(after_help = connections::EXAMPLES)]
    Connections(Scoped<Noun<connections::Verb>>),
    /// Show what is published and delivered in a vhost, as it happens
    #[command(after_help = trace::EXAMPLES)]
    Trace(Scoped<trace::Trace>),
    /// List users, and set their passwords, tags, permissions and limits
    #[command(after_help = users::EXAMPLES)]
    Users(Global<Noun<users::Verb>>),
    /// List, add, limit and delete virtual hosts
    #[command(after_help = vhosts::EXAMPLES)]
    Vhosts(Global<Noun<vhosts::Verb>>),
    /// List, set and delete policies
    #[command(after_help = policies::EXAMPLES)]
    Policies(Scoped<Noun<policies::Verb>>),
    /// Export or import all but the messages, also straight from RabbitMQ
    #[command(after_help = definitions::EXAMPLES)]
    Definitions(Scoped<definitions::Definitions>),
    /// Save the definitions and the durable messages of a running broker or cluster
    #[command(after_help = backup::EXAMPLES)]
    Backup(Global<backup::Backup>),
}

// A command about the whole broker.
#[derive(Args)]
pub(super) struct Global<C: Args> {
    #[command(flatten)]
    command: C,

    #[command(flatten)]
    options: Options,
}

// A command about things that live in a vhost.
#[derive(Args)]
pub(super) struct Scoped<C: Args> {
    /// The virtual host [default: all for lists and definitions, otherwise /]
    #[arg(long, global = true, value_name = "NAME")]
    vhost: Option<String>,

    #[command(flatten)]
    global: Global<C>,
}

trait Run {
    fn run(self, context: &Context) -> anyhow::Result<()>;
}

/// The broker did only part of what was asked. The text says what it did not do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Partial(String);

impl Manage {
    pub(super) fn run(self) -> ExitCode {
        let result = match self {
            Self::Status(command) => run(command, None),
            Self::Cluster(global) => match global.command.as_recover() {
                Some(recover) => recover.run(&global.options),
                None => run(global, None),
            },
            Self::Queues(Scoped { global, vhost }) => run(global, vhost),
            Self::Exchanges(Scoped { global, vhost }) => run(global, vhost),
            Self::Bindings(Scoped { global, vhost }) => run(global, vhost),
            Self::Connections(Scoped { global, vhost }) => run(global, vhost),
            Self::Trace(Scoped { global, vhost }) => run(global, vhost),
            Self::Backup(command) => run(command, None),
            Self::Users(command) => run(command, None),
            Self::Vhosts(command) => run(command, None),
            Self::Policies(Scoped { global, vhost }) => run(global, vhost),
            Self::Definitions(Scoped { global, vhost }) => run(global, vhost),
        };
        let Err(error) = result else { return ExitCode::SUCCESS };
        let (label, status) = if error.is::<Partial>() { ("warning", EXIT_PARTIAL) } else { ("error", 1) };
        terminal::say(&format!("{label}: {error:#}"));
        status.into()
    }
}

fn run(Global { command, options }: Global<impl Args + Run>, vhost: Option<String>) -> anyhow::Result<()> {
    command.run(&Context::new(options, vhost)?)
}

/// Parses an argument, header or policy key. A value that is valid JSON, such as `10` or `true`, keeps that type.
fn parse_field(text: &str) -> anyhow::Result<(String, Json)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    let Ok(json) = serde_json::from_str(value) else { return Ok((name.into(), value.into())) };
    crate::admin::check_field(name, value)?;
    Ok((name.into(), json))
}

/// Makes a JSON object of parsed fields, and refuses a name that is given twice.
fn table_of(fields: &[(String, Json)]) -> anyhow::Result<Json> {
    let mut table = serde_json::Map::new();
    for (name, value) in fields {
        anyhow::ensure!(table.insert(name.clone(), value.clone()).is_none(), "{name:?} is given twice");
    }
    Ok(table.into())
}
