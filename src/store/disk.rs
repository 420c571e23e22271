//! The file operations that the store is built on.

use std::{io, ops::Range};

use super::{Manifest, Reserve};

pub(super) static ZEROS: [u8; 256 << 10] = [0; _];

/// A data folder. Paths are relative to it, such as `journal/NAME`.
///
/// A power cut may undo any write that no [`DiskFile::sync`] has followed, in any order or in part, and any
/// creation, rename or removal that no [`sync_folder`](Self::sync_folder) has followed.
pub trait Disk: Send + Sync {
    /// Makes an empty file, in place of any that has the path.
    fn create(&self, path: &str) -> io::Result<Box<dyn DiskFile>>;
    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Opens a file for reading, which works in a read-only folder too.
    fn open_to_read(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.open(path)
    }
    /// Returns the sorted paths of the files in `folder`, or none if it does not exist. The data folder itself is `""`.
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    /// A rename is atomic.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Makes a hard link in the same folder. Where that fails, the store writes a copy.
    fn link(&self, _existing: &str, _new: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// Succeeds if there is no such file.
    fn remove(&self, path: &str) -> io::Result<()>;
    fn sync_folder(&self, folder: &str) -> io::Result<()>;
    fn manifest(&self) -> &Manifest;
    fn reserve(&self) -> &Reserve;

    /// Reads the whole file.
    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let file = self.open_to_read(path)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes)
    }
}

pub trait DiskFile: Send {
    fn size(&self) -> io::Result<u64>;
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Allocates the first `size` bytes, so that writing them needs no free space. The file may grow by zeros.
    fn allocate(&self, size: u64) -> io::Result<()>;
}

pub fn write_zeros(file: &dyn DiskFile, bytes: Range<u64>) -> io::Result<()> {
    for offset in bytes.clone().step_by(ZEROS.len()) {
        file.write_all_at(&ZEROS[..(bytes.end - offset).min(ZEROS.len() as u64) as usize], offset)?;
    }
    Ok(())
}
