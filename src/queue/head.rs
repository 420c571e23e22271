//! Finds the `timestamp` property of a queue's first message, which may be unacknowledged but not parked.

use std::cell::Cell;

use serde::{Deserialize, Serialize};

use super::{level::PriorityLevel, levels::Levels};
use crate::store::Store;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HeadTimestamp {
    /// `None` means that there is no message, or that it lacks the property.
    Known(Option<u64>),
    /// The message has to be loaded first.
    OnDisk,
}

/// The position and the timestamp that were last found. With these, a message that is paged out again needs no load.
#[derive(Default)]
pub(super) struct LastHead(Cell<Option<(u64, Option<u64>)>>);

pub(super) fn timestamp(levels: &Levels) -> HeadTimestamp {
    let Some((level, position)) = find(levels) else { return HeadTimestamp::Known(None) };
    if let Some((_, timestamp)) = levels.last_head.0.get().filter(|(last, _)| *last == position) {
        return HeadTimestamp::Known(timestamp);
    }
    let Some(run) = level.log().peek(position..position + 1) else { return HeadTimestamp::OnDisk };
    let timestamp = run.first_entry().message.properties().timestamp;
    levels.last_head.0.set(Some((position, timestamp)));
    HeadTimestamp::Known(timestamp)
}

/// Works like [`timestamp`], but has the message loaded if need be.
pub(super) fn read_timestamp(levels: &mut Levels, store: &mut Store) -> HeadTimestamp {
    if timestamp(levels) == HeadTimestamp::OnDisk
        && let Some((_, position)) = find(levels)
    {
        levels.holding(position).log_mut().load_little(position, store);
    }
    // A message that another queue has in memory is loaded at once.
    timestamp(levels)
}

fn find(levels: &Levels) -> Option<(&PriorityLevel, u64)> {
    levels.all().iter().find_map(|level| {
        let mut position = level.log().next_message(0)?;
        while let Some(parked) = level.parked.all().get(&position) {
            position = level.log().next_message(parked.end)?;
        }
        Some((level, position))
    })
}
