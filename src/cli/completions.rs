//! `shardmq completions`

use std::io::{self, Write};

use anyhow::Context;
use clap::{Args, Command};
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  source <(shardmq completions bash)
  shardmq completions zsh > \"${fpath[1]}/_shardmq\"
  shardmq completions fish > ~/.config/fish/completions/shardmq.fish";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self, mut command: Command) -> anyhow::Result<()> {
        // The script is buffered, because the generator panics if a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "shardmq", &mut script);
        io::stdout().write_all(&script).context("cannot write to standard output")
    }
}
