//! Rate-limits the log, so that many clients, or one in a loop, cannot flood it.

use std::{
    collections::HashMap,
    fmt, io, mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use tracing::{Event, Subscriber, callsite::Identifier, field::Field};
use tracing_subscriber::{Layer, layer::Context};

use crate::admin::AUDIT_LOG_TARGET;

/// The most lines that one call site may log in a period.
const LINES_MAX: u64 = 100;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct Throttle(Arc<Mutex<HashMap<Identifier, CallSite>>>);

#[derive(Default)]
struct CallSite {
    lines: u64,
    /// The message is recorded when the first line is suppressed.
    message: String,
}

impl Throttle {
    /// Starts a thread that reports the suppressed lines after each period.
    pub(super) fn start() -> io::Result<Self> {
        let throttle = Self::default();
        let own = throttle.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                thread::sleep(PERIOD);
                let sites = mem::take(&mut *own.sites());
                for CallSite { lines, message } in sites.into_values().filter(|site| site.lines > LINES_MAX) {
                    tracing::warn!(like = message, count = lines - LINES_MAX, "left lines out of the log");
                }
            }
        })?;
        Ok(throttle)
    }

    fn sites(&self) -> MutexGuard<'_, HashMap<Identifier, CallSite>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Inner: Subscriber> Layer<Inner> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, Inner>) -> bool {
        // The audit trail has limits of its own, under which one client cannot displace the lines about another.
        if event.metadata().target() == AUDIT_LOG_TARGET {
            return true;
        }
        let mut sites = self.sites();
        let site = sites.entry(event.metadata().callsite()).or_default();
        site.lines += 1;
        if site.lines == LINES_MAX + 1 {
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    site.message = format!("{value:?}");
                }
            });
        }
        site.lines <= LINES_MAX
    }
}
