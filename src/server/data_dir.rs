//! The real data folder: private to its user, and locked against a second broker.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, anyhow, bail};
use rustix::{
    fs::{Access, AtFlags, CWD, FallocateFlags},
    io::Errno,
};
use shardmq_shards::Placement;

use super::disk_activity::{DiskActivity, TrackedFile};
use crate::{
    catalog::Catalog,
    store::{
        self, CATALOG, CLUSTER, CatalogFile, Disk, DiskFile, FOLDERS, FORMAT_VERSION, Manifest, Reserve, ReserveSize,
        StoreError,
    },
};

/// This file is read before anything is changed, so that a folder of a newer release stays as it is.
const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "shardmq data format ";
const FIRST_FORMAT_WITH_MANIFEST: u32 = 5;

pub struct DataDir {
    path: PathBuf,
    /// This is the format that the folder had when it was opened.
    format: Option<u32>,
    manifest: Manifest,
    reserve: Reserve,
    activity: DiskActivity,
    last_free_space: AtomicU64,
    /// The lock is on the folder itself. The kernel releases it however the process ends.
    lock: File,
}

impl DataDir {
    /// Changes nothing in the folder. Call [`prepare`](Self::prepare) before writing to it.
    pub fn open_or_create(path: &Path) -> anyhow::Result<Self> {
        create_private_folder(path).with_context(|| cannot_set_up(path))?;
        let folder = Self::lock(path)?;
        if folder.format.is_some() && !folder.has_catalog()? && !path.join(CLUSTER).is_dir() {
            return Err(folder.explain(StoreError::CatalogDamaged("it is missing".into())));
        }
        folder.check_writable().with_context(|| cannot_set_up(path))?;
        Ok(folder)
    }

    /// Creates the files and subfolders that the current format requires.
    pub fn prepare(&self) -> anyhow::Result<()> {
        // The catalog is written before the format, so a folder with a format and no catalog is known to have lost it.
        if self.is_new() {
            CatalogFile::create(&self.path, &Catalog::new(Placement::new(1))).map_err(|error| self.explain(error))?;
        }
        // Each version can hold all that the one before could, so an upgrade only changes the number.
        if self.format != Some(FORMAT_VERSION) {
            self.write_format().with_context(|| cannot_set_up(&self.path))?;
        }
        FOLDERS.into_iter().try_for_each(|name| self.create_folder(name)).with_context(|| cannot_set_up(&self.path))
    }

    /// Call it after [`prepare`](Self::prepare), for a broker that is about to run.
    pub fn open_reserve(&self, shard_count: usize) {
        let usage = rustix::fs::statvfs(&self.path);
        let volume_size = usage.map_or(u64::MAX, |usage| usage.f_blocks.saturating_mul(usage.f_frsize));
        self.reserve.open(self, ReserveSize::new(shard_count, volume_size));
    }

    /// Adds what a standalone broker has stored to `catalog`. It changes nothing on disk.
    pub fn read_catalog(&self, catalog: &mut Catalog) -> Result<(), StoreError> {
        match CatalogFile::inspect(&self.path, catalog) {
            Err(StoreError::Io { error, .. }) if error.kind() == ErrorKind::NotFound => {
                if self.is_new() {
                    Ok(())
                } else {
                    Err(StoreError::CatalogDamaged("it is missing".into()))
                }
            }
            read => read,
        }
    }

    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let folder = Self::lock(path)?;
        if folder.format.is_none() {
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
        let usage = self.activity.track(|| rustix::fs::statvfs(&self.path))?;
        let free = usage.f_bavail.saturating_mul(usage.f_frsize);
        self.last_free_space.store(free, Relaxed);
        Ok(free)
    }

    /// Returns what [`free_space`](Self::free_space) did last. Unlike that, it cannot hang with the disk.
    pub(super) fn last_free_space(&self) -> u64 {
        self.last_free_space.load(Relaxed)
    }

    /// Makes the disk answer, without needing space or a descriptor.
    pub(super) fn probe(&self) -> io::Result<()> {
        self.activity.track(|| self.lock.sync_all())
    }

    pub(super) fn activity(&self) -> DiskActivity {
        self.activity.clone()
    }

    /// Adds where the error is, and what to do about it.
    pub fn explain(&self, error: StoreError) -> anyhow::Error {
        let folder = self.path.display();
        if !error.is_damage() {
            return anyhow!("in {folder}: {error}");
        }
        if self.path.join(CLUSTER).is_dir() {
            anyhow!(
                "in {folder}: {error}\n\
                 help: `shardmq check {folder}` lists the damage, and with --repair keeps all that is intact. Never \
                 restore one node of a cluster from a backup"
            )
        } else {
            anyhow!(
                "in {folder}: {error}\n\
                 help: `shardmq check {folder}` lists the damage. Restore a backup, or add --repair to keep all \
                 that is intact"
            )
        }
    }

