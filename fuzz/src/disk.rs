//! A data folder in memory that never fails.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    sync::{Arc, Mutex},
};

use shardmq::internals::store::{Disk, DiskFile, Manifest, Reserve};

#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<BTreeMap<String, File>>>, Arc<Manifest>, Arc<Reserve>);

#[derive(Clone, Default)]
struct File(Arc<Mutex<Vec<u8>>>);

impl MemoryDisk {
    pub fn put(&self, path: &str, bytes: Vec<u8>) {
        self.0.lock().unwrap().insert(path.into(), File(Arc::new(Mutex::new(bytes))));
    }
}

impl Disk for MemoryDisk {
    fn create(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.put(path, Vec::new());
        self.open(path)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(self.0.lock().unwrap().get(path).ok_or(ErrorKind::NotFound)?.clone()))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let is_inside = |path: &&String| path.rsplit_once('/').unwrap_or_default().0 == folder;
        Ok(self.0.lock().unwrap().keys().filter(is_inside).cloned().collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut files = self.0.lock().unwrap();
        let file = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.into(), file);
        Ok(())
    }

    fn link(&self, existing: &str, new: &str) -> io::Result<()> {
        let mut files = self.0.lock().unwrap();
        let file = files.get(existing).ok_or(ErrorKind::NotFound)?.clone();
        files.insert(new.into(), file);
        Ok(())
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.0.lock().unwrap().remove(path);
        Ok(())
    }

    fn sync_folder(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn manifest(&self) -> &Manifest {
        &self.1
    }

    fn reserve(&self) -> &Reserve {
        &self.2
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().unwrap().len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let bytes = self.0.lock().unwrap();
        buffer.copy_from_slice(
            bytes.get(offset as usize..offset as usize + buffer.len()).ok_or(ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }

    fn write_all_at(&self, new: &[u8], offset: u64) -> io::Result<()> {
        let (mut bytes, offset) = (self.0.lock().unwrap(), offset as usize);
        let size = bytes.len();
        bytes.resize(size.max(offset), 0);
        let (over, beyond) = new.split_at(new.len().min(bytes.len() - offset));
        bytes[offset..][..over.len()].copy_from_slice(over);
        bytes.extend_from_slice(beyond);
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.lock().unwrap().resize(size as usize, 0);
        Ok(())
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
