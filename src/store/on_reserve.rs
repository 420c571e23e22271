//! Keeps messages out of a journal that goes on in spares, so that the reserve is left for freeing space.

use std::{mem, sync::Arc};

use super::{Append, Disk, Report, job::MessageSet, record::separate_messages};
use crate::model::Timestamp;

/// A journal has this state from when it finds the disk full until the disk has room again.
#[derive(Default)]
pub(super) struct OnReserve {
    /// These records of new messages wait for the disk to have room.
    pub(super) messages: Vec<u8>,
    /// This has each of them, unless it may have been confirmed.
    pub(super) unconfirmed: MessageSet,
    pub(super) has_reported_messages: bool,
    /// These records are synced in the current spare. A spare is mostly padding by the time that it is full, so they
    /// are written again in the next, and it returns to the reserve.
    pub(super) synced: Vec<u8>,
    /// At this time the disk is next checked for room.
    pub(super) check_at: Timestamp,
}

impl OnReserve {
    /// Takes the new messages out of `append`. A checkpoint may have begun before the disk filled, so its copies are
    /// dropped if they are too large, and a report says so.
    pub(super) fn take_messages(&mut self, append: &mut Append, disk: &dyn Disk) -> Option<Report> {
        let (records, step) = (mem::take(&mut append.records), append.copies.clone());
        self.take_new_messages(&records[..step.start], append);

        let (start, mut copies_size) = (append.records.len(), 0);
        separate_messages(&records[step.clone()], &mut append.records, |_, _, copy| copies_size += copy.len() as u64);
        let keeps_copies = disk.reserve().can_afford(disk, copies_size);
        if keeps_copies {
            append.records.truncate(start);
            append.records.extend_from_slice(&records[step.clone()]);
        }
        append.copies = start..append.records.len();

        self.take_new_messages(&records[step.end..], append);
        (!keeps_copies).then_some(Report::CopiesRefused)
    }

    /// Adds the rest of `records` to `append`.
    fn take_new_messages(&mut self, records: &[u8], append: &mut Append) {
        separate_messages(records, &mut append.records, |queue, position, message| {
            self.messages.extend_from_slice(message);
            if append.is_reported {
                self.has_reported_messages = true;
            } else {
                Arc::make_mut(&mut self.unconfirmed).insert((queue, position));
            }
        });
    }
}
