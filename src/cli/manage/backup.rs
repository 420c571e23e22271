//! `shardmq backup`

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{
    Run,
    context::Context,
    output::{count, escape},
    terminal,
};
use crate::{
    cli::interruption::Interruption,
    store::{BackupError, BackupReader, Section},
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq backup monday.backup --url https://admin@mq.example.com:15671
  shardmq restore monday.backup --data-dir shardmq-data";

const BUFFER_SIZE: usize = 256 << 10;
const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// The broker sends something every second, so a shorter `--timeout` would end a healthy backup.
const SILENCE_MIN: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(in crate::cli) struct Backup {
    /// The file, which only you may read. An earlier one is replaced only by a complete backup
    file: PathBuf,
}

#[derive(Default)]
struct Progress {
    bytes: AtomicU64,
    messages: AtomicU64,
    expected: AtomicU64,
}

/// Copies all that is read to a file.
struct Tee<Source> {
    source: Source,
    file: File,
    progress: Arc<Progress>,
}

impl Run for Backup {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let progress = Arc::new(Progress::default());
        let name = self.file.display().to_string();
        let queues =
            save(&self.file, context, &progress).with_context(|| format!("no backup was written to {name}"))?;
        let (messages, bytes) = (progress.messages.load(Relaxed), progress.bytes.load(Relaxed));
        context.print(&json!({ "file": name, "queues": queues, "messages": messages, "bytes": bytes }), || {
            let (queues, messages) = (count(queues, "queue"), count(messages, "message"));
            format!("backed up the definitions, {queues} and {messages} to {} ({})\n", escape(&name), ByteSize(bytes))
        })
    }
}

/// Returns the number of queues. The file gets its name only once it is verified and synced.
fn save(path: &Path, context: &Context, progress: &Arc<Progress>) -> anyhow::Result<u64> {
    ensure!(fs::metadata(path).map_or(true, |existing| existing.is_file()), "it exists, and is not a regular file");
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    context.api.require_shardmq("backups")?;
    let body = context.api.at("backup").download()?;

    let interruption = Interruption::watch()?;
    let unfinished = NamedTempFile::with_prefix_in(".shardmq-backup-", folder)?;
    let tee = Tee { source: body, file: unfinished.as_file().try_clone()?, progress: progress.clone() };
    let (sender, outcome) = mpsc::channel();
    // A read of the socket has no timeout, so this thread stays free to notice a signal or a silent broker.
    thread::spawn(move || sender.send(download(tee)));
    let queues = terminal::with_progress(
        || progress.describe(),
        || await_download(&outcome, progress, &interruption, context.timeout.max(SILENCE_MIN)),
    )?;

    unfinished.as_file().sync_all()?;
    interruption.check()?;
    unfinished.persist(&path)?;
    File::open(folder)?.sync_all()?;
    Ok(queues)
}

fn download(tee: Tee<impl Read>) -> Result<u64, BackupError> {
    let progress = tee.progress.clone();
    let mut reader = BackupReader::new(BufReader::with_capacity(BUFFER_SIZE, tee))?;
    loop {
        match reader.next_section()? {
            Section::Progress { expected } => progress.expected.store(expected, Relaxed),
            Section::Messages { count, .. } if !reader.is_at_keys() => _ = progress.messages.fetch_add(count, Relaxed),
            Section::End { queues, .. } => return Ok(queues),
            _ => {}
        }
    }
}

fn await_download(
    outcome: &Receiver<Result<u64, BackupError>>,
    progress: &Progress,
    interruption: &Interruption,
    silence_max: Duration,
) -> anyhow::Result<u64> {
    let (mut received, mut silence) = (0, Duration::ZERO);
    loop {
        match outcome.recv_timeout(CHECK_PERIOD) {
            Ok(result) => return Ok(result?),
            Err(RecvTimeoutError::Disconnected) => return Err(anyhow!("the download has stopped")),
            Err(RecvTimeoutError::Timeout) => interruption.check()?,
        }
        let bytes = progress.bytes.load(Relaxed);
        // Checks are counted instead of time, so that it does no harm to suspend this process.
        silence = if bytes == received { silence + CHECK_PERIOD } else { Duration::ZERO };
        received = bytes;
        if silence >= silence_max {
            bail!("nothing has arrived for {} s\nhelp: --timeout allows it more time", silence.as_secs());
        }
    }
}

impl Progress {
    fn describe(&self) -> String {
        let messages = self.messages.load(Relaxed);
        let expected = count(self.expected.load(Relaxed).max(messages), "message");
        format!("backed up {messages} of about {expected}, {}", ByteSize(self.bytes.load(Relaxed)))
    }
}

impl<Source: Read> Read for Tee<Source> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let explain = |what: &str, error: io::Error| io::Error::new(error.kind(), format!("{what}: {error}"));
        let size = self.source.read(buffer).map_err(|error| explain("the connection to the broker was lost", error))?;
        self.file.write_all(&buffer[..size]).map_err(|error| explain("cannot write it", error))?;
        self.progress.bytes.fetch_add(size as u64, Relaxed);
        Ok(size)
    }
}
