//! A data folder in memory that keeps only what the [`Disk`] trait promises, and fails on request.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    sync::{Arc, Mutex, MutexGuard},
};

use rand::{RngExt, SeedableRng};
use shardmq::internals::store::{Disk, DiskFile, Manifest, Reserve};

use crate::{Random, file::File};

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>, Arc<Manifest>, Arc<Reserve>);

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Good,
    /// A write that makes a file grow is cut short, and fails.
    Full,
    /// Any operation may fail.
    Flaky,
    /// A rename takes effect and reports a failure, and a removal fails.
    Misreporting,
}

/// How much room there is for the files.
#[derive(Clone, Copy, PartialEq)]
pub enum Volume {
    Unlimited,
    Limited {
        size: usize,
    },
    /// Another process takes every byte as soon as it is free.
    Contested,
}

/// Syncs that report success and do nothing, as if the store had left them out.
#[derive(Clone, Copy, PartialEq)]
pub enum IgnoredSync {
    FilesIn(&'static str),
    Folder(&'static str),
}

/// An index into `State::files`.
type Inode = usize;

struct State {
    random: Random,
    files: Vec<File>,
    names: BTreeMap<String, Inode>,
    /// What else each name has stood for since its folder was synced. A power cut may bring back any.
    former_names: BTreeMap<String, Vec<Option<Inode>>>,
    health: Health,
    volume: Volume,
    /// At 0, a broker on this disk keeps no reserve.
    spare_size: u64,
    ignored: Option<IgnoredSync>,
    /// At zero the process is dead, and nothing that it does has any effect.
    operations_left: u64,
    has_failed_a_sync: bool,
    bytes_read: u64,
}

struct Handle {
    disk: SimulatedDisk,
    inode: Inode,
    folder: String,
}

impl SimulatedDisk {
    pub fn new(seed: u64, ignored: Option<IgnoredSync>) -> Self {
        Self(
            Arc::new(Mutex::new(State {
                random: Random::seed_from_u64(seed),
                files: Vec::new(),
                names: BTreeMap::new(),
                former_names: BTreeMap::new(),
                health: Health::Good,
                volume: Volume::Unlimited,
                spare_size: 0,
                ignored,
                operations_left: u64::MAX,
                has_failed_a_sync: false,
                bytes_read: 0,
            })),
            Arc::default(),
            Arc::default(),
        )
    }

    /// A healthy disk with the files that a reader would now see on this one.
    pub fn copy(&self) -> Self {
        let copy = Self::new(0, None);
        for path in self.sizes().keys() {
            copy.create(path).and_then(|file| file.write_all_at(&self.contents(path), 0)).unwrap();
        }
        copy
    }

    pub fn sizes(&self) -> BTreeMap<String, usize> {
        let state = self.state();
        state.names.iter().map(|(path, &inode)| (path.clone(), state.files[inode].cached.len())).collect()
    }

    pub fn contents(&self, path: &str) -> Vec<u8> {
        let state = self.state();
        state.files[state.names[path]].cached.clone()
    }

    pub fn bytes_read(&self) -> u64 {
        self.state().bytes_read
    }

    pub fn set_health(&self, health: Health) {
        self.state().health = health;
    }

    pub fn health(&self) -> Health {
        self.state().health
    }

    pub fn set_volume(&self, volume: Volume) {
        self.state().volume = volume;
    }

    pub fn volume(&self) -> Volume {
        self.state().volume
    }

    pub fn set_spare_size(&self, size: u64) {
        self.state().spare_size = size;
    }

    pub fn spare_size(&self) -> u64 {
        self.state().spare_size
    }

    pub fn used(&self) -> usize {
        self.state().used()
    }

    pub fn free(&self) -> usize {
        self.state().free()
    }

    pub fn halt_after(&self, operations: u64) {
        self.state().operations_left = operations;
    }

    pub fn has_halted(&self) -> bool {
        self.state().operations_left == 0
    }

    /// Lets the next process use the disk. Gives whether a failed sync dropped any of the last one's data.
    pub fn resume(&self) -> bool {
        let mut state = self.state();
        (state.operations_left, state.health) = (u64::MAX, Health::Good);
        std::mem::take(&mut state.has_failed_a_sync)
    }

    pub fn cut_power(&self) {
        let State { random, files, names, former_names, ignored, .. } = &mut *self.state();
        for (path, former) in std::mem::take(former_names) {
            match former.get(random.random_range(0..=former.len())) {
                Some(&Some(inode)) => drop(names.insert(path, inode)),
                Some(None) => drop(names.remove(&path)),
                None => {}
            }
        }
        if ignored.is_some() {
            // Otherwise start-up would report the loss, which the model is meant to find.
            names.remove("manifest");
        }
        let old_files = std::mem::take(files);
        for inode in names.values_mut() {
            let mut file = old_files[*inode].clone();
            file.lose_unsynced(random);
            *inode = files.len();
            files.push(file);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Counts an operation, which may fail before it has any effect.
    fn begin(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.begin_alive()?;
        if state.fails() { Err(io::Error::other("simulated failure")) } else { Ok(state) }
    }

    fn begin_alive(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.operations_left = state.operations_left.saturating_sub(1);
        if state.operations_left == 0 { Err(io::Error::other("halted")) } else { Ok(state) }
    }

    fn handle(&self, inode: Inode, path: &str) -> Box<dyn DiskFile> {
        // The manifest holds handles, which must not keep it alive.
        Box::new(Handle {
            disk: Self(self.0.clone(), Arc::default(), Arc::default()),
            inode,
            folder: folder_of(path).into(),
        })
    }
}

impl State {
    fn used(&self) -> usize {
        BTreeSet::from_iter(self.names.values()).into_iter().map(|inode| self.files[*inode].footprint()).sum()
    }

    fn free(&self) -> usize {
        match self.volume {
            Volume::Unlimited => usize::MAX,
            Volume::Limited { size } => size.saturating_sub(self.used()),
            Volume::Contested => 0,
        }
    }

    /// The file cannot grow beyond this size.
    fn size_max(&self, inode: Inode) -> usize {
        self.files[inode].footprint().saturating_add(self.free())
    }

    fn fails(&mut self) -> bool {
        self.health == Health::Flaky && self.random.random_bool(0.1)
    }

    fn find(&self, path: &str) -> io::Result<Inode> {
        self.names.get(path).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn link(&mut self, path: &str, inode: Option<Inode>) {
        let former = match inode {
            Some(inode) => self.names.insert(path.into(), inode),
            None => self.names.remove(path),
        };
        self.former_names.entry(path.into()).or_default().push(former);
    }
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

impl Disk for SimulatedDisk {
    fn create(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.begin()?;
        let inode = state.files.len();
        state.files.push(File::default());
        state.link(path, Some(inode));
        Ok(self.handle(inode, path))
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(self.handle(self.begin()?.find(path)?, path))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        Ok(self.begin()?.names.keys().filter(|path| folder_of(path) == folder).cloned().collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.begin()?;
        let inode = state.find(from)?;
        state.link(from, None);
        state.link(to, Some(inode));
        if state.health == Health::Misreporting { Err(io::Error::other("simulated failure")) } else { Ok(()) }
    }

    fn link(&self, existing: &str, new: &str) -> io::Result<()> {
        let mut state = self.begin()?;
        if state.names.contains_key(new) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        state.find(existing).map(|inode| state.link(new, Some(inode)))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        let mut state = self.begin()?;
        if state.health == Health::Misreporting {
            return Err(io::Error::other("simulated failure"));
        }
        state.link(path, None);
        Ok(())
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let mut state = self.begin()?;
        if !matches!(state.ignored, Some(IgnoredSync::Folder(ignored)) if ignored == folder) {
            state.former_names.retain(|path, _| folder_of(path) != folder);
        }
        Ok(())
    }

    fn manifest(&self) -> &Manifest {
        &self.1
    }

    fn reserve(&self) -> &Reserve {
        &self.2
    }
}

impl DiskFile for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.begin()?.files[self.inode].cached.len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut state = self.disk.begin()?;
        state.bytes_read += buffer.len() as u64;
        let bytes = state.files[self.inode].cached.get(offset as usize..offset as usize + buffer.len());
        bytes.map(|bytes| buffer.copy_from_slice(bytes)).ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (state, offset) = (&mut *self.disk.begin_alive()?, offset as usize);
        let is_out_of_room = state.health == Health::Full && offset + bytes.len() > state.files[self.inode].footprint();
        if let room = state.size_max(self.inode).saturating_sub(offset)
            && room < bytes.len()
        {
            if room > 0 {
                state.files[self.inode].write(&bytes[..room], offset);
            }
            return Err(ErrorKind::StorageFull.into());
        }
        // The last thing that a process does may be half done.
        if is_out_of_room || state.operations_left == 1 || state.fails() {
            let written = state.random.random_range(0..=bytes.len());
            state.files[self.inode].write(&bytes[..written], offset);
            return Err(ErrorKind::StorageFull.into());
        }
        state.files[self.inode].write(bytes, offset);
        Ok(())
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        let (mut state, size) = (self.disk.begin()?, size as usize);
        let footprint = state.files[self.inode].footprint();
        if size > state.size_max(self.inode) || (state.health == Health::Full && size > footprint) {
            return Err(ErrorKind::StorageFull.into());
        }
        state.files[self.inode].allocated = footprint.max(size);
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.disk.begin().map(|mut state| state.files[self.inode].truncate(size as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.disk.begin_alive()?;
        if state.fails() {
            // As on Linux, the data is gone, and the next sync succeeds without it.
            state.files[self.inode].lose_unsynced(&mut state.random);
            state.has_failed_a_sync = true;
            return Err(io::Error::other("simulated failure of a sync"));
        }
        if !matches!(state.ignored, Some(IgnoredSync::FilesIn(folder)) if folder == self.folder) {
            state.files[self.inode].sync();
        }
        Ok(())
    }
}
