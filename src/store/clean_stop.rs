//! The file that says that the last run stopped cleanly, and which journals and segments it left.
//!
//! No such list can be kept while the broker runs, because a segment goes before its settlements are synced.

use std::{collections::BTreeSet, io};

use super::{
    Disk, SegmentId, StoreError,
    error::AtPath,
    layout::{CLEAN_STOP, JOURNAL_SUFFIX, JOURNALS, SEGMENTS},
};

/// Says that the journals record every delivery. Call it once all of them are closed, and no job is left.
pub fn mark_clean_stop(disk: &dyn Disk) -> Result<(), StoreError> {
    let file = disk.create(CLEAN_STOP).at(CLEAN_STOP)?;
    let write_list = || {
        [SEGMENTS, JOURNALS].into_iter().try_for_each(|folder| disk.sync_folder(folder))?;
        let list: String = message_files(disk)?.into_iter().map(|path| path + "\n").collect();
        file.write_all_at(&[&checksum_line(list.as_bytes()), list.as_bytes()].concat(), 0)?;
        file.sync()
    };
    // The stop is clean all the same if a full disk has no room for the list.
    let _ = write_list();
    disk.sync_folder("").at(CLEAN_STOP)
}

/// None unless the last run stopped cleanly. A list that is absent or torn has no file missing.
pub(super) fn missing_files(disk: &dyn Disk) -> Result<Option<Vec<String>>, StoreError> {
    if !disk.list("").at("the data folder")?.iter().any(|path| path == CLEAN_STOP) {
        return Ok(None);
    }
    let bytes = disk.read(CLEAN_STOP).at(CLEAN_STOP)?;
    let parts = bytes.split_at_checked(checksum_line(&[]).len());
    let list = parts.filter(|(checksum, list)| *checksum == checksum_line(list)).unwrap_or_default().1;
    let present = message_files(disk).at("the data folder")?;
    Ok(Some(String::from_utf8_lossy(list).lines().filter(|path| !present.contains(*path)).map(Into::into).collect()))
}

/// From here on, the folder counts as left by a crash.
pub fn forget_clean_stop(disk: &dyn Disk) -> Result<(), StoreError> {
    disk.remove(CLEAN_STOP).and_then(|()| disk.sync_folder("")).at(CLEAN_STOP)
}

fn message_files(disk: &dyn Disk) -> io::Result<BTreeSet<String>> {
    let paths = disk.list(JOURNALS)?.into_iter().chain(disk.list(SEGMENTS)?);
    Ok(paths.filter(|path| path.ends_with(JOURNAL_SUFFIX) || SegmentId::of_durable(path).is_some()).collect())
}

fn checksum_line(list: &[u8]) -> Vec<u8> {
    format!("{:08x}\n", crc32c::crc32c(list)).into()
}
