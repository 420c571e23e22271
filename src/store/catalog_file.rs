//! The durable part of the catalog, in a `redb` database.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read},
    ops::Bound,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use redb::{
    Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
    backends::{FileBackend, InMemoryBackend},
};

use super::{
    CATALOG, FORMAT_VERSION, StoreError,
    catalog_backend::{CatalogBackend, allocate_headroom},
    error::AtPath,
};
use crate::catalog::{Catalog, Change, Record};

/// Keys and values are `postcard` encodings; see [`Record`].
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
const NUMBERS: TableDefinition<&str, u64> = TableDefinition::new("numbers");
const VERSION: &str = "format_version";
const NEXT_QUEUE_ID: &str = "next_queue_id";
/// The database is read once, at start-up.
const CACHE_SIZE: usize = 1 << 20;

pub struct CatalogFile {
    path: PathBuf,
    /// This is `None` after a failed commit, which may or may not have reached the disk. The next commit writes
    /// everything.
    database: Option<(Database, File)>,
}

impl CatalogFile {
    /// Opens the file in `folder` for commits, which changes its bytes.
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let path = folder.join(CATALOG);
        Ok(Self { database: Some(open_for_commits(&path)?), path })
    }

    /// Adds what the file in `folder` holds to `catalog`. It works on a copy in memory, so the file stays as it is.
    pub fn inspect(folder: &Path, catalog: &mut Catalog) -> Result<(), StoreError> {
        let (bytes, copy) = (read_unless_locked(&folder.join(CATALOG))?, InMemoryBackend::new());
        copy.set_len(bytes.len() as u64).and_then(|()| copy.write(0, &bytes)).map_err(io::Error::other).at(CATALOG)?;
        drop(bytes);
        load(&builder().create_with_backend(copy).map_err(store_error)?, catalog)
    }

    /// Atomically replaces any existing file with one that has all of `catalog`.
    pub fn create(folder: &Path, catalog: &Catalog) -> Result<(), StoreError> {
        let path = folder.join(CATALOG).with_extension("unfinished");
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&path).at(CATALOG)?;
        let database = builder().create(&path).map_err(store_error)?;
        commit(&database, catalog, None).and_then(|()| Ok(database.close()?)).map_err(store_error)?;
        fs::rename(path, folder.join(CATALOG)).and_then(|()| File::open(folder)?.sync_all()).at(CATALOG)
    }

    /// Returns once `changes`, which led to `catalog`, are on the disk.
    pub fn commit(&mut self, catalog: &Catalog, changes: &[Change]) -> Result<(), StoreError> {
        if let Some((_, file)) = self.database.as_ref().filter(|_| Self::only_adds(changes)) {
            // The room that is left is for deletions.
            allocate_headroom(file).at(CATALOG)?;
        }
        let ((database, file), changes) = match self.database.take() {
            Some(open) => (open, Some(changes)),
            None => (open_for_commits(&self.path)?, None),
        };
        commit(&database, catalog, changes).map_err(store_error)?;
        self.database = Some((database, file));
        Ok(())
    }

    /// Returns whether a commit of these changes cannot free any space.
    pub fn only_adds(changes: &[Change]) -> bool {
        !changes.is_empty() && changes.iter().all(|change| matches!(change, Change::Save(_)))
    }
}

fn open_for_commits(path: &Path) -> Result<(Database, File), StoreError> {
    let file = File::options().read(true).write(true).open(path).at(CATALOG)?;
    let backend = CatalogBackend::new(&file).at(CATALOG)?;
    Ok((builder().create_with_backend(backend).map_err(store_error)?, file))
}

/// A copy of a file that another program is writing could look damaged.
fn read_unless_locked(path: &Path) -> Result<Vec<u8>, StoreError> {
    let mut file = File::open(path).at(CATALOG)?;
    // `redb` honours both kinds of lock. A file system that has neither is read all the same.
    let has_file_lock = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let ranges = FileBackend::new(file.try_clone().at(CATALOG)?);
    let has_range_lock = matches!(ranges.try_lock_shared_range(Bound::Unbounded, Bound::Unbounded), Ok(false));
    if has_file_lock || has_range_lock {
        return Err(StoreError::CatalogLocked);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).at(CATALOG)?;
    Ok(bytes)
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_SIZE).set_check_integrity_on_open(true);
    builder
}

fn commit(database: &Database, catalog: &Catalog, changes: Option<&[Change]>) -> Result<(), redb::Error> {
    let mut transaction = database.begin_write()?;
    // With one phase, damage to the last commit would silently bring back the one before.
    transaction.set_two_phase_commit(true);
    let everything: Vec<_>;
    let changes = match changes {
        Some(changes) => changes,
        None => {
            transaction.delete_table(RECORDS)?;
            everything = catalog.records().map(Change::Save).collect();
            &everything
        }
    };
    let mut records = transaction.open_table(RECORDS)?;
    for change in changes {
        match change {
            Change::Save(record) => drop(records.insert(&record.key()[..], &record.encode()[..])?),
            Change::Erase(record) => drop(records.remove(&record.key()[..])?),
        }
    }
    let mut numbers = transaction.open_table(NUMBERS)?;
    numbers.insert(VERSION, u64::from(FORMAT_VERSION))?;
    numbers.insert(NEXT_QUEUE_ID, catalog.next_queue_id())?;
    drop((records, numbers));
    Ok(transaction.commit()?)
}

fn load(database: &Database, catalog: &mut Catalog) -> Result<(), StoreError> {
    let transaction = database.begin_read().map_err(store_error)?;
    let numbers = transaction.open_table(NUMBERS).map_err(store_error)?;
    let number = |name| match numbers.get(name).map_err(store_error)? {
        Some(number) => Ok(number.value()),
        None => Err(StoreError::CatalogDamaged(format!("it has no {name}"))),
    };
    let version = number(VERSION)?.try_into().unwrap_or(u32::MAX);
    if version > FORMAT_VERSION {
        return Err(StoreError::NewerFormat { path: CATALOG.into(), version });
    }
    catalog.reserve_queue_ids(number(NEXT_QUEUE_ID)?);
    for row in transaction.open_table(RECORDS).map_err(store_error)?.iter().map_err(store_error)? {
        let record = Record::decode(row.map_err(store_error)?.1.value());
        let record = record.map_err(|error| StoreError::CatalogDamaged(error.to_string()))?;
        catalog.restore(record).map_err(|error| StoreError::CatalogDamaged(error.to_string()))?;
    }
    Ok(())
}

fn store_error(error: impl Into<redb::Error>) -> StoreError {
    match error.into() {
        redb::Error::Io(error)
            if !matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof) =>
        {
            StoreError::Io { path: CATALOG.into(), error }
        }
        redb::Error::DatabaseAlreadyOpen => StoreError::CatalogLocked,
        error => StoreError::CatalogDamaged(error.to_string()),
    }
}
