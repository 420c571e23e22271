//! Keeps blocks allocated for the catalog's file, so that a deletion can be committed on a full disk.
//!
//! `redb` never changes a page in place, so even a deletion needs free pages. It also leaves its file sparse.

use std::{fs::File, io, ops::Bound, os::unix::fs::MetadataExt};

use redb::{BackendError, StorageBackend, backends::FileBackend};

use super::{DiskFile, disk::write_zeros};

/// Beyond its end, the file has as much again allocated, and at least this much.
const HEADROOM_MIN: u64 = 1 << 20;
/// With less free than this, blocks that the file gave up might be gone before it could allocate them again.
const FREE_SPACE_TO_SHRINK: u64 = 64 << 20;

#[derive(Debug)]
pub(super) struct CatalogBackend {
    file: File,
    inner: FileBackend,
}

impl CatalogBackend {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        let _ = allocate_headroom(file);
        Ok(Self { file: file.try_clone()?, inner: FileBackend::new(file.try_clone()?) })
    }
}

/// Fails only if the disk is full. Where a file system cannot allocate ahead, the reserve has to make room.
pub(super) fn allocate_headroom(file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    let wanted = metadata.len() + metadata.len().max(HEADROOM_MIN);
    if metadata.blocks() * 512 >= wanted {
        return Ok(());
    }
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, wanted) {
        Err(error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) => Err(error.into()),
        _ => Ok(()),
    }
}

fn free_space(file: &File) -> u64 {
    rustix::fs::fstatvfs(file).map_or(u64::MAX, |usage| usage.f_bavail.saturating_mul(usage.f_frsize))
}

type Outcome<T> = Result<T, BackendError>;

impl StorageBackend for CatalogBackend {
    fn set_len(&self, len: u64) -> Outcome<()> {
        let size = self.inner.len()?;
        if len < size && free_space(&self.file) < FREE_SPACE_TO_SHRINK {
            // A crash can leave the file longer than the database too, so `redb` accepts that.
            return Ok(write_zeros(&self.file as &dyn DiskFile, len..size)?);
        }
        self.inner.set_len(len)?;
        let _ = allocate_headroom(&self.file);
        Ok(())
    }

    fn len(&self) -> Outcome<u64> {
        self.inner.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Outcome<()> {
        self.inner.read(offset, out)
    }

    fn sync_data(&self) -> Outcome<()> {
        self.inner.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Outcome<()> {
        self.inner.write(offset, data)
    }

    fn close(&self) -> Outcome<()> {
        self.inner.close()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.inner.try_lock_range(start, end)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.inner.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<()> {
        self.inner.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<()> {
        self.inner.lock_shared_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<()> {
        self.inner.unlock_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.inner.query_lock_range(start, end)
    }
}
