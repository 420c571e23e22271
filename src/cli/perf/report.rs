//! Prints a line each second to standard error, and the final report to standard output.

use std::{
    fmt,
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::ensure;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::{Load, cpu::CpuTimes, stats::RunStats, topology::Topology};

pub(super) struct ProgressPrinter {
    start: Instant,
    last: Instant,
    published: u64,
    received: u64,
}

#[derive(Serialize)]
pub(super) struct RunReport {
    seconds: f64,
    published: u64,
    confirmed: u64,
    received: u64,
    published_per_second: u64,
    received_per_second: u64,
    /// This is null without consumers.
    latency_us: Option<Latency>,
    /// CPU time for each delivery, or for each publish if there are no consumers. It is null without `--broker-pid`.
    broker_cpu_ns: Option<u64>,
    /// The share of a core that this command used. If it is near 1, this command may have been the bottleneck.
    load_cpu: f64,
    expected: u64,
    out_of_order: u64,
    /// The deliveries that came before their delay was over.
    early: u64,
    /// Each expected message arrived, once, in order and not early.
    ok: bool,
}

#[derive(Serialize)]
pub(super) struct Latency {
    p50: u64,
    p90: u64,
    p99: u64,
    p999: u64,
    max: u64,
}

pub(super) fn announce(topology: &Topology) {
    if let [first, others @ ..] = &topology.targets[..] {
        let _ = writeln!(io::stderr(), "using the queue {} and {} more", first.queue, others.len());
    }
}

pub(super) fn print(report: &(impl Serialize + fmt::Display), as_json: bool) -> io::Result<()> {
    let text = if as_json { serde_json::to_string(report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")
}

impl ProgressPrinter {
    pub(super) fn new(start: Instant) -> Self {
        Self { start, last: start, published: 0, received: 0 }
    }

    /// Returns whether anything was received since the last line.
    pub(super) fn print(&mut self, stats: &RunStats) -> bool {
        let (counts, now) = (&mut *stats.counts(), Instant::now());
        let (published, received) = (counts.published - self.published, counts.received - self.received);
        let latency = Latency::of(&counts.recent_latency).map(|it| format!("  p50 {} us  p99 {} us", it.p50, it.p99));
        // Write errors are ignored, so that a closed standard error does not prevent the queues from being removed.
        let _ = writeln!(
            io::stderr(),
            "{:>4} s  published {:>9}/s  received {:>9}/s{}",
            (now - self.start).as_secs(),
            per_second(published, now - self.last),
            per_second(received, now - self.last),
            latency.unwrap_or_default()
        );
        counts.earlier_latency += &counts.recent_latency;
        counts.recent_latency.reset();
        *self = Self { last: now, published: counts.published, received: counts.received, ..*self };
        received > 0
    }
}

impl RunReport {
    pub(super) fn new(stats: &RunStats, load: &Load, elapsed: Duration, cpu: CpuTimes) -> Self {
        let counts = stats.counts();
        let expected = counts.published * load.copies();
        let is_complete =
            counts.received == expected && counts.received_sum == counts.published_sum.wrapping_mul(load.copies());
        let messages = if load.consumers == 0 { counts.published } else { counts.received };
        Self {
            seconds: elapsed.as_secs_f64(),
            published: counts.published,
            confirmed: counts.confirmed,
            received: counts.received,
            published_per_second: per_second(counts.published, elapsed),
            received_per_second: per_second(counts.received, elapsed),
            latency_us: Latency::of(&(counts.earlier_latency.clone() + &counts.recent_latency)),
            broker_cpu_ns: cpu.broker_ns_each(messages),
            load_cpu: cpu.own.div_duration_f64(elapsed),
            expected,
            out_of_order: counts.out_of_order,
            early: counts.early,
            ok: is_complete && counts.out_of_order == 0 && counts.early == 0,
        }
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        let Self { received, expected, out_of_order, early, .. } = self;
        ensure!(*early == 0, "the broker delivered {early} of {received} messages before their delay was over");
        ensure!(
            self.ok,
            "the broker lost, repeated or reordered messages: {received} of {expected} came, {out_of_order} out of order"
        );
        Ok(())
    }
}

impl fmt::Display for RunReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, published, confirmed, received, .. } = self;
        writeln!(
            formatter,
            "published  {published} in {seconds:.2} s, {}/s, {confirmed} confirmed",
            self.published_per_second
        )?;
        writeln!(formatter, "received   {received}, {}/s", self.received_per_second)?;
        if let Some(latency) = &self.latency_us {
            writeln!(formatter, "latency    {latency}")?;
        }
        if let Some(nanoseconds) = self.broker_cpu_ns {
            writeln!(formatter, "broker     {nanoseconds} ns of CPU for each message")?;
        }
        let verdict = if !self.ok {
            "FAILED"
        } else if self.expected == 0 {
            "nothing was consumed"
        } else {
            "every message came once and in order"
        };
        write!(formatter, "check      {verdict}")
    }
}

impl Latency {
    pub(super) fn of(nanoseconds: &Histogram<u64>) -> Option<Self> {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|share| nanoseconds.value_at_quantile(share) / 1000);
        (!nanoseconds.is_empty()).then_some(Self { p50, p90, p99, p999, max })
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, p999, max } = self;
        write!(formatter, "p50 {p50} us, p90 {p90} us, p99 {p99} us, p99.9 {p999} us, max {max} us")
    }
}

pub(super) fn per_second(count: u64, elapsed: Duration) -> u64 {
    (count as f64 / elapsed.as_secs_f64()).round() as u64
}
