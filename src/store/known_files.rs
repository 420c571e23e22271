//! What a stopped broker's folder says about the files that it must have.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Disk, StoreError,
    clean_stop::{files_at_clean_stop, forget_clean_stop},
    error::AtPath,
    layout::{CLUSTER, JOURNALS, MANIFEST, SEGMENTS},
    manifest::create_manifest,
    slots::{self, FREE_SLOT},
    windows::distrust_windows,
};

pub(super) struct KnownFiles {
    /// These are sorted by path.
    pub(super) missing: Vec<String>,
    pub(super) stopped_cleanly: bool,
    lengths: BTreeMap<String, u64>,
    /// The clean stop of a format without a manifest has listed these files.
    closed: BTreeSet<String>,
}

impl KnownFiles {
    pub(super) fn read(disk: &dyn Disk) -> Result<Self, StoreError> {
        let mut present = BTreeSet::new();
        for folder in ["", CLUSTER, JOURNALS, SEGMENTS] {
            present.extend(disk.list(folder).at(if folder.is_empty() { "the data folder" } else { folder })?);
        }
        let at_clean_stop = files_at_clean_stop(disk, &present)?;
        let stopped_cleanly = at_clean_stop.is_some();
        let closed = BTreeSet::from_iter(at_clean_stop.unwrap_or_default());
        let mut lengths: BTreeMap<_, u64> = closed.iter().map(|path| (path.clone(), 0)).collect();
        if present.contains(MANIFEST) {
            for (_, path, length) in slots::decode_all(&disk.read(MANIFEST).at(MANIFEST)?) {
                let known = lengths.entry(path.into()).or_default();
                *known = length.max(*known);
            }
        } else if disk.manifest().is_required {
            lengths.insert(MANIFEST.into(), 0);
        }
        let missing = lengths.keys().filter(|path| !present.contains(*path)).cloned().collect();
        Ok(Self { missing, stopped_cleanly, lengths, closed })
    }

    /// Returns how much of the file is known to have been synced.
    pub(super) fn length_of(&self, path: &str) -> u64 {
        self.lengths.get(path).copied().unwrap_or(0)
    }

    /// A closed journal cannot be torn, so half a record at its end shows a cut even if its length is not known.
    pub(super) fn may_be_torn(&self, path: &str) -> bool {
        !self.closed.contains(path)
    }

    /// Fails if a file is missing whose path starts with `prefix`.
    pub(super) fn require(&self, prefix: &str) -> Result<(), StoreError> {
        match self.missing.iter().find(|path| path.starts_with(prefix)) {
            Some(path) => Err(StoreError::Missing { path: path.clone() }),
            None => Ok(()),
        }
    }
}

/// Returns whether the folder has had a cluster's catalog, even if that is gone.
pub fn lists_cluster_files(disk: &dyn Disk) -> Result<bool, StoreError> {
    Ok(KnownFiles::read(disk)?.lengths.keys().any(|path| path.starts_with(CLUSTER)))
}

/// Call it before the folder stops being a node's. From here on, it counts as left by a crash.
pub fn forget_cluster_files(disk: &dyn Disk) -> Result<(), StoreError> {
    forget_files(disk, |path| path.starts_with(CLUSTER))
}

/// Accepts that the missing files are lost. From here on, the folder counts as left by a crash.
pub fn give_up_missing_files(disk: &dyn Disk) -> Result<(), StoreError> {
    let missing = BTreeSet::from_iter(KnownFiles::read(disk)?.missing);
    forget_files(disk, |path| missing.contains(path))
}

/// Call it before a stopped broker's files are replaced or moved. The next start lists those that it finds.
pub(super) fn forget_files(disk: &dyn Disk, is_concerned: impl Fn(&str) -> bool) -> Result<(), StoreError> {
    // A lost record may have said that something was delivered.
    forget_clean_stop(disk)?;
    distrust_windows(disk)?;
    create_manifest(disk)?;
    let (manifest, file) = (disk.read(MANIFEST).at(MANIFEST)?, disk.open(MANIFEST).at(MANIFEST)?);
    for (offset, path, _) in slots::decode_all(&manifest) {
        if is_concerned(path) {
            file.write_all_at(&FREE_SLOT, offset).at(MANIFEST)?;
        }
    }
    file.sync().at(MANIFEST)
}
