//! `shardmq doctor`: whether a broker could run here, and what would hold it back.

mod disk;
mod host;

use std::{
    fmt,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, ensure};
use clap::Args;
use signal_hook::consts::SIGXFSZ;

use super::{io_choice::IoChoice, serve::raise_file_limit};

#[derive(Args)]
pub(super) struct Doctor {
    /// The broker's data folder; it need not exist yet, and may be in use
    #[arg(long, value_name = "DIR", env = "SHARDMQ_DATA_DIR", default_value = "./shardmq-data")]
    data_dir: PathBuf,

    /// The broker's --io setting
    #[arg(long, value_name = "DRIVER", env = "SHARDMQ_IO", default_value = "auto")]
    io: IoChoice,
}

struct Finding {
    subject: &'static str,
    verdict: Verdict,
    fact: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    /// The broker would run, but worse than it could.
    Warning,
    /// The broker would not run.
    Error,
}

impl Doctor {
    pub(super) fn run(self) -> anyhow::Result<()> {
        // `serve` does these two things too, so the checks see the same limits as it would.
        raise_file_limit();
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot watch for signals")?;

        let findings: Vec<_> =
            host::examine(self.io.driver())?.into_iter().chain(disk::examine(&self.data_dir)).collect();
        for finding in &findings {
            writeln!(io::stdout(), "{finding}")?;
        }
        ensure!(findings.iter().all(|finding| finding.verdict != Verdict::Error), "a broker could not run here");
        Ok(())
    }
}

impl Finding {
    fn new(subject: &'static str, fact: impl Into<String>) -> Self {
        Self { subject, verdict: Verdict::Ok, fact: fact.into(), fix: None }
    }

    fn warn_if(self, is_poor: bool, fix: impl Into<String>) -> Self {
        if is_poor { Self { verdict: Verdict::Warning, fix: Some(fix.into()), ..self } } else { self }
    }

    fn fail(self, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Error, fix: Some(fix.into()), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Error => "error",
        };
        write!(formatter, "{verdict:9}{:15}{}", self.subject, self.fact)?;
        if let Some(fix) = &self.fix {
            write!(formatter, "\n{:24}fix: {fix}", "")?;
        }
        Ok(())
    }
}
