//! The catalog's writer, with a map in place of its database.

use std::{collections::BTreeMap, io::ErrorKind, sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use shardmq::internals::{
    broker::CatalogCommit,
    catalog::{Catalog, Change, DEFAULT_VHOST, PasswordHash, Permission, QueueSpec, Record, SaltedDigest, User},
    mail::CatalogRequest,
    model::{ShardId, Timestamp},
    store::{CATALOG, Disk, StoreError},
};
use shardmq_shards::Placement;

use super::mail::{Letter, Outgoing};
use crate::{
    machine::{Choose, Machine},
    model::QueueId,
    topology::{DEAD, Slot},
};

pub const USER: &str = "user";
pub const PASSWORD: &str = "password";
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Encoded records by key. A commit is atomic, but one that fails may have happened all the same.
#[derive(Clone)]
pub struct CatalogFile {
    records: BTreeMap<Vec<u8>, Vec<u8>>,
    next_queue_id: u64,
}

pub struct CatalogWriter {
    pub published: Arc<Catalog>,
    pub file: CatalogFile,
    pub requests: Vec<CatalogRequest>,
    /// Set after a failed commit. The next one writes everything.
    pub retry_at: Option<Timestamp>,
    pub has_ever_failed: bool,
    /// Commits fail even though the disk is healthy.
    pub is_file_failing: bool,
}

impl CatalogFile {
    /// With a user whose password is quick to check, and the queue for dead letters.
    pub fn new() -> Self {
        let hash = [&b"salt"[..], &Sha256::digest(format!("salt{PASSWORD}"))].concat();
        let user = User::new(USER.into(), PasswordHash::salted(SaltedDigest::Sha256, hash).unwrap(), Vec::new());
        let (vhost, name, arguments) = (DEFAULT_VHOST.into(), DEAD.name.into(), DEAD.arguments());
        let dead = QueueSpec { vhost, name, durable: true, auto_delete: false, owner: None, arguments };
        let mut catalog = Catalog::new(Placement::new(1));
        catalog.restore(Record::User(Arc::new(user))).unwrap();
        catalog.restore(Record::Permission(Permission::full(DEFAULT_VHOST.into(), USER.into()))).unwrap();
        catalog.restore(Record::Queue { id: 1, spec: Arc::new(dead) }).unwrap();
        Self::with_all_of(&catalog)
    }

    /// The queues that a restart would find.
    pub fn queues(&self) -> BTreeMap<Slot, QueueId> {
        let queue_of = |bytes: &Vec<u8>| match Record::decode(bytes) {
            Ok(Record::Queue { id, spec }) => Some((Slot::named(spec.name.as_bytes())?, id)),
            _ => None,
        };
        self.records.values().filter_map(queue_of).collect()
    }

    fn with_all_of(catalog: &Catalog) -> Self {
        let records = catalog.records().map(|record| (record.key(), record.encode())).collect();
        Self { records, next_queue_id: catalog.next_queue_id() }
    }

    fn apply(&mut self, catalog: &Catalog, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Save(record) => self.records.insert(record.key(), record.encode()),
                Change::Erase(record) => self.records.remove(&record.key()),
            };
        }
        self.next_queue_id = catalog.next_queue_id();
    }
}

impl CatalogWriter {
    pub fn open(file: CatalogFile, shard_count: ShardId) -> Self {
        let mut catalog = Catalog::new(Placement::new(shard_count));
        catalog.reserve_queue_ids(file.next_queue_id);
        for bytes in file.records.values() {
            catalog.restore(Record::decode(bytes).unwrap()).unwrap_or_else(|error| broken!(Storage, "{error}"));
        }
        Self {
            published: Arc::new(catalog),
            file,
            requests: Vec::new(),
            retry_at: None,
            has_ever_failed: false,
            is_file_failing: false,
        }
    }

    pub fn is_ready(&self, now: Timestamp) -> bool {
        !self.requests.is_empty() || self.retry_at.is_some_and(|retry| retry <= now)
    }

    pub fn serve(&mut self, shard_count: usize, machine: &mut Machine, outgoing: &mut Outgoing) {
        let (earlier, requests) = (self.published.clone(), std::mem::take(&mut self.requests));
        let CatalogCommit { catalog, mut mail, failure } =
            CatalogCommit::new(&earlier, requests, shard_count, |catalog, changes| {
                self.commit(catalog, changes, machine)
            });
        self.published = Arc::new(catalog);
        outgoing.add(failure.map(Letter::Failure));
        outgoing.add_mail(&mut mail);
    }

    /// The changes that were stored one by one must add up to the catalog that clients have seen.
    pub fn check_file(&self) {
        let is_same = self.file.records == CatalogFile::with_all_of(&self.published).records;
        require!(is_same || self.retry_at.is_some(), Storage, "the stored catalog differs from the published one");
    }

    fn commit(&mut self, catalog: &Catalog, changes: &[Change], machine: &mut Machine) -> Result<(), StoreError> {
        // Otherwise it fares as any operation on the disk would.
        let result =
            if self.is_file_failing { Err(ErrorKind::Other.into()) } else { machine.disk.sync_folder(CATALOG) };
        let result = result.map_err(|error| StoreError::Io { path: CATALOG.into(), error });
        if result.is_ok() || machine.random.one_in(2) {
            match self.retry_at {
                Some(_) => self.file = CatalogFile::with_all_of(catalog),
                None => self.file.apply(catalog, changes),
            }
        }
        self.retry_at = result.is_err().then(|| machine.now + RETRY_DELAY);
        self.has_ever_failed |= result.is_err();
        machine.coverage.count_if(result.is_err(), "failed catalog commit");
        result
    }
}