    fn open_with(&self, options: &OpenOptions, path: &str) -> io::Result<Box<dyn DiskFile>> {
        let file = self.activity.track(|| options.open(self.path.join(path)))?;
        Ok(Box::new(TrackedFile::new(file, self.activity())))
    }

    fn is_new(&self) -> bool {
        self.format.is_none() && matches!(self.path.join(CATALOG).try_exists(), Ok(false))
    }

    /// A restore may have left some files owned by another user. Segments need no check, as they are only ever
    /// replaced.
    fn check_writable(&self) -> anyhow::Result<()> {
        let mut paths = vec![String::new()];
        for folder in ["", CLUSTER].into_iter().chain(FOLDERS) {
            let listed = self.list(folder).with_context(|| format!("cannot read {}", self.path.join(folder).display()));
            paths.extend(listed?.into_iter().filter(|path| store::is_written_in_place(path)));
        }
        for path in paths.iter().map(|path| self.path.join(path)) {
            let access = rustix::fs::accessat(CWD, &path, Access::WRITE_OK, AtFlags::EACCESS);
            if let Err(error @ (Errno::ACCESS | Errno::ROFS)) = access {
                return Err(error).with_context(|| format!("cannot write to {}", path.display()));
            }
        }
        Ok(())
    }

    fn lock(path: &Path) -> anyhow::Result<Self> {
        let lock = File::open(path).with_context(|| format!("cannot open the data folder {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => {
                let mut folder = Self {
                    path: path.into(),
                    format: None,
                    manifest: Manifest::default(),
                    reserve: Reserve::default(),
                    activity: DiskActivity::default(),
                    last_free_space: AtomicU64::new(0),
                    lock,
                };
                folder.format = folder.check_format()?;
                if folder.format >= Some(FIRST_FORMAT_WITH_MANIFEST) {
                    folder.manifest = Manifest::required();
                }
                Ok(folder)
            }
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {} is locked: it is in use by another shardmq\n\
                 help: stop that one, or give this one its own --data-dir",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Returns the format version, if the folder has one yet.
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

    fn write_format(&self) -> anyhow::Result<()> {
        let unfinished = format!("{FORMAT_FILE}.unfinished");
        let file = self.create(&unfinished)?;
        let line = format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n");
        if let Err(error) = file.write_all_at(line.as_bytes(), 0).and_then(|()| file.sync()) {
            let _ = self.remove(&unfinished);
            return Err(error.into());
        }
        // The manifest is written before the format, for the same reason as the catalog.
        store::create_manifest(self)?;
        self.rename(&unfinished, FORMAT_FILE)?;
        self.sync_folder("")?;
        // The folder's entry in its parent must be durable too. If this user may not open the parent, it did not create
        // the folder.
        match self.sync_folder("..") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            synced => Ok(synced?),
        }
    }
}

fn cannot_set_up(path: &Path) -> String {
    format!("cannot set up the data folder {} (--data-dir)", path.display())
}

fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Disk for DataDir {
    fn create(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.open_with(OpenOptions::new().write(true).create(true).truncate(true).mode(0o600), path)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.open_with(OpenOptions::new().read(true).write(true), path)
    }

    fn open_to_read(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.open_with(OpenOptions::new().read(true), path)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let mut paths = Vec::new();
        let entries = match self.activity.track(|| fs::read_dir(self.path.join(folder))) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(paths),
            entries => entries?,
        };
        for entry in entries {
            paths.extend(Path::new(folder).join(entry?.file_name()).into_os_string().into_string());
        }
        paths.sort_unstable();
        Ok(paths)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.activity.track(|| fs::rename(self.path.join(from), self.path.join(to)))
    }

    fn link(&self, existing: &str, new: &str) -> io::Result<()> {
        self.activity.track(|| fs::hard_link(self.path.join(existing), self.path.join(new)))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        match self.activity.track(|| fs::remove_file(self.path.join(path))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        self.activity.track(|| File::open(self.path.join(folder))?.sync_all())
    }

    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn reserve(&self) -> &Reserve {
        &self.reserve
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

    fn allocate(&self, size: u64) -> io::Result<()> {
        match rustix::io::retry_on_intr(|| rustix::fs::fallocate(self, FallocateFlags::KEEP_SIZE, 0, size)) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM) => {
                store::write_zeros(self, self.size()?..size).and_then(|()| self.sync())
            }
            allocated => Ok(allocated?),
        }
    }
}
