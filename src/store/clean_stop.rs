//! The file that says that the last run stopped cleanly.

use std::collections::BTreeSet;

use super::{Disk, StoreError, error::AtPath, layout::CLEAN_STOP};

/// Says that the journals record every delivery. Call it once all of them are closed, and no job is left.
pub fn mark_clean_stop(disk: &dyn Disk) -> Result<(), StoreError> {
    disk.manifest().close(disk);
    disk.create(CLEAN_STOP).and_then(|_| disk.sync_folder("")).at(CLEAN_STOP)
}

/// Returns `None` unless the last run stopped cleanly. The formats that have no manifest list their journals and
/// segments here, after a checksum. A list that is absent or torn has no files.
pub(super) fn files_at_clean_stop(
    disk: &dyn Disk,
    present: &BTreeSet<String>,
) -> Result<Option<Vec<String>>, StoreError> {
    if !present.contains(CLEAN_STOP) {
        return Ok(None);
    }
    let bytes = disk.read(CLEAN_STOP).at(CLEAN_STOP)?;
    let parts = bytes.split_at_checked(checksum_line(&[]).len());
    let list = parts.filter(|(checksum, list)| *checksum == checksum_line(list)).unwrap_or_default().1;
    Ok(Some(String::from_utf8_lossy(list).lines().map(Into::into).collect()))
}

/// From here on, the folder counts as left by a crash.
pub(super) fn forget_clean_stop(disk: &dyn Disk) -> Result<(), StoreError> {
    disk.remove(CLEAN_STOP).and_then(|()| disk.sync_folder("")).at(CLEAN_STOP)
}

fn checksum_line(list: &[u8]) -> Vec<u8> {
    format!("{:08x}\n", crc32c::crc32c(list)).into()
}
