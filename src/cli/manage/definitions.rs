//! `shardmq definitions`

use std::{
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;

use super::{
    Partial, Run,
    api::{Api, Flags, Refusal},
    context::Context,
    output::{self, items},
    terminal,
};
use crate::admin::{Outline, decode_text, is_checked_by_rabbitmq, repeated_keys};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq definitions export backup.json
  shardmq definitions import backup.json --dry-run
  shardmq definitions import --from http://admin@rabbit.example.com:15672";

/// The lists in a definitions file, and what one entry of each is called.
const LISTS: [(&str, &str); 8] = [
    ("vhosts", "vhost"),
    ("users", "user"),
    ("permissions", "permission"),
    ("exchanges", "exchange"),
    ("queues", "queue"),
    ("bindings", "binding"),
    ("policies", "policy"),
    ("parameters", "parameter"),
];

#[derive(Args)]
pub(in crate::cli) struct Definitions {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Write out the vhosts, users, permissions, exchanges, queues, bindings and policies
    Export {
        /// The file, which only you may read, as it holds password hashes [default: standard output]
        file: Option<PathBuf>,
    },
    /// Add the definitions of a file or of another broker: all of them, or none if there is a problem
    Import(Import),
}

#[derive(Args)]
struct Import {
    /// An export of shardmq or RabbitMQ; - is standard input
    #[arg(required_unless_present = "from")]
    file: Option<PathBuf>,

    /// Take them from the broker with this HTTP API, written like --url. It is not changed
    #[arg(long, value_name = "URL", conflicts_with = "file")]
    from: Option<String>,

    /// Like --ca-file, for --from
    #[arg(long, value_name = "PATH", conflicts_with = "file")]
    from_ca_file: Option<PathBuf>,

    /// Count what would be new or changed, and report any problems, but change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Run for Definitions {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        match self.verb {
            Verb::Export { file } => {
                let definitions = fetch(&context.api, context)?;
                let text = output::json(&definitions);
                let Some(path) = file.filter(|path| path != "-") else { return output::write(&text) };
                save_privately(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
                // This goes to standard error, because the file may be standard output.
                terminal::say(&format!("exported {} to {}", summarise(&definitions), path.display()));
                Ok(())
            }
            Verb::Import(import) => import.run(context),
        }
    }
}

impl Run for Import {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let (mut definitions, mut left_out) = self.load(context)?;
        // These checks are made here too, because RabbitMQ accepts such files.
        let outline = Outline::read(&definitions.to_string())?;
        outline.check_has_definitions()?;
        if let Some(vhost) = &context.scope {
            outline.check_fits_one_vhost()?;
            context.global("vhost", "vhosts", vhost).get()?;
        }
        left_out.extend(super::limits::skip_quotas_for_rabbitmq(&mut definitions, context)?);
        let mut request = context.api.at("definitions").join(context.scope.as_deref()).without_timeout();
        if self.dry_run {
            // RabbitMQ would ignore the parameter, and import.
            context.api.require_shardmq("--dry-run")?;
            request = request.query("dry_run", true).query("preview", true);
        } else if context.scope.is_none() {
            let existing = context.api.at("users").list()?;
            if !items(&definitions["users"]).iter().all(is_checked_by_rabbitmq) && !context.api.is_shardmq()? {
                left_out.extend(skip_unchecked_users(&mut definitions, &existing));
            }
            confirm_replacing_users(context, &definitions, &existing)?;
        }

        let answer = terminal::with_progress(|| "importing".into(), || request.post(&definitions));
        let report = |answer: &Json, is_accepted: bool| {
            let problems = items(&answer["problems"]);
            let mut not_honoured = items(&answer["not_honoured"]).to_vec();
            not_honoured.extend(left_out.iter().cloned().map(Json::from));
            let mut report =
                json!({ "imported": is_accepted && !self.dry_run, "problems": problems, "not_honoured": not_honoured });
            for field in ["counts", "changed", "vhosts"].into_iter().filter(|field| !answer[field].is_null()) {
                report[field] = answer[field].clone();
            }
            report
        };
        if context.wants_json
            && let Err(error) = &answer
            && let Some(Refusal { body, .. }) = error.downcast_ref()
        {
            output::write(&output::json(&report(body, false)))?;
        }
        let answer = answer.context("cannot import the definitions")?;

        let report = report(&answer, true);
        let (verb, omission) = if self.dry_run { ("would import", "would be") } else { ("imported", "were") };
        let is_whole = items(&report["not_honoured"]).is_empty();
        let exception = if is_whole { "" } else { ", less those left out" };
        context.print(&report, || format!("{verb} {}{exception}\n{}", summarise(&definitions), preview(&report)))?;
        let named = output::bullets(&report["not_honoured"]);
        ensure!(is_whole, Partial(format!("these {omission} left out, or have no effect:{named}")));
        Ok(())
    }
}

