//! Downloads, deletes, moves or redrives messages by their ids.

use std::{
    fs,
    io::{self, IsTerminal, Read, Write},
    path::PathBuf,
};

use anyhow::{Context as _, ensure};
use clap::Args;
use serde_json::{Value as Json, json};

use super::{
    Partial, Run,
    context::{Context, Object},
    output, queues, terminal,
};

#[derive(Args)]
pub(in crate::cli) struct Download {
    queue: String,

    /// The message's id, from `browse`
    id: String,

    /// Write the body to this file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub(in crate::cli) struct DeleteMessages {
    queue: String,

    /// The messages' ids, from `browse`
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Run for Download {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        ensure!(
            self.output.is_some() || !io::stdout().is_terminal(),
            "a body may hold bytes that control a terminal\nhelp: add --output FILE, or redirect the output"
        );
        let queue = existing(context, &self.queue)?;
        let (request, mut body) = (queue.request.join(["messages", &self.id, "body"]), Vec::new());
        let size = request.download().and_then(|mut reader| Ok(reader.read_to_end(&mut body)?));
        let size = size.with_context(|| format!("cannot download the message from {queue}"))?;
        let Some(path) = self.output else {
            let mut stdout = io::stdout().lock();
            return stdout.write_all(&body).and_then(|()| stdout.flush()).context("cannot write to standard output");
        };
        fs::write(&path, body).with_context(|| format!("cannot write {}", path.display()))?;
        context.done(&format!("wrote {} to {}", output::count(size as u64, "byte"), path.display()))
    }
}

impl Run for DeleteMessages {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let queue = existing(context, &self.queue)?;
        context.confirm(&format!("delete {} from {queue}", output::count(self.ids.len() as u64, "message")))?;
        let outcome = send(&queue, "delete", &json!({ "ids": self.ids }))?;
        report(context, &outcome, &format!("deleted {} from {queue}", queues::messages(&outcome["deleted"])))
    }
}

/// `verb` is `move` or `redrive`, and the `body` has the ids.
pub(super) fn transfer(
    context: &Context,
    verb: &str,
    source: &str,
    destination: &str,
    body: &Json,
) -> anyhow::Result<()> {
    let outcome = send(&existing(context, source)?, verb, body)?;
    report(context, &outcome, &format!("moved {} {destination}", queues::messages(&outcome["moved"])))
}

fn existing<'a>(context: &'a Context, name: &str) -> anyhow::Result<Object<'a>> {
    context.api.require_shardmq("ids of messages")?;
    let queue = queues::named(context, name);
    queue.get()?;
    Ok(queue)
}

fn send(queue: &Object<'_>, verb: &str, body: &Json) -> anyhow::Result<Json> {
    let request = queue.request.join(["messages", verb]).without_timeout();
    terminal::with_progress(|| "working".into(), || request.post(body))
        .with_context(|| format!("cannot {verb} the messages of {queue}"))
}

fn report(context: &Context, outcome: &Json, done: &str) -> anyhow::Result<()> {
    context.print(outcome, || output::escape(done) + "\n")?;
    let line = |skipped: &Json| format!("{}: {}", output::text(&skipped["id"]), output::text(&skipped["reason"]));
    let lines: Vec<_> = output::items(&outcome["skipped"]).iter().map(line).collect();
    if lines.is_empty() {
        return Ok(());
    }
    let count = output::count(lines.len() as u64, "message");
    Err(Partial(format!("skipped {count}:{}", output::bullets(&lines.into()))).into())
}
