//! The changes with which a run takes over a data folder. Recovery only plans them, so that a start can still fail
//! and leave the folder as it was.

use super::{
    Disk, Extra, JournalSeries, Operation, QueueMetadata, StoreError,
    check::replace_journal,
    clean_stop::forget_clean_stop,
    error::AtPath,
    known_files::KnownFiles,
    layout::{CLUSTER, JOURNALS, SEGMENTS},
    packs::Pack,
    record::Record,
    recovery::journal_paths,
    scan::survey_journal,
};

#[derive(Default)]
#[must_use]
pub struct Takeover {
    journals: Vec<FoundJournal>,
    pub(super) segments: Vec<String>,
    pub(super) packs: Vec<Pack>,
    /// Nothing needs these files.
    pub(super) garbage: Vec<String>,
    /// This is the path and the records of a journal with the metadata that queues have lacked.
    upgrade: Option<(String, Vec<u8>)>,
}

struct FoundJournal {
    path: String,
    intact_length: u64,
    is_torn: bool,
}

impl Takeover {
    /// Calls `visit` with the records of a journal, each with the offset of its end. Fails if the journal is damaged.
    pub(super) fn read_journal(
        &mut self,
        disk: &dyn Disk,
        path: &str,
        known: &KnownFiles,
        visit: impl FnMut(Record<'_>, u64),
    ) -> Result<(), StoreError> {
        let known_length = known.length_of(path);
        let survey = survey_journal(disk, path, known_length, visit)?;
        if survey.file_size < known_length {
            return Err(StoreError::Short { path: path.into(), size: survey.file_size, known_length });
        }
        if let Some(gap) = survey.damage.first() {
            return Err(StoreError::Damaged { path: path.into(), offset: gap.bytes.start });
        }
        let (intact_length, is_torn) = survey.tail.unwrap_or((survey.file_size, false));
        if is_torn && !known.may_be_torn(path) {
            return Err(StoreError::Damaged { path: path.into(), offset: intact_length });
        }
        self.journals.push(FoundJournal { path: path.into(), intact_length, is_torn });
        Ok(())
    }

    /// Returns the number of bytes in the journals that have been read.
    pub fn journals_size(&self) -> u64 {
        self.journals.iter().map(|journal| journal.intact_length).sum()
    }

    /// Plans a journal with the metadata of queues that have none, and gives its path.
    pub fn add_metadata(&mut self, queues: Vec<(u64, QueueMetadata)>) -> Option<String> {
        self.upgrade =
            plan_journal(metadata_records(queues), self.journals.iter().map(|journal| journal.path.clone()).collect());
        self.upgrade.as_ref().map(|(path, _)| path.clone())
    }

    /// Call it before the catalog changes, or a crash could leave old messages to a new time to live.
    pub fn write_metadata(&mut self, disk: &dyn Disk) {
        let Some((path, records)) = self.upgrade.take() else { return };
        // A disk that is full must not keep the broker from starting. It takes no change of a policy either.
        if let Err(error) = replace_journal(disk, &path, records).and_then(|()| disk.sync_folder(JOURNALS).at(JOURNALS))
        {
            tracing::warn!(%error, "cannot record the time to live of the stored messages yet");
        }
    }

    /// Nothing may act on what was recovered before this.
    pub fn run(mut self, disk: &dyn Disk) -> Result<(), StoreError> {
        self.write_metadata(disk);
        if disk.reserve().is_half_used() {
            // A run on a full disk leaves journals in spares that are mostly unused, and the next run needs spares too.
            for FoundJournal { path, intact_length, .. } in &self.journals {
                disk.open(path).and_then(|file| file.truncate(*intact_length)).at(path)?;
            }
            let _ = disk.reserve().fill(disk);
        }
        // A killed process may have left unsynced changes here, and this run builds on what it has seen.
        for FoundJournal { path, intact_length, is_torn } in &self.journals {
            let file = disk.open(path).at(path)?;
            if *is_torn {
                let message = "cutting off a torn tail, which a crash left half written";
                tracing::warn!(file = path, offset = intact_length, "{message}");
                file.truncate(*intact_length).at(path)?;
            }
            file.sync().at(path)?;
        }
        for folder in [SEGMENTS, JOURNALS] {
            disk.sync_folder(folder).at(folder)?;
        }
        if self.journals.iter().any(|journal| journal.path.starts_with(CLUSTER)) {
            disk.sync_folder(CLUSTER).at(CLUSTER)?;
        }

        let journals = self.journals.into_iter().map(|journal| (journal.path, journal.intact_length));
        let packs = self.packs.iter().map(|pack| pack.path().to_owned());
        let segments = self.segments.into_iter().chain(packs).map(|path| (path, 0));
        disk.manifest().open(disk, journals.chain(segments).collect())?;
        disk.manifest().packs.open(self.packs);
        forget_clean_stop(disk)?;
        for path in &self.garbage {
            disk.remove(path).at(path)?;
        }
        let _ = disk.reserve().fill(disk);
        disk.manifest().catch_up();
        Ok(())
    }
}

/// Call it before a repair. Any intact metadata takes the place of this. A queue that is left with none would pass for
/// one of an earlier release, and the time to live in force would expire a backlog that it has spared.
pub fn add_fallback_metadata(disk: &dyn Disk, queues: Vec<(u64, QueueMetadata)>) -> Result<(), StoreError> {
    if !disk.manifest().is_required {
        // The folder is of an earlier release.
        return Ok(());
    }
    add_journal(disk, metadata_records(queues))
}

/// Adds messages and metadata to a stopped broker's folder. Each operation comes with its queue's id.
pub fn add_operations(disk: &dyn Disk, operations: Vec<(u64, Operation)>) -> Result<(), StoreError> {
    let mut records = Vec::new();
    for (queue, operation) in operations {
        match operation {
            Operation::Enqueue { position, at, message } => {
                Record::Enqueued { queue, position, at, message: Some(message.view()), extra: Extra::None }
                    .encode(&mut records);
            }
            Operation::Metadata(metadata) => records.extend(metadata_records(vec![(queue, metadata)])),
            _ => unreachable!("only messages and metadata are added"),
        }
    }
    add_journal(disk, records)
}

/// Adds a journal to a stopped broker's folder, unless there are no records.
pub(super) fn add_journal(disk: &dyn Disk, records: Vec<u8>) -> Result<(), StoreError> {
    let taken = journal_paths(disk)?.chain(KnownFiles::read(disk)?.missing).collect();
    let Some((path, records)) = plan_journal(records, taken) else { return Ok(()) };
    replace_journal(disk, &path, records)?;
    disk.sync_folder(JOURNALS).at(JOURNALS)
}

fn metadata_records(queues: Vec<(u64, QueueMetadata)>) -> Vec<u8> {
    let mut records = Vec::new();
    for (queue, metadata) in queues {
        Record::Metadata { queue, metadata: Box::new(metadata) }.encode(&mut records);
    }
    records
}

/// Returns a path that is not `taken` and the records, unless there are none.
fn plan_journal(records: Vec<u8>, taken: Vec<String>) -> Option<(String, Vec<u8>)> {
    let path = (0..).map(|part| JournalSeries::OF_UPGRADE.path(0, part)).find(|path| !taken.contains(path))?;
    (!records.is_empty()).then_some((path, records))
}
