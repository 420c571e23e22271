//! Takes queues out of a stopped broker's files. The folder for damaged files must exist, and keeps what is taken.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    DAMAGED, Disk, SegmentId, StoreError, WalRecords,
    check::{pack_paths, replace_journal, scan_intact, set_aside},
    clean_stop::forget_clean_stop,
    error::AtPath,
    known_files::forget_files,
    layout::{JOURNALS, SEGMENTS},
    pack,
    record::Record,
    recovery::journal_paths,
};

/// Call it once the damaged files are repaired.
pub fn quarantine_queues(disk: &dyn Disk, queues: &BTreeSet<u64>) -> Result<(), StoreError> {
    forget_clean_stop(disk)?;
    for path in journal_paths(disk)? {
        let (mut kept, mut is_concerned) = (Vec::new(), false);
        scan_intact(disk, &path, |record| match record.queue() {
            Some(queue) if queues.contains(&queue) => is_concerned = true,
            Some(_) => record.encode(&mut kept),
            None => {}
        })?;
        if is_concerned {
            set_aside(disk, &path)?;
            forget_files(disk, |listed| listed == path)?;
            replace_journal(disk, &path, kept)?;
        }
    }
    disk.sync_folder(JOURNALS).at(JOURNALS)?;
    for path in pack_paths(disk)? {
        let segments = pack::read(disk, &path)?.into_iter().map(|(_, _, segment)| segment);
        let (quarantined, kept): (Vec<_>, Vec<_>) = segments.partition(|segment| queues.contains(&segment.id.queue));
        if kept.is_empty() {
            move_aside(disk, SEGMENTS, |listed| listed == path)?;
        } else if !quarantined.is_empty() {
            set_aside(disk, &path)?;
            pack::write(disk, &path, &kept)?;
        }
    }
    move_aside(disk, SEGMENTS, |path| SegmentId::of(path).is_some_and(|id| queues.contains(&id.queue)))
}

/// Moves files to the folder for damaged ones. Unlike a copy, that takes no room, however long the backlog.
pub fn move_aside(disk: &dyn Disk, folder: &str, is_concerned: impl Fn(&str) -> bool) -> Result<(), StoreError> {
    let first = disk.list(DAMAGED).at(DAMAGED)?.len() + 1;
    let paths: BTreeSet<_> = disk.list(folder).at(folder)?.into_iter().filter(|path| is_concerned(path)).collect();
    forget_files(disk, |path| paths.contains(path))?;
    for (path, number) in paths.iter().zip(first..) {
        disk.rename(path, &format!("{DAMAGED}/{number}-{}", path.rsplit('/').next().unwrap_or(path))).at(path)?;
    }
    [DAMAGED, folder].into_iter().try_for_each(|folder| disk.sync_folder(folder).at(folder))
}

/// Returns the intact WAL records of each queue that has a Raft log.
pub fn salvage_wal(disk: &dyn Disk) -> Result<BTreeMap<u64, WalRecords>, StoreError> {
    let mut queues = BTreeMap::<_, WalRecords>::new();
    for path in journal_paths(disk)? {
        scan_intact(disk, &path, |record| {
            if let Record::Wal { queue, serial, bytes } = record {
                queues.entry(queue).or_default().insert(serial, bytes.into());
            }
        })?;
    }
    Ok(queues)
}

pub fn has_journals(disk: &dyn Disk) -> Result<bool, StoreError> {
    Ok(journal_paths(disk)?.next().is_some())
}
