//! What every management command uses: the API, the vhost, and helpers for prompts and output.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context as _, anyhow};
use clap::Args;
use serde_json::{Value as Json, json};
use ureq::http::StatusCode;

use super::{
    api::{self, Api, Flags, Request},
    output, terminal,
};

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub(super) struct Options {
    /// The HTTP API: http://user:password@host:port, or https://. With a user alone, the password is asked for or read
    /// from standard input; with neither, the login is guest's
    // The variable's value is hidden because it may hold a password.
    #[arg(long, global = true, env = "SHARDMQ_API_URL", hide_env_values = true)]
    #[arg(default_value = "http://localhost:15672")]
    url: String,

    /// For https, trust the authorities in this PEM file in place of the system's
    #[arg(long, global = true, env = "SHARDMQ_API_CA_FILE", value_name = "PATH")]
    ca_file: Option<PathBuf>,

    /// How long to wait for an answer. Purges, deletions, moves and imports take as long as they need
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = crate::model::parse_duration)]
    timeout: Duration,

    /// Write JSON, with every field
    #[arg(long, global = true)]
    pub(super) json: bool,

    /// Do not ask before a destructive change
    #[arg(long, short, global = true)]
    pub(super) yes: bool,
}

pub(super) struct Context {
    pub(super) api: Api,
    /// The value of `--vhost`, with no default applied.
    pub(super) scope: Option<String>,
    pub(super) wants_json: bool,
    pub(super) timeout: Duration,
    is_confirmed: bool,
}

/// A named object on the broker. It displays as `queue "jobs" in vhost "/"`.
pub(super) struct Object<'a> {
    pub(super) request: Request<'a>,
    description: String,
    /// The command that lists objects of this kind.
    noun: &'static str,
}

impl Context {
    pub(super) fn new(options: Options, scope: Option<String>) -> anyhow::Result<Self> {
        let Options { url, ca_file, timeout, json, yes } = options;
        let flags = Flags { url: "--url or SHARDMQ_API_URL", ca_file: "--ca-file" };
        let api = Api::new(&url, ca_file.as_deref(), flags, timeout)?;
        Ok(Self { api, scope, wants_json: json, timeout, is_confirmed: yes })
    }

    pub(super) fn vhost(&self) -> &str {
        self.scope.as_deref().unwrap_or("/")
    }

    /// Lists the objects in the given vhost, or else in all vhosts. Fails if the vhost does not exist.
    pub(super) fn list(&self, route: &str, fields: Option<&str>) -> anyhow::Result<Vec<Json>> {
        let mut request = self.api.at(route).join(self.scope.as_deref());
        if let Some(fields) = fields {
            request = request.query("columns", fields);
        }
        let rows = request.list();
        let Some(vhost) = &self.scope else { return rows };
        api::none_on_status(&[StatusCode::NOT_FOUND], rows)?
            .ok_or_else(|| self.global("vhost", "vhosts", vhost).missing())
    }

    pub(super) fn global(&self, kind: &str, route: &'static str, name: &str) -> Object<'_> {
        Object { request: self.api.at(route).join([name]), description: format!("{kind} {name:?}"), noun: route }
    }

    pub(super) fn in_vhost(&self, kind: &str, route: &'static str, name: &str) -> Object<'_> {
        Object {
            request: self.api.at(route).join([self.vhost(), name]),
            description: format!("{kind} {name:?} in vhost {:?}", self.vhost()),
            noun: route.trim_start_matches("operator-"),
        }
    }

    /// `action` completes "Really ...?".
    pub(super) fn confirm(&self, action: &str) -> anyhow::Result<()> {
        if self.is_confirmed { Ok(()) } else { terminal::confirm(action) }
    }

    /// Asks for confirmation, then deletes the object. `loss` describes what would be deleted with it.
    pub(super) fn delete(&self, object: &Object, loss: impl FnOnce(&Json) -> String) -> anyhow::Result<()> {
        self.confirm(&format!("delete {object}{}", loss(&object.get()?)))?;
        let request = object.request.clone().without_timeout();
        terminal::with_progress(|| "deleting".into(), || request.delete())
            .with_context(|| format!("cannot delete {object}"))?;
        self.done(&format!("deleted {object}"))
    }

    pub(super) fn print(&self, json: &Json, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        output::write(&if self.wants_json { output::json(json) } else { text() })
    }

    pub(super) fn done(&self, result: &str) -> anyhow::Result<()> {
        self.print(&json!({ "result": result }), || output::escape(result) + "\n")
    }
}

impl Object<'_> {
    pub(super) fn find(&self) -> anyhow::Result<Option<Json>> {
        api::none_on_status(&[StatusCode::NOT_FOUND], self.request.get())
    }

    pub(super) fn get(&self) -> anyhow::Result<Json> {
        // RabbitMQ treats the name `.` as no name, and answers with a list.
        self.find()?.filter(Json::is_object).ok_or_else(|| self.missing())
    }

    /// Returns whether the object was created.
    pub(super) fn put(&self, verb: &str, body: &Json) -> anyhow::Result<bool> {
        let is_new = api::none_on_status(&[StatusCode::NOT_FOUND], self.request.put(body));
        let is_new = is_new.and_then(|it| it.context("there is no such vhost\nhelp: `shardmq vhosts` lists them"));
        is_new.with_context(|| format!("cannot {verb} {self}"))
    }

    fn missing(&self) -> anyhow::Error {
        anyhow!("there is no {self}\nhelp: `shardmq {}` lists what there is", self.noun)
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.description)
    }
}
