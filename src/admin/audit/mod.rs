//! The audit trail. It logs each event, keeps the recent ones, and has them published to `amq.rabbitmq.event`.
//!
//! Whichever thread has an event records it at once. So nothing stands between an event and the log that could fill up.

mod headers;
mod history;
mod publisher;
mod record;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use arc_swap::ArcSwap;

pub(super) use self::record::AuditRecord;
pub use self::record::LOG_TARGET;
use self::{
    history::{History, Source},
    publisher::Backlog,
};
use super::Operator;
use crate::{
    audit::{Actor, AuditEvent, Class},
    catalog::Catalog,
    model::Timestamp,
};

/// What has been left out is reported this often.
const REPORT_PERIOD: Duration = Duration::from_secs(10);

tokio::task_local! {
    /// The user whose HTTP request this task serves.
    pub(super) static ACTOR: Actor;
}

pub struct AuditTrail {
    catalog: Arc<ArcSwap<Catalog>>,
    history: Mutex<History>,
    backlog: Backlog,
}

/// Returns the broker itself if this task serves no request.
pub(super) fn current_actor() -> Actor {
    ACTOR.try_with(Actor::clone).unwrap_or_default()
}

impl AuditTrail {
    pub fn new(catalog: Arc<ArcSwap<Catalog>>) -> Self {
        Self { catalog, history: Mutex::default(), backlog: Backlog::new() }
    }

    #[inline]
    pub fn record(&self, events: impl IntoIterator<Item = AuditEvent>) {
        for event in events {
            self.record_one(event, None);
        }
    }

    /// Each HTTP `route` has a rate limit of its own.
    pub(super) fn record_one(&self, event: AuditEvent, route: Option<Arc<str>>) {
        let time = wall_time();
        if event.class != Class::Activity {
            let source = Source { class: event.class, key: event.key, route, user: event.by.user.clone() };
            let is_admitted = self.history().admit(&source, event.by.peer, Instant::now());
            if is_admitted {
                let record = AuditRecord::of(&event, time);
                record.log();
                self.history().keep(&source, record);
            }
        }
        if event.is_published && self.catalog.load().has_event_subscribers() {
            self.backlog.add(event, time);
        }
    }

    /// Says how many events were not logged, or not published, since the last call.
    pub fn report_omissions(&self) {
        let (suppressed, dropped) = (self.history().take_suppressed(Instant::now()), self.backlog.take_dropped());
        for (source, count, peer) in suppressed {
            let by = Actor { user: source.user.clone(), peer };
            let event = AuditEvent::new("audit.suppressed", source.class, &by).text("like", source.key);
            let event = source.route.iter().fold(event, |event, route| event.text("route", route));
            let record = AuditRecord::of(&event.number("count", count), wall_time());
            record.log();
            self.history().keep(&source, record);
        }
        if dropped > 0 {
            let event = AuditEvent::new("audit.unpublished", Class::Administration, &Actor::default());
            self.record([event.number("count", dropped).unpublished()]);
        }
    }

    /// Lists the records that this node has kept, the oldest first.
    pub(super) fn recent(&self) -> Vec<Arc<AuditRecord>> {
        self.history().records()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Operator {
    /// Publishes events and reports omissions, for as long as the runtime lives.
    pub async fn run_audit_trail(self: Arc<Self>) {
        let reporting = async {
            loop {
                tokio::time::sleep(REPORT_PERIOD).await;
                self.handles.audit().report_omissions();
            }
        };
        tokio::join!(publisher::run(&self), reporting);
    }
}

fn wall_time() -> Timestamp {
    Timestamp::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
