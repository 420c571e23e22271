//! Limits the rate of the audit log, and keeps its latest records.
//!
//! Both go by source, so that a busy source can displace only its own events.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::AuditRecord;
use crate::{audit::Class, model::Name};

const RECORDS_MAX: usize = 1000;

/// One kind of event of one user. A client cannot invent sources, because only existing users are named.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub(super) class: Class,
    pub(super) key: &'static str,
    pub(super) route: Option<Arc<str>>,
    pub(super) user: Name,
}

#[derive(Default)]
pub(super) struct History {
    rates: HashMap<Source, Rate>,
    /// Each record comes with its number among all records. No list is empty.
    records: HashMap<Source, VecDeque<(u64, Arc<AuditRecord>)>>,
    added: u64,
    kept: usize,
}

struct Rate {
    /// The source may log a whole burst again from this time on. Each event puts it off by one interval.
    rested_at: Instant,
    suppressed: u64,
    /// The last suppressed event came from here.
    peer: Option<SocketAddr>,
}

/// Returns how many events a source may log at once, and the interval at which it may go on after those.
fn allowance(class: Class) -> (u32, Duration) {
    match class {
        Class::Administration => (10_000, Duration::from_millis(100)),
        Class::Topology => (1000, Duration::from_secs(1)),
        Class::Temporary | Class::Refusal | Class::Activity => (100, Duration::from_secs(1)),
    }
}

impl History {
    /// Returns whether the source may log another event. If not, the event is counted.
    pub(super) fn admit(&mut self, source: &Source, peer: Option<SocketAddr>, now: Instant) -> bool {
        let rate = self.rates.entry(source.clone()).or_insert(Rate { rested_at: now, suppressed: 0, peer: None });
        let (burst, interval) = allowance(source.class);
        let rested_at = rate.rested_at.max(now) + interval;
        if rested_at > now + interval * burst {
            rate.suppressed += 1;
            rate.peer = peer;
            return false;
        }
        rate.rested_at = rested_at;
        true
    }

    /// Lists each source that has had events suppressed, with their number and the address of the last.
    pub(super) fn take_suppressed(&mut self, now: Instant) -> Vec<(Source, u64, Option<SocketAddr>)> {
        let limited = self.rates.iter_mut().filter(|(_, rate)| rate.suppressed > 0);
        let counts =
            limited.map(|(source, rate)| (source.clone(), mem::take(&mut rate.suppressed), rate.peer)).collect();
        self.rates.retain(|_, rate| rate.rested_at > now);
        counts
    }

    /// When the history is full, the source that has the most records loses its oldest.
    pub(super) fn keep(&mut self, source: &Source, record: AuditRecord) {
        self.added += 1;
        self.records.entry(source.clone()).or_default().push_back((self.added, Arc::new(record)));
        if self.kept < RECORDS_MAX {
            self.kept += 1;
            return;
        }
        if let Some(largest) = self.records.values_mut().max_by_key(|list| (list.len(), Reverse(list[0].0))) {
            largest.pop_front();
            if largest.capacity() > 2 * largest.len() {
                largest.shrink_to_fit();
            }
            if largest.is_empty() {
                self.records.retain(|_, list| !list.is_empty());
            }
        }
    }

    pub(super) fn records(&self) -> Vec<Arc<AuditRecord>> {
        let mut numbered: Vec<_> = self.records.values().flatten().collect();
        numbered.sort_unstable_by_key(|(number, _)| *number);
        numbered.into_iter().map(|(_, record)| record.clone()).collect()
    }
}
