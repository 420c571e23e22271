//! Opens and closes connections as fast as the broker accepts them.

use std::{
    fmt,
    io::{self, Write},
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use serde::Serialize;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use super::{
    Timing,
    cpu::CpuTimes,
    report::{Latency, per_second},
    stats::latency_histogram,
};
use crate::client::{ConnectionFactory, Result};

#[derive(Serialize)]
pub(super) struct HandshakeReport {
    seconds: f64,
    handshakes: u64,
    handshakes_per_second: u64,
    /// The time from the start of the TCP connection until the vhost is open.
    latency_us: Option<Latency>,
    /// CPU time for each connection. It is null without `--broker-pid`.
    broker_cpu_ns: Option<u64>,
    /// The share of a core that this command used.
    load_cpu: f64,
}

pub(super) async fn measure(
    factory: ConnectionFactory,
    at_once: NonZeroU32,
    timing: Timing,
) -> anyhow::Result<HandshakeReport> {
    // The first login is left out, because a broker may hash the password only once.
    open_and_close(&factory).await?;
    let _ = writeln!(io::stderr(), "opening and closing connections, {at_once} at a time");
    timing.await_start().await?;

    let (cpu_at_start, start) = (CpuTimes::now(timing.broker_pid)?, Instant::now());
    let (factory, mut interrupts) = (Arc::new(factory), signal(SignalKind::interrupt())?);
    let (mut pending, mut latency) = (JoinSet::new(), latency_histogram());
    let (mut started, mut is_interrupted) = (0, false);
    loop {
        let is_due = |started| timing.count.map_or(start.elapsed() < timing.duration, |count| started < count.get());
        while pending.len() < at_once.get() as usize && !is_interrupted && is_due(started) {
            let factory = factory.clone();
            pending.spawn(async move { open_and_close(&factory).await });
            started += 1;
        }
        tokio::select! {
            ended = pending.join_next() => {
                let Some(ended) = ended else { break };
                let time = ended?.with_context(|| format!("a connection failed after {} handshakes", latency.len()))?;
                latency.saturating_record(time.as_nanos() as u64);
            }
            _ = interrupts.recv() => {
                ensure!(!is_interrupted, "interrupted");
                is_interrupted = true;
            }
        }
    }
    let (elapsed, cpu) = (start.elapsed(), CpuTimes::now(timing.broker_pid)?.since(cpu_at_start));
    Ok(HandshakeReport {
        seconds: elapsed.as_secs_f64(),
        handshakes: latency.len(),
        handshakes_per_second: per_second(latency.len(), elapsed),
        latency_us: Latency::of(&latency),
        broker_cpu_ns: cpu.broker_ns_each(latency.len()),
        load_cpu: cpu.own.div_duration_f64(elapsed),
    })
}

/// Returns how long the opening took. The client keeps no TLS session, so each handshake is a full one.
async fn open_and_close(factory: &ConnectionFactory) -> Result<Duration> {
    let start = Instant::now();
    let connection = factory.connect().await?;
    let time = start.elapsed();
    connection.close().await.map(|()| time)
}

impl fmt::Display for HandshakeReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "handshakes {} in {:.2} s, {}/s", self.handshakes, self.seconds, self.handshakes_per_second)?;
        if let Some(latency) = &self.latency_us {
            write!(formatter, "\nlatency    {latency}")?;
        }
        if let Some(nanoseconds) = self.broker_cpu_ns {
            write!(formatter, "\nbroker     {nanoseconds} ns of CPU for each connection")?;
        }
        Ok(())
    }
}
