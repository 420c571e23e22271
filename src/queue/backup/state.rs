//! Tells a backup which messages a queue still has, and what a restart would remember about them.

use std::ops::Range;

use crate::{
    mail::{BackupReply, encode_to},
    queue::{levels::Levels, metadata::metadata_of},
    store::{LogId, LogState, PageState, QueueMetadata},
};

/// An answer ends with the page that passes this much work, so that the shard soon turns to other queues. A range
/// counts as one, and so does each position of a page with holes.
const WORK_MAX: usize = 16_384;

/// Describes the first of `positions`, which are of one log. It loads nothing.
pub(super) fn describe(positions: Range<u64>, levels: &Levels, clock_offset: i64) -> BackupReply {
    // The delivery counts name every message that was delivered, so the window is closed.
    let metadata = QueueMetadata { window_ends: Some(Vec::new()), ..metadata_of(levels, 1, clock_offset) };
    let mut state =
        LogState { metadata, pages: Vec::new(), delivery_counts: Vec::new(), parked: Vec::new(), retries: Vec::new() };
    let mut next = positions.end;
    let id = LogId::of(positions.start);
    if let Some(log) = levels.logs().find(|log| log.id() == id) {
        let level = levels.all().iter().find(|level| level.log().id() == id);
        let mut positions_scanned = 0;
        for (page, measure) in log.measure(positions.clone()) {
            let page = page.start.max(positions.start)..page.end.min(positions.end);
            let ranges = state.pages.len() + state.delivery_counts.len() + state.parked.len() + state.retries.len();
            if positions_scanned + ranges > WORK_MAX {
                next = page.start;
                break;
            }
            if measure.messages == page.end - page.start {
                state.pages.push(PageState::full(page.clone()));
            } else {
                positions_scanned += (page.end - page.start) as usize;
                state.pages.push(PageState::with_holes(page.clone(), log.runs_among(page.clone())));
            }
            let Some(level) = level else { continue };
            state.retries.extend(level.retries_among(page.clone()));
            state.delivery_counts.extend(level.delivered_among(page.clone()));
            let (parked, _) = level.parked.partition(page);
            state.parked.extend(parked);
        }
    }
    let mut encoded = Vec::new();
    encode_to(&mut encoded, &state);
    BackupReply::State { state: encoded.into(), next }
}
