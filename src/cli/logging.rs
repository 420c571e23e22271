//! Sends the log to standard error.

use std::io::{self, IsTerminal};

use anyhow::Context;
use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, filter::LevelFilter, layer::SubscriberExt, util::SubscriberInitExt};

use super::log_throttle::Throttle;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    /// One object a line
    Json,
}

pub(super) fn start(format: LogFormat) -> anyhow::Result<()> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env();
    let filter = filter.map_err(|error| anyhow::anyhow!("{error}")).context("RUST_LOG is not a valid filter")?;
    // glommio warns for each shard that cannot lock its file buffers, which shardmq never uses.
    let filter = filter.add_directive("glommio=error".parse().expect("the directive is valid"));
    let wants_every_line = filter.max_level_hint().is_none_or(|level| level >= LevelFilter::DEBUG);
    let throttle = (!wants_every_line).then(Throttle::start).transpose().context("cannot start a thread")?;
    let builder = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        // Internal errors would go to `eprintln!`, which panics once standard error is closed.
        .log_internal_errors(false)
        .with_writer(io::stderr);
    match format {
        LogFormat::Text => builder.with_ansi(io::stderr().is_terminal()).finish().with(throttle).init(),
        LogFormat::Json => builder.json().flatten_event(true).finish().with(throttle).init(),
    }
    Ok(())
}
