//! Limits the rate of the audit log, and keeps its latest records.
//!
//! Both go by source, so that a busy source can displace only its own events.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::AuditRecord;
use crate::{audit::Class, model::Name};

const RECORDS_MAX: usize = 1000;
/// In a full history, a user who has more records than this loses one before anybody else does.
const USER_SHARE: usize = 100;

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
    records: VecDeque<(Source, Arc<AuditRecord>)>,
    /// This has the number of records by user and source. No count is 0.
    counts: HashMap<Name, HashMap<Source, usize>>,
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

impl Source {
    /// Returns the user whose share of the history this takes. Anybody can fail a login in any user's name, so all
    /// refusals have one share together.
    fn owner(&self) -> Name {
        if self.class == Class::Refusal { Name::default() } else { self.user.clone() }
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

    pub(super) fn keep(&mut self, source: &Source, record: AuditRecord) {
        self.records.push_back((source.clone(), Arc::new(record)));
        *self.counts.entry(source.owner()).or_default().entry(source.clone()).or_default() += 1;
        if self.records.len() > RECORDS_MAX {
            let busiest = self.busiest_source();
            let index = busiest.and_then(|busiest| self.records.iter().position(|(own, _)| own == busiest));
            self.remove(index.unwrap_or(0));
        }
    }

    /// Lists the records, the oldest first.
    pub(super) fn records(&self) -> Vec<Arc<AuditRecord>> {
        self.records.iter().map(|(_, record)| record.clone()).collect()
    }

    /// Returns the largest source of the user who has the most records, if that user has more than its share.
    fn busiest_source(&self) -> Option<&Source> {
        let totals = self.counts.values().map(|sources| (sources.values().sum::<usize>(), sources));
        let (_, sources) = totals.filter(|(total, _)| *total > USER_SHARE).max_by_key(|(total, _)| *total)?;
        sources.iter().max_by_key(|(_, count)| **count).map(|(it, _)| it)
    }

    fn remove(&mut self, index: usize) {
        let Some((source, _)) = self.records.remove(index) else { return };
        let Some(sources) = self.counts.get_mut(&source.owner()) else { return };
        if let Some(count) = sources.remove(&source).filter(|count| *count > 1) {
            sources.insert(source, count - 1);
        } else if sources.is_empty() {
            self.counts.remove(&source.owner());
        }
    }
}
