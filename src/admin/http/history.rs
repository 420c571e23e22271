//! Serves the history: as columns for charts, and as the `samples` that RabbitMQ adds to an object.

use std::time::Duration;

use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, auth::Role, call::found};
use crate::{
    admin::history::{COUNTERS, DEPTHS, Figures, Histories, History, TIERS, WHOLE_BROKER},
    catalog::{QueueEntry, Vhost},
    model::Timestamp,
};

const AGE_DEFAULT: Duration = Duration::from_hours(1);
const SAMPLES_MAX: u32 = 10_000;

/// What a history is about. It is made from objects that the user may see.
pub(super) enum Subject {
    Queue(u64),
    /// The sum of these vhosts.
    Vhosts(Vec<u64>),
}

/// The times for which a request wants RabbitMQ's `samples`.
struct Range {
    age: u32,
    increment: u32,
}

pub(super) async fn of_overview(call: Call) -> ApiResult {
    columns(&call, &Subject::overview(&call))
}

pub(super) async fn of_queue(call: Call) -> ApiResult {
    columns(&call, &Subject::queue(call.queue()?))
}

pub(super) async fn of_shards(call: Call) -> ApiResult {
    let (now, age) = (call.operator.handles.now(), age(&call)?);
    let history = &call.operator.histories().shards;
    let times = history.times(&[0], now, age);
    let busy = call.operator.shards().map(|shard| {
        let samples = Vec::from_iter(times.iter().map(|time| history.value(shard.into(), *time)));
        let shares = between(&times, &samples, |before, after, elapsed| {
            Some(after.saturating_sub(*before).div_duration_f64(elapsed).min(1.0))
        });
        shares.into_iter().map(|share| share.map(rounded)).collect::<Json>()
    });
    found(json!({ "now": now, "timestamps": times, "busy": busy.collect::<Json>() }))
}

/// Returns the ages, in seconds, beyond which samples get coarser or go.
pub(super) fn retention_policies() -> Json {
    let ages = TIERS.map(|tier| tier.age.as_secs());
    json!({ "global": ages, "basic": ages, "detailed": [] })
}

impl Subject {
    /// This covers the same vhosts as the overview's totals do.
    pub(super) fn overview(call: &Call) -> Self {
        if call.has_role(Role::Monitoring) {
            return Self::Vhosts(vec![WHOLE_BROKER]);
        }
        Self::Vhosts(call.catalog.vhosts().filter(|vhost| call.may_see(vhost)).map(|vhost| vhost.id).collect())
    }

    pub(super) fn vhost(vhost: &Vhost) -> Self {
        Self::Vhosts(vec![vhost.id])
    }

    pub(super) fn queue(queue: &QueueEntry) -> Self {
        Self::Queue(queue.address.id())
    }

    fn history<'a>(&self, histories: &'a Histories) -> &'a History<Figures> {
        match self {
            Self::Queue(_) => &histories.queues,
            Self::Vhosts(_) => &histories.vhosts,
        }
    }

    fn figures(&self, history: &History<Figures>, round: Timestamp) -> Figures {
        self.keys().iter().filter_map(|key| history.value(*key, round)).reduce(Figures::plus).unwrap_or_default()
    }

    fn keys(&self) -> &[u64] {
        match self {
            Self::Queue(id) => std::slice::from_ref(id),
            Self::Vhosts(ids) => ids,
        }
    }
}

impl Call {
    /// Adds what `lengths_age` and `msg_rates_age` ask for to a queue, a vhost or the overview.
    pub(super) fn with_samples(&self, mut object: Json, subject: &Subject) -> Result<Json, ApiError> {
        let (now, histories) = (self.operator.handles.now(), self.operator.histories());
        let history = subject.history(&histories);
        let read = |range: Range| {
            let mut rounds = Vec::from_iter(range.times(now).filter_map(|time| history.round_at(time)));
            rounds.dedup();
            Vec::from_iter(rounds.into_iter().map(|round| (round, subject.figures(history, round))))
        };
        if let Some(samples) = Range::named(self, "lengths")?.map(read) {
            let depths = if object["queue_totals"].is_object() { &mut object["queue_totals"] } else { &mut object };
            for (index, name) in DEPTHS.into_iter().enumerate() {
                add_samples(depths, name, &samples, |figures| Some(figures.depth?.0[index].into()));
            }
        }
        if let Some(samples) = Range::named(self, "msg_rates")?.map(read)
            && let Some(stats) = object.get_mut("message_stats")
        {
            // A client takes differences, so it gets no samples from before the counters were last reset.
            let newest = samples.iter().find_map(|(_, figures)| figures.counts);
            for (index, (name, _)) in COUNTERS.into_iter().enumerate() {
                add_samples(stats, name, &samples, |figures| {
                    Some(figures.counts.filter(|counts| newest.is_some_and(|it| it.continues(counts)))?.values[index])
                });
            }
        }
        Ok(object)
    }
}

