//! `shardmq perf`: a load generator for any AMQP broker.

mod consumer;
mod cpu;
mod delay;
mod handshakes;
mod keys;
mod producer;
mod report;
mod stats;
mod topology;

use std::{
    io,
    num::{NonZeroU32, NonZeroU64},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use tokio::{task::JoinSet, time};

use self::{
    cpu::CpuTimes,
    delay::DelayRange,
    report::RunReport,
    stats::{RunStats, STAMP_SIZE, Stamp},
    topology::Topology,
};
use super::target::{Target, runtime};
use crate::client::ConnectionFactory;

const BODY_SIZE_MAX: ByteSize = ByteSize::mib(512);
/// Once publishing has ended, messages count as missing when none has arrived for this long, plus the longest delay.
const QUIET_SECONDS_MAX: u64 = 10;

#[derive(Args)]
#[command(after_help = "\
Examples:
  shardmq perf                                         the most small messages through one queue
  shardmq perf --size 1KiB --persistent --confirm 1000 durable and confirmed
  shardmq perf --rate 10000 --json                     latency at a steady rate
  shardmq perf --rate 10000 --delay 100ms..1s          how late delayed messages come
  shardmq perf --exchange fanout --queues 50 --consumers 10
  shardmq perf --handshakes 16 --url 'amqps://localhost?cacertfile=ca.pem'")]
pub(super) struct Perf {
    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    load: Load,

    /// Send no messages, but open and close connections, this many at a time
    #[arg(long, value_name = "N", conflicts_with = "Load")]
    handshakes: Option<NonZeroU32>,

    #[command(flatten)]
    timing: Timing,

    /// Print the summary as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args, Clone)]
struct Load {
    /// Publishing connections; each sends to all queues in turn
    #[arg(long, value_name = "N", default_value = "1")]
    producers: NonZeroU32,

    /// Consuming connections, among which the queues are shared out; with 0, messages pile up
    #[arg(long, value_name = "N", default_value = "1")]
    consumers: u32,

    /// Queues to declare
    #[arg(long, value_name = "N", default_value = "1")]
    queues: NonZeroU32,

    /// Size of each body, from 16 bytes
    #[arg(long, value_name = "SIZE", default_value = "16")]
    size: ByteSize,

    /// Text headers on each message, up to 1000
    #[arg(long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u16).range(..=1000))]
    headers: u16,

    /// Type of exchange to publish through; a fanout gives every queue a copy
    #[arg(long, value_name = "TYPE", default_value = "default")]
    exchange: Route,

    /// With a topic exchange: share this many wildcard bindings out among the queues, and vary the key of every message
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    bindings: Option<u32>,

    /// Keep each producer to one queue
    #[arg(long, conflicts_with = "bindings")]
    sticky: bool,

    /// Turn confirms on, with at most this many unconfirmed for each producer
    #[arg(long, value_name = "N")]
    confirm: Option<NonZeroU32>,

    /// Publish persistent messages
    #[arg(long)]
    persistent: bool,

    /// Declare quorum queues
    #[arg(long)]
    quorum: bool,

    /// Acknowledge deliveries, with at most this many unacknowledged for each queue of a consumer
    /// [default: no acknowledgements]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: Option<u16>,

    /// Send one acknowledgement for every N deliveries [default: one for all that arrived together]
    #[arg(long, value_name = "N", requires = "prefetch", value_parser = clap::value_parser!(u16).range(1..))]
    ack_every: Option<u16>,

    /// Messages a second, over all producers [default: as many as the broker takes]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU64>,

    /// Pause publishing while this many deliveries are outstanding, to measure flow and not buffering
    #[arg(long, value_name = "N", default_value = "20000")]
    backlog: NonZeroU64,

    /// Delay each message, such as by 5s, or at random within 1s..30d; latency then counts from its due time
    #[arg(long, value_name = "DURATION[..DURATION]")]
    delay: Option<DelayRange>,

    /// Declare queues with ordered groups, and put each message in one of this many at random
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    groups: Option<u32>,

    /// What names a message's group
    #[arg(long, value_name = "SOURCE", default_value = "header", requires = "groups")]
    group_by: GroupBy,

    /// Declare queues that drop duplicates within this time, and give each message its own id
    #[arg(long, value_name = "WINDOW", value_parser = crate::model::parse_duration)]
    dedup: Option<Duration>,

    /// Leave the queues and the exchange in place afterwards
    #[arg(long)]
    keep: bool,
}

/// When a run starts and ends, and whose CPU time it counts.
#[derive(Args, Clone, Copy)]
struct Timing {
    /// Once connected, wait for a line on standard input, so that several loads can start together
    #[arg(long)]
    start_on_input: bool,

    /// How long to run, such as 30s
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = crate::model::parse_duration)]
    duration: Duration,

    /// Stop after this many messages or handshakes, however long it takes
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    count: Option<NonZeroU64>,

    /// The broker's process on this machine, to report its CPU time for each message or handshake
    #[arg(long, value_name = "PID")]
    broker_pid: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Route {
    Default,
    Direct,
    Fanout,
    Topic,
    Headers,
    Delayed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum GroupBy {
    Header,
    RoutingKey,
}

/// What the producers and consumers share.
struct Run {
    load: Load,
    timing: Timing,
    topology: Topology,
    stats: RunStats,
}

impl Load {
    fn check(&self) -> anyhow::Result<()> {
        let sizes = ByteSize(STAMP_SIZE as u64)..=BODY_SIZE_MAX;
        ensure!(sizes.contains(&self.size), "--size must be from {} to {}", sizes.start(), sizes.end());
        ensure!(self.bindings.is_none() || self.exchange == Route::Topic, "--bindings needs --exchange topic");
        ensure!(self.ack_every <= self.prefetch, "--ack-every must not be above --prefetch, or deliveries would stop");
        ensure!(
            self.groups.is_none() || self.ack_every <= Some(1),
            "--ack-every must not be above 1 with --groups, as a group waits for each acknowledgement"
        );
        ensure!(
            self.group_by != GroupBy::RoutingKey || self.exchange == Route::Fanout,
            "--group-by routing-key needs --exchange fanout, which routes every key"
        );
        Ok(())
    }

    #[inline]
    fn group_of(&self, stamp: Stamp) -> Option<u32> {
        self.groups.map(|groups| stamp.fingerprint() as u32 % groups)
    }

    /// Returns the number of deliveries for each publish.
    fn copies(&self) -> u64 {
        match self.exchange {
            _ if self.consumers == 0 => 0,
            Route::Fanout => self.queues.get().into(),
            _ => 1,
        }
    }
}

impl Timing {
    async fn await_start(self) -> anyhow::Result<()> {
        if self.start_on_input {
            // Another thread reads, so that the heartbeats go on.
            let line = tokio::task::spawn_blocking(|| io::stdin().read_line(&mut String::new()));
            line.await?.context("cannot read standard input (--start-on-input)")?;
        }
        Ok(())
    }
}

impl Perf {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let Self { target, load, handshakes, timing, json } = self;
        load.check()?;
        CpuTimes::now(timing.broker_pid)?;
        let factory = target.factory()?.name("shardmq perf");
        if let Some(at_once) = handshakes {
            let summary = runtime()?.block_on(handshakes::measure(factory, at_once, timing))?;
            return Ok(report::print(&summary, json)?);
        }
        let run = Arc::new(Run { topology: Topology::new(&load)?, stats: RunStats::new(), load, timing });
        let summary = runtime()?.block_on(async {
            let connection = factory.connect().await?;
            let measured = match run.topology.declare(&connection, &run.load).await {
                Ok(()) => measure(&run, &factory).await,
                Err(error) => Err(error).context("cannot declare the queues"),
            };
            let removed = if run.load.keep {
                connection.close().await.context("cannot close the connection")
            } else {
                run.topology.remove(&connection).await.context("cannot remove the queues")
            };
            measured.and_then(|summary| removed.map(|()| summary))
        })?;
        report::print(&summary, json)?;
        summary.check()
    }
}

async fn measure(run: &Arc<Run>, factory: &ConnectionFactory) -> anyhow::Result<RunReport> {
    let (mut consumers, mut producers, mut connections) = (JoinSet::new(), Vec::new(), Vec::new());
    for index in 0..run.load.consumers {
        let connection = factory.connect().await?;
        for queue in run.topology.queues_of(index, run.load.consumers) {
            consumers.spawn(consumer::consume(consumer::subscribe(&connection, queue, &run.load).await?, run.clone()));
        }
        connections.push(connection);
    }
    for _ in 0..run.load.producers.get() {
        let connection = factory.connect().await?;
        producers.push(connection.channel().await?);
        connections.push(connection);
    }

    report::announce(&run.topology);
    run.timing.await_start().await?;
    let (cpu_at_start, start) = (CpuTimes::now(run.timing.broker_pid)?, Instant::now());
    let producers = (0..).zip(producers).map(|(index, channel)| producer::produce(channel, index, start, run.clone()));
    let mut producers = JoinSet::from_iter(producers);
    let second = Duration::from_secs(1);
    let (mut seconds, mut printer) =
        (time::interval_at((start + second).into(), second), report::ProgressPrinter::new(start));
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let (mut quiet_seconds, mut elapsed) = (0, Duration::ZERO);
    let quiet_seconds_max = QUIET_SECONDS_MAX + run.load.delay.map_or(0, |delay| delay.longest().as_secs());
    while !(producers.is_empty() && (run.stats.outstanding(&run.load) == 0 || quiet_seconds >= quiet_seconds_max)) {
        tokio::select! {
            Some(ended) = producers.join_next() => ended?.context("a producer failed")?,
            Some(ended) = consumers.join_next() => ended?.context("a consumer failed")?,
            () = run.stats.progress.notified(), if producers.is_empty() => {}
            _ = seconds.tick() => {
                let has_received = printer.print(&run.stats);
                quiet_seconds = if has_received { 0 } else { quiet_seconds + 1 };
                if quiet_seconds >= quiet_seconds_max && run.stats.outstanding(&run.load) >= run.load.backlog.get() {
                    run.stats.stop();
                }
            }
            _ = interrupts.recv() => {
                let is_first_stop = run.stats.stop();
                ensure!(is_first_stop, "interrupted");
            }
        }
        elapsed = start.elapsed();
    }
    let cpu = CpuTimes::now(run.timing.broker_pid)?.since(cpu_at_start);
    consumers.shutdown().await;
    for connection in connections {
        connection.close().await?;
    }
    Ok(RunReport::new(&run.stats, &run.load, elapsed, cpu))
}
