//! Prompts, passwords and progress. None of it goes to standard output.

use std::{
    io::{self, IsTerminal, Write},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

use super::output::escape;

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) fn say(text: &str) {
    for line in text.lines() {
        write(&(escape(line) + "\n"));
    }
}

pub(super) fn confirm(action: &str) -> anyhow::Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stderr().is_terminal(),
        "this would {action}, and there is no terminal to ask at\nhelp: add --yes to go ahead"
    );
    write(&format!("Really {}? [y/N] ", escape(action)));
    let answer = read_line()?.trim().to_lowercase();
    ensure!(answer == "y" || answer == "yes", "not confirmed; nothing was changed");
    Ok(())
}

/// Prompts without echo, or reads the next line if standard input is not a terminal.
pub(super) fn password(what: &str) -> anyhow::Result<String> {
    let password = if io::stdin().is_terminal() {
        rpassword::prompt_password(format!("Enter the {what}: ")).context("cannot read from the terminal")?
    } else {
        read_line()?
    };
    ensure!(!password.is_empty(), "the {what} is missing\nhelp: type it at a terminal, or pipe it in as one line");
    Ok(password)
}

pub(super) fn new_password(user: &str) -> anyhow::Result<String> {
    let first = password(&format!("new password of {user:?}"))?;
    if io::stdin().is_terminal() {
        ensure!(password("same again")? == first, "the passwords differ; nothing was changed");
    }
    Ok(first)
}

/// While `work` runs, a terminal shows what `describe` says and the time so far. Quick work shows nothing.
pub(in crate::cli) fn with_progress<T>(describe: impl Fn() -> String + Send, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let start = Instant::now();
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut clearing = "";
            while ended.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                clearing = CLEAR_LINE;
                write(&format!("{clearing}{} ({} s)", describe(), start.elapsed().as_secs()));
            }
            write(clearing);
        });
        work()
    })
}

fn read_line() -> anyhow::Result<String> {
    let line = io::stdin().lines().next().transpose().context("cannot read standard input")?.unwrap_or_default();
    Ok(line.trim_start_matches('\u{feff}').into())
}

/// Errors are ignored: there is nowhere to report that standard error is closed, and `eprint!` would panic.
fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