impl Range {
    /// As in RabbitMQ, either parameter has no effect without the other.
    fn named(call: &Call, prefix: &str) -> Result<Option<Self>, ApiError> {
        let (age, increment) = (format!("{prefix}_age"), format!("{prefix}_incr"));
        match (call.option::<u32>(&age)?, call.option::<u32>(&increment)?) {
            (Some(age), Some(increment @ 1..)) if age / increment <= SAMPLES_MAX => Ok(Some(Self { age, increment })),
            (Some(_), Some(_)) => Err(ApiError::bad_request(format_args!(
                "{increment} must be at least 1, and {age} at most {SAMPLES_MAX} times as large"
            ))),
            _ => Ok(None),
        }
    }

    /// The newest comes first. It is the present, so that the latest round is always among the samples.
    fn times(&self, now: Timestamp) -> impl Iterator<Item = Timestamp> {
        let increment = Duration::from_secs(self.increment.into());
        (0..=self.age / self.increment).map(move |index| now.before(increment * index))
    }
}

/// Leaves out the times for which `read` has no figure.
fn add_samples(
    object: &mut Json,
    name: &str,
    samples: &[(Timestamp, Figures)],
    read: impl Fn(&Figures) -> Option<u64>,
) {
    let Some(details) = object.get_mut(format!("{name}_details")) else { return };
    let samples = Vec::from_iter(samples.iter().filter_map(|(time, figures)| Some((*time, read(figures)?))));
    details["samples"] = samples.iter().map(|(time, sample)| json!({ "sample": sample, "timestamp": time })).collect();
    if let [(end, newest), .., (start, oldest)] = samples[..] {
        details["avg"] = json!(samples.iter().map(|(_, sample)| *sample as f64).sum::<f64>() / samples.len() as f64);
        details["avg_rate"] = json!((newest as f64 - oldest as f64) / end.since(start).as_secs_f64());
    }
}

fn columns(call: &Call, subject: &Subject) -> ApiResult {
    let (now, age, histories) = (call.operator.handles.now(), age(call)?, call.operator.histories());
    let history = subject.history(&histories);
    let times = history.times(subject.keys(), now, age);
    let figures = Vec::from_iter(times.iter().map(|time| subject.figures(history, *time)));
    let counts = Vec::from_iter(figures.iter().map(|figures| figures.counts));
    let rates = between(&times, &counts, |before, after, elapsed| after.rates_since(before, elapsed));

    let mut columns = json!({ "now": now, "timestamps": times });
    for (index, name) in DEPTHS.into_iter().enumerate() {
        columns[name] = figures.iter().map(|figures| figures.depth.map(|depth| depth.0[index])).collect();
    }
    for (index, (name, _)) in COUNTERS.into_iter().enumerate() {
        columns[format!("{name}_rate")] = rates.iter().map(|rates| rates.map(|it| rounded(it[index]))).collect();
    }
    found(columns)
}

/// Gives one result for each time, by comparing its sample with the one before.
fn between<Value, Output>(
    times: &[Timestamp],
    samples: &[Option<Value>],
    compare: impl Fn(&Value, &Value, Duration) -> Option<Output>,
) -> Vec<Option<Output>> {
    let result = |index: usize| {
        let before = index.checked_sub(1)?;
        compare(samples[before].as_ref()?, samples[index].as_ref()?, times[index].since(times[before]))
    };
    (0..times.len()).map(result).collect()
}

fn age(call: &Call) -> Result<Duration, ApiError> {
    Ok(call.option("age")?.map_or(AGE_DEFAULT, Duration::from_secs))
}

/// Three places still show one message in a step of five minutes.
fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
