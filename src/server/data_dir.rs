//! The real data folder: private to its user, and locked against a second broker.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use shardmq_shards::Placement;

use crate::{
    catalog::Catalog,
    store::{CATALOG, CLUSTER, CatalogFile, Disk, DiskFile, FOLDERS, FORMAT_VERSION, StoreError},
};

/// Read before anything is touched, so that a folder of a newer release stays as it is.
const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "shardmq data format ";

pub struct DataDir {
    path: PathBuf,
    /// The folder itself. The kernel drops the lock however the process ends.
    _lock: File,
}

impl DataDir {
    pub fn open_or_create(path: &Path) -> anyhow::Result<Self> {
        let describe = || format!("cannot set up the data folder {} (--data-dir)", path.display());
        create_private_folder(path).with_context(describe)?;
        let folder = Self::lock(path)?;
        let format = folder.check_format()?;
        if format.is_none() {
            // Before the format, so that a folder with a format and no catalog is known to have lost it.
            if !folder.has_catalog()? {
                CatalogFile::create(path, &Catalog::new(Placement::new(1))).map_err(|error| folder.explain(error))?;
            }
        } else if !folder.has_catalog()? && !path.join(CLUSTER).is_dir() {
            return Err(folder.explain(StoreError::CatalogDamaged("it is missing".into())));
        }
        // Each version can hold all that the one before could, so an upgrade only changes the number.
        if format != Some(FORMAT_VERSION) {
            folder.write_format().with_context(describe)?;
        }
        FOLDERS.into_iter().try_for_each(|name| folder.create_folder(name)).with_context(describe)?;
        Ok(folder)
    }

    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let folder = Self::lock(path)?;
        if folder.check_format()?.is_none() {
            bail!("{} is not a shardmq data folder: it has no file `{FORMAT_FILE}`", path.display());
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_catalog(&self) -> anyhow::Result<bool> {
        let path = self.path.join(CATALOG);
        path.try_exists().with_context(|| format!("cannot look for {}", path.display()))
    }

    pub fn create_folder(&self, name: &str) -> io::Result<()> {
        create_private_folder(&self.path.join(name))
    }

    pub fn free_space(&self) -> io::Result<u64> {
        let usage = rustix::fs::statvfs(&self.path)?;
        Ok(usage.f_bavail.saturating_mul(usage.f_frsize))
    }

    /// Adds where the error is, and what to do about it.
    pub fn explain(&self, error: StoreError) -> anyhow::Error {
        let folder = self.path.display();
        match error.is_damage() {
            true if self.path.join(CLUSTER).is_dir() => anyhow!(
                "in {folder}: {error}\n\
                 help: `shardmq check {folder}` lists the damage, and with --repair keeps all that is intact. Never \
                 restore one node of a cluster from a backup"
            ),
            true => anyhow!(
                "in {folder}: {error}\n\
                 help: `shardmq check {folder}` lists the damage. Restore a backup, or add --repair to keep all \
                 that is intact"
            ),
            false => anyhow!("in {folder}: {error}"),
        }
    }

    fn lock(path: &Path) -> anyhow::Result<Self> {
        let lock = File::open(path).with_context(|| format!("cannot open the data folder {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {} is locked: it is in use by another shardmq\n\
                 help: stop that one, or give this one its own --data-dir",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Gives the version, if the folder has one yet.
    fn check_format(&self) -> anyhow::Result<Option<u32>> {
        let path = self.path.join(FORMAT_FILE);
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        match text.trim().strip_prefix(FORMAT_PREFIX).and_then(|version| version.parse().ok()) {
            Some(version @ ..=FORMAT_VERSION) => Ok(Some(version)),
            Some(version) => Err(self.explain(StoreError::NewerFormat { path: FORMAT_FILE.into(), version })),
            None => bail!(
                "{} names no format version\nhelp: if this is a shardmq data folder, remove that file; every other \
                 file has its version too",
                path.display()
            ),
        }
    }

    fn write_format(&self) -> io::Result<()> {
        let unfinished = format!("{FORMAT_FILE}.unfinished");
        let file = self.create(&unfinished)?;
        file.write_all_at(format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n").as_bytes(), 0)?;
        file.sync()?;
        self.rename(&unfinished, FORMAT_FILE)?;
        // The folder's own name must last too. Its parent may be closed to this user, who then did not make it.
        match self.sync_folder("..") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            synced => synced,
        }
    }
}

fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Disk for DataDir {
    fn create(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        Ok(Box::new(options.write(true).create(true).truncate(true).mode(0o600).open(self.path.join(path))?))
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(OpenOptions::new().read(true).write(true).open(self.path.join(path))?))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(self.path.join(folder))? {
            paths.extend(Path::new(folder).join(entry?.file_name()).into_os_string().into_string());
        }
        paths.sort_unstable();
        Ok(paths)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn link(&self, existing: &str, new: &str) -> io::Result<()> {
        fs::hard_link(self.path.join(existing), self.path.join(new))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        File::open(self.path.join(folder))?.sync_all()
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        FileExt::read_exact_at(self, buffer, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        FileExt::write_all_at(self, bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
