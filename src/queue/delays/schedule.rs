//! Merges a queue's delay logs into the order in which their messages are due.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    log::{EntryView, Log},
    model::{Due, Timestamp},
    queue::internal_logs::InternalLogs,
    store::{LogId, Store},
};

/// In a sorted log this is a lower bound, until the message has been read.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) due: Due,
    pub(super) position: u64,
}

/// The answer needs a message that is being loaded, or that is proposed and not yet applied. A dispatch follows either.
pub(in crate::queue) struct Pending;

#[derive(Clone, Default)]
pub(super) struct Schedule {
    /// This has every message of the unsorted log, and the head of each sorted one.
    places: BTreeSet<Place>,
    /// These are the sorted logs with any message that has not been taken.
    sorted: BTreeMap<LogId, Rest>,
    /// An earlier run or leader has left these positions of the unsorted log, and they have not been read yet.
    unread: Range<u64>,
    /// An operator has taken these from behind the head of a sorted log, which may still have them.
    skipped: BTreeSet<u64>,
}

#[derive(Clone, Copy)]
struct Rest {
    head: Place,
    /// This includes the messages that are proposed.
    end: u64,
}

impl Schedule {
    pub(super) fn of(logs: &InternalLogs) -> Self {
        let mut schedule = Self::default();
        for log in logs.with_delayed_messages().filter(|log| !log.positions().is_empty()) {
            if log.id().is_sorted() {
                let head = Place { due: Due::default(), position: log.positions().start };
                schedule.places.insert(head);
                schedule.sorted.insert(log.id(), Rest { head, end: log.end() });
            } else {
                schedule.unread = log.positions();
            }
        }
        schedule
    }

    /// No message is due before this time. It is 0 while a message that could be the first has not been read.
    pub(super) fn first_time(&self) -> Option<Timestamp> {
        if self.unread.is_empty() { self.places.first().map(|place| place.due.at) } else { Some(Timestamp::default()) }
    }

    /// Gives the head of each sorted log, and about how many messages that has.
    pub(super) fn heads(&self) -> impl ExactSizeIterator<Item = (Place, u64)> {
        self.sorted.values().map(|rest| (rest.head, rest.end - rest.head.position))
    }

    pub(super) fn head_of(&self, log: LogId) -> Option<Place> {
        self.sorted.get(&log).map(|rest| rest.head)
    }

