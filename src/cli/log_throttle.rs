//! Keeps a crowd of clients, or one in a loop, from flooding the log.

use std::{
    collections::HashMap,
    fmt, io, mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use tracing::{Event, Subscriber, callsite::Identifier, field::Field};
use tracing_subscriber::{Layer, layer::Context};

/// Of each kind, in a period.
const LINES_MAX: u64 = 100;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct Throttle(Arc<Mutex<HashMap<Identifier, Kind>>>);

#[derive(Default)]
struct Kind {
    lines: u64,
    /// Known once a line is left out.
    message: String,
}

impl Throttle {
    /// Its thread says after each period what was left out.
    pub(super) fn start() -> io::Result<Self> {
        let throttle = Self::default();
        let own = throttle.clone();
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                thread::sleep(PERIOD);
                let kinds = mem::take(&mut *own.kinds());
                for Kind { lines, message } in kinds.into_values().filter(|kind| kind.lines > LINES_MAX) {
                    tracing::warn!(like = message, count = lines - LINES_MAX, "left lines out of the log");
                }
            }
        })?;
        Ok(throttle)
    }

    fn kinds(&self) -> MutexGuard<'_, HashMap<Identifier, Kind>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Inner: Subscriber> Layer<Inner> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, Inner>) -> bool {
        let mut kinds = self.kinds();
        let kind = kinds.entry(event.metadata().callsite()).or_default();
        kind.lines += 1;
        if kind.lines == LINES_MAX + 1 {
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    kind.message = format!("{value:?}");
                }
            });
        }
        kind.lines <= LINES_MAX
    }
}
