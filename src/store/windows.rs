//! Says whether the delivery windows in the journals can be trusted.
//!
//! Consumers must go on while the disk is full, and so beyond the last window that it took. Removing a file takes no
//! room. So each series of journals has an empty marker file, which goes before any such delivery. Recovery trusts no
//! window while any journal lacks its marker.

use std::collections::VecDeque;

use super::{Disk, JournalSeries, Report, StoreError, error::AtPath, layout::WINDOWS};
use crate::model::QueueAddress;

/// This is the shard's side of the protocol.
#[derive(Default)]
pub struct Windows {
    /// The report with this number has voided the windows, until the journal takes writes again.
    voided_by: Option<u64>,
    /// That number moves here once the next append has windows that cover all deliveries so far.
    pub(super) restored_after: Option<u64>,
    synced: u64,
    /// Each queue comes with the serial of the append that has its window.
    pub(super) waiting: VecDeque<(u64, QueueAddress)>,
}

/// This is the journal writer's side of the protocol.
pub(super) struct Marker {
    series: JournalSeries,
    exists: bool,
    times_voided: u64,
    /// The shard may be delivering without windows.
    is_void: bool,
}

impl Windows {
    /// While windows are not enforced, a queue delivers without one.
    pub fn are_enforced(&self) -> bool {
        self.voided_by.is_none()
    }

    /// Returns the serial of the last append that is known to be on the disk.
    pub fn synced(&self) -> u64 {
        self.synced
    }

    pub fn void(&mut self, number: u64) {
        self.voided_by = Some(number);
    }

    /// Returns whether windows are enforced again. Each queue must then record its own in the next append.
    pub fn journaled(&mut self, serial: u64) -> bool {
        self.synced = serial;
        let voided_by = self.voided_by.take();
        self.restored_after = voided_by.or(self.restored_after);
        voided_by.is_some()
    }

    /// Returns a queue that need not wait any more.
    pub fn next_to_resume(&mut self) -> Option<QueueAddress> {
        let is_due = |(append, _): &mut (u64, _)| *append <= self.synced || self.voided_by.is_some();
        self.waiting.pop_front_if(is_due).map(|(_, queue)| queue)
    }
}

impl Marker {
    pub(super) fn new(series: JournalSeries) -> Self {
        Self { series, exists: false, times_voided: 0, is_void: false }
    }

    /// Call it before any write, so that no journal is on the disk before its marker.
    pub(super) fn create_if_due(&mut self, disk: &dyn Disk) -> Result<(), StoreError> {
        if !self.exists && !self.is_void && self.series.shard != JournalSeries::OF_CATALOG {
            let path = marker_of(&self.series.path(0, 0));
            disk.create(&path).and_then(|_| disk.sync_folder(WINDOWS)).at(&path)?;
            self.exists = true;
        }
        Ok(())
    }

    /// Call it when the journal has failed. Without the report, the shard's deliveries go on waiting for their windows.
    pub(super) fn void(&mut self, disk: &dyn Disk) -> Option<Report> {
        if self.series.shard == JournalSeries::OF_CATALOG {
            return None;
        }
        self.exists = false;
        // The shard's last windows may be in the journals of an earlier run.
        let (own, of_this_run) =
            (marker_of(&self.series.path(0, 0)), format!("{WINDOWS}/{:016x}-", self.series.incarnation));
        remove_markers(disk, |path| path == own || !path.starts_with(&of_this_run)).ok()?;
        self.is_void = true;
        self.times_voided += 1;
        Some(Report::WindowsVoided { number: self.times_voided })
    }

    /// Call it once an append is synced whose windows cover all that was delivered after the report with this number.
    pub(super) fn restore(&mut self, number: u64) {
        self.is_void &= number != self.times_voided;
    }
}

/// Returns whether the windows in `journals` can be trusted, and the markers that no journal needs.
pub(super) fn read_markers(disk: &dyn Disk, journals: &[String]) -> Result<(bool, Vec<String>), StoreError> {
    let mut markers = disk.list(WINDOWS).at(WINDOWS)?;
    // The metadata that an upgrade adds has no windows.
    let of_upgrade = marker_of(&JournalSeries::OF_UPGRADE.path(0, 0));
    let needed: Vec<_> = journals.iter().map(|journal| marker_of(journal)).filter(|it| *it != of_upgrade).collect();
    let are_trusted = needed.iter().all(|marker| markers.contains(marker));
    markers.retain(|marker| !needed.contains(marker));
    Ok((are_trusted, markers))
}

/// A repair calls this, since it may lose the latest window.
pub(super) fn distrust_windows(disk: &dyn Disk) -> Result<(), StoreError> {
    if disk.list(WINDOWS).at(WINDOWS)?.is_empty() { Ok(()) } else { remove_markers(disk, |_| true) }
}

fn remove_markers(disk: &dyn Disk, is_concerned: impl Fn(&str) -> bool) -> Result<(), StoreError> {
    for path in disk.list(WINDOWS).at(WINDOWS)?.iter().filter(|path| is_concerned(path)) {
        disk.remove(path).at(path)?;
    }
    disk.sync_folder(WINDOWS).at(WINDOWS)
}

/// A journal's name starts with its run and its shard.
fn marker_of(journal: &str) -> String {
    let name = journal.rsplit('/').next().unwrap_or(journal);
    format!("{WINDOWS}/{}", name.split('-').take(2).collect::<Vec<_>>().join("-"))
}
