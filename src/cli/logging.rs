//! Sends the log to standard error.

use std::io::{self, IsTerminal};

use anyhow::Context;
use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    /// One object a line
    Json,
}

pub(super) fn start(format: LogFormat) -> anyhow::Result<()> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env();
    let builder = tracing_subscriber::fmt()
        .with_env_filter(filter.map_err(|error| anyhow::anyhow!("{error}")).context("RUST_LOG is not a valid filter")?)
        .with_target(false)
        // Its fallback is `eprintln!`, which panics when nobody reads the log any more.
        .log_internal_errors(false)
        .with_writer(io::stderr);
    match format {
        LogFormat::Text => builder.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => builder.json().flatten_event(true).init(),
    }
    Ok(())
}
