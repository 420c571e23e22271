//! `shardmq restore`

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::Args;

use super::{
    interruption::Interruption,
    manage::{count, with_progress},
};
use crate::{
    server::DataDir,
    store::{BackupContents, CatalogFile, FOLDERS, restore_messages},
};

const BUFFER_SIZE: usize = 256 << 10;
/// A new file system has this folder, and its root may be the data folder.
const LOST_AND_FOUND: &str = "lost+found";

#[derive(Args)]
pub(super) struct Restore {
    /// A file from `shardmq backup`
    file: PathBuf,

    /// The data folder to make, for a single broker. It must be empty or not exist
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

/// The backup file, which is read once to verify it and once to restore it.
struct Input {
    file: File,
    size: u64,
    offset: AtomicU64,
    interruption: Interruption,
}

impl Restore {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let (name, path) = (self.file.display(), &self.data_dir);
        check_empty(path)?;
        let input = Input::open(&self.file).with_context(|| format!("cannot read {name}"))?;
        let contents = input.read_through("verified", |source| Ok(BackupContents::read(source)?));
        let contents = contents.with_context(|| format!("cannot restore {name}"))?;

        let existed = path.exists();
        let folder = DataDir::open_or_create(path)?;
        // A broker may have used the folder meanwhile. Now that it is locked, none can.
        check_empty(path)?;
        let written = write_folder(&input, &contents, &folder);
        if written.is_err() {
            remove_contents(path, existed)
                .with_context(|| format!("cannot clear the unfinished {}", path.display()))?;
        }
        let messages =
            count(written.with_context(|| format!("cannot restore {name} to {}", path.display()))?, "message");
        let queues = count(contents.catalog.vhosts().map(|vhost| vhost.queue_count() as u64).sum(), "queue");
        // The folder is complete, so a closed standard output is no failure.
        let _ = writeln!(io::stdout(), "restored the definitions, {queues} and {messages} to {}", path.display());
        Ok(())
    }
}

/// The catalog comes after the messages. So if this is killed, no broker starts on a part of them.
fn write_folder(input: &Input, contents: &BackupContents, folder: &DataDir) -> anyhow::Result<u64> {
    for name in FOLDERS {
        folder.create_folder(name)?;
    }
    let messages = input.read_through("restored", |source| Ok(restore_messages(source, contents, folder)?))?;
    CatalogFile::create(folder.path(), &contents.catalog)?;
    folder.prepare()?;
    Ok(messages)
}

fn check_empty(path: &Path) -> anyhow::Result<()> {
    let entries = list(path).with_context(|| format!("cannot use {} (--data-dir)", path.display()))?;
    ensure!(
        entries.is_empty(),
        "{} is not empty\nhelp: move it aside, or give a new folder in --data-dir",
        path.display()
    );
    Ok(())
}

fn remove_contents(path: &Path, keeps_folder: bool) -> io::Result<()> {
    for entry in list(path)? {
        if entry.is_dir() {
            fs::remove_dir_all(entry)?;
        } else {
            fs::remove_file(entry)?;
        }
    }
    if keeps_folder { Ok(()) } else { fs::remove_dir(path) }
}

fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| !path.ends_with(LOST_AND_FOUND));
    Ok(paths)
}

impl Input {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        Ok(Self { file, size: metadata.len(), offset: AtomicU64::new(0), interruption: Interruption::watch()? })
    }

    /// Gives `work` the file from its start. `verb` says what happens to the bytes.
    fn read_through<Output>(
        &self,
        verb: &str,
        work: impl FnOnce(BufReader<&Self>) -> anyhow::Result<Output>,
    ) -> anyhow::Result<Output> {
        (&self.file).rewind()?;
        self.offset.store(0, Relaxed);
        let describe = || format!("{verb} {} of {}", ByteSize(self.offset.load(Relaxed)), ByteSize(self.size));
        with_progress(describe, || work(BufReader::with_capacity(BUFFER_SIZE, self)))
    }
}

impl Read for &Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.interruption.check()?;
        let size = (&self.file).read(buffer)?;
        self.offset.fetch_add(size as u64, Relaxed);
        Ok(size)
    }
}