    /// The earliest comes first.
    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        self.places.iter().copied()
    }

    /// Adds the last message of its log.
    pub(super) fn add(&mut self, place: Place) {
        let log = LogId::of(place.position);
        if let Some(rest) = self.sorted.get_mut(&log) {
            rest.end = place.position + 1;
            return;
        }
        if log.is_sorted() {
            self.sorted.insert(log, Rest { head: place, end: place.position + 1 });
        }
        self.places.insert(place);
    }

    /// Reads what an earlier run or leader has left unsorted, and tells `visit` each position and size. Nothing else is of use
    /// until this has succeeded.
    pub(super) fn read_unsorted(
        &mut self,
        logs: &mut InternalLogs,
        store: &mut Store,
        mut visit: impl FnMut(u64, usize),
    ) -> Result<(), Pending> {
        while !self.unread.is_empty() {
            let log = logs.get_or_add(LogId::UNSORTED);
            self.unread.start = log.next_message(self.unread.start).unwrap_or(self.unread.end);
            if !self.unread.is_empty() {
                log.load_page(self.unread.start, store);
                for entry in log.peek(self.unread.clone()).ok_or(Pending)?.entries() {
                    self.places.insert(Place { due: due_of(entry), position: self.unread.start });
                    visit(self.unread.start, entry.message.size());
                    self.unread.start += 1;
                }
            }
        }
        Ok(())
    }

    /// Gives the earliest message from the place `from` on that `is_wanted` by its position, if that is due by `time`.
    /// The message is in memory. This moves `from` past the others.
    pub(super) fn find(
        &mut self,
        from: &mut Place,
        time: Timestamp,
        is_wanted: impl Fn(u64) -> bool,
        logs: &mut InternalLogs,
        store: &mut Store,
    ) -> Result<Option<Place>, Pending> {
        if !self.unread.is_empty() {
            return Err(Pending);
        }
        loop {
            let next = self.places.range(*from..).find(|place| is_wanted(place.position)).copied();
            let Some(place) = next.filter(|place| place.due.at <= time) else { return Ok(None) };
            *from = place;
            let actual = self.locate(place, logs.get_or_add(LogId::of(place.position)), store)?;
            if actual == Some(place) {
                return Ok(actual);
            }
            self.replace(place, actual);
        }
    }

    /// Gives the place of the message at `position`, unless that has been taken. The message is in memory.
    pub(super) fn find_position(
        &self,
        position: u64,
        logs: &mut InternalLogs,
        store: &mut Store,
    ) -> Result<Option<Place>, Pending> {
        let id = LogId::of(position);
        if !id.has_delayed_messages() || logs.get(id).is_none_or(|log| log.next_message(position) != Some(position)) {
            return Ok(None);
        }
        let place = read(position, logs.get_or_add(id), store).filter(|_| self.unread.is_empty()).ok_or(Pending)?;
        let is_there = match self.sorted.get(&id) {
            Some(rest) => rest.head.position <= position && !self.skipped.contains(&position),
            None => self.places.contains(&place),
        };
        Ok(is_there.then_some(place))
    }

    /// Removes a place that [`find`](Self::find) has just given.
    pub(super) fn take(&mut self, place: Place, logs: &InternalLogs) {
        let (id, position) = (LogId::of(place.position), place.position + 1);
        let next = self.sorted.get(&id).filter(|rest| position < rest.end).map(|_| {
            let in_memory = logs.get(id).and_then(|log| log.peek(position..position + 1));
            Place { due: in_memory.map_or(place.due, |run| due_of(run.first_entry())), position }
        });
        self.replace(place, next);
    }

    /// Removes a place that [`find_position`](Self::find_position) has just given.
    pub(super) fn take_out_of_turn(&mut self, place: Place, logs: &InternalLogs) {
        let Some(head) = self.head_of(LogId::of(place.position)) else { return self.replace(place, None) };
        let is_present = |position: &u64| {
            logs.get(LogId::of(*position)).is_some_and(|log| log.next_message(*position) == Some(*position))
        };
        self.skipped.retain(is_present);
        self.skipped.insert(place.position);
        // The head may be this message, so it is looked up again at once.
        self.replace(head, Some(Place { due: Due::default(), ..head }));
    }

    /// Gives the message that a place stands for, or `None` if there is none any more.
    fn locate(&self, place: Place, log: &mut Log, store: &mut Store) -> Result<Option<Place>, Pending> {
        let end = self.sorted.get(&log.id()).map_or(place.position + 1, |rest| rest.end);
        let mut next = log.next_message(place.position);
        while let Some(skipped) = next.filter(|position| self.skipped.contains(position)) {
            next = log.next_message(skipped + 1);
        }
        match next.filter(|position| *position < end) {
            Some(position) => read(position, log, store).map(Some).ok_or(Pending),
            None if log.end() < end => Err(Pending),
            None => Ok(None),
        }
    }

    fn replace(&mut self, place: Place, next: Option<Place>) {
        self.places.remove(&place);
        let log = LogId::of(place.position);
        let Some(next) = next else {
            self.sorted.remove(&log);
            return;
        };
        self.places.insert(next);
        if let Some(rest) = self.sorted.get_mut(&log) {
            rest.head = next;
        }
    }
}

/// Has the message at `position` loaded, if it is paged out.
pub(super) fn load(position: u64, log: &mut Log, store: &mut Store) {
    if log.id().is_sorted() {
        log.read(position..position + 1, store);
        log.read_ahead(position, store);
    } else if log.paged_out_size(position).is_some() {
        // Its neighbours will be needed in no particular order.
        log.load_page(position, store);
    }
}

fn read(position: u64, log: &mut Log, store: &mut Store) -> Option<Place> {
    load(position, log, store);
    Some(Place { due: due_of(log.peek(position..position + 1)?.first_entry()), position })
}

fn due_of(entry: EntryView<'_>) -> Due {
    entry.message.envelope().due().unwrap_or_default()
}