impl Import {
    /// Returns the definitions, and a description of anything that was lost in parsing them.
    fn load(&self, context: &Context) -> anyhow::Result<(Json, Vec<String>)> {
        let Some(path) = &self.file else {
            let flags = Flags { url: "--from", ca_file: "--from-ca-file" };
            let url = self.from.as_deref().unwrap_or_default();
            let source = Api::new(url, self.from_ca_file.as_deref(), flags, context.timeout)?;
            return Ok((fetch(&source, context)?, Vec::new()));
        };
        // The usual error would repeat the URL, with its password.
        ensure!(!path.to_string_lossy().contains("://"), "that is a URL, not a file\nhelp: put --from before it");
        read(path).with_context(|| format!("cannot read {}", path.display()))
    }
}

fn fetch(api: &Api, context: &Context) -> anyhow::Result<Json> {
    let request = api.at("definitions").join(context.scope.as_deref());
    let definitions = terminal::with_progress(|| "exporting".into(), || request.get());
    definitions.with_context(|| match &context.scope {
        Some(vhost) => format!("cannot export the definitions of vhost {vhost:?}"),
        None => "cannot export the definitions".into(),
    })
}

fn read(path: &Path) -> anyhow::Result<(Json, Vec<String>)> {
    let mut bytes = Vec::new();
    if path == "-" {
        io::stdin().read_to_end(&mut bytes)?;
    } else {
        fs::File::open(path)?.read_to_end(&mut bytes)?;
    }
    let text = decode_text(&bytes)?;
    let definitions: Json = serde_json::from_str(&text).context("it is not valid JSON")?;
    ensure!(definitions.is_object(), "it is not a JSON object");
    Ok((definitions, repeated_keys(&text)?))
}

/// Writes a new file with mode 0600 and renames it into place, so that an earlier export is never left half
/// overwritten, and its wider permissions are not inherited.
fn save_privately(path: &Path, text: &str) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        // A pipe or a device must not be replaced.
        return fs::write(path, text);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

/// Removes the users whose hash RabbitMQ cannot check, since it would replace a working password with that hash. The
/// permissions of such a user go too if RabbitMQ lacks the user, or the import would stop halfway. Returns a
/// description of each removal.
fn skip_unchecked_users(definitions: &mut Json, existing: &[Json]) -> Vec<String> {
    let Some(users) = definitions["users"].as_array_mut() else { return Vec::new() };
    let skipped: Vec<_> = users.extract_if(.., |user| !is_checked_by_rabbitmq(user)).collect();
    let mut left_out = Vec::new();
    for name in skipped.iter().map(|user| &user["name"]) {
        let cause = format!("user '{}', whose password RabbitMQ cannot check", output::text(name));
        if existing.iter().any(|user| user["name"] == *name) {
            left_out.push(format!("{cause}: it keeps the password, tags and limits that it has there"));
            continue;
        }
        for list in ["permissions", "topic_permissions"] {
            if let Some(Json::Array(entries)) = definitions.get_mut(list) {
                entries.retain(|entry| entry["user"] != *name);
            }
        }
        left_out.push(format!("{cause}, and its permissions: add the user there, and import again"));
    }
    left_out
}

/// An import deletes nothing, but it can lock people out.
fn confirm_replacing_users(context: &Context, definitions: &Json, existing: &[Json]) -> anyhow::Result<()> {
    let names = items(&definitions["users"]).iter().map(|user| &user["name"]);
    let replaced: Vec<_> = names.filter(|name| existing.iter().any(|user| user["name"] == **name)).collect();
    if replaced.is_empty() {
        return Ok(());
    }
    let users = output::count(replaced.len() as u64, "existing user");
    context.confirm(&format!("replace the password and tags of {users} ({})", output::text(&json!(replaced))))
}

/// Formats the counts of a dry run. It is empty for a real import, and for a broker of the first release.
fn preview(report: &Json) -> String {
    let Some(counts) = report["counts"].as_object() else { return String::new() };
    let mut rows = Vec::new();
    for (list, counts) in counts {
        let mut row = counts.clone();
        row["list"] = json!(list);
        rows.push(row);
    }
    let columns = ["list", "new", "changed", "same", "ignored"].map(|name| (name, name));
    let table = output::table(&columns, &rows, "the lists are empty");
    match items(&report["changed"]) {
        [] => table,
        _ => format!("{table}these would change:{}\n", output::bullets(&report["changed"])),
    }
}

fn summarise(definitions: &Json) -> String {
    let counts = LISTS.iter().filter_map(|(list, entry)| match items(&definitions[list]).len() {
        0 => None,
        1 => Some(format!("1 {entry}")),
        number => Some(format!("{number} {list}")),
    });
    counts.reduce(|all, next| format!("{all}, {next}")).unwrap_or_else(|| "the definitions".into())
}
