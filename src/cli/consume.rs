//! `shardmq consume`

use std::{
    collections::VecDeque,
    io::{self, BufWriter, Write},
    iter,
    num::NonZeroU64,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::{anyhow, bail};
use clap::Args;
use tokio::{
    signal::unix::{SignalKind, signal},
    task, time,
};

use super::{
    json,
    target::{self, Target},
};
use crate::client::{Connection, Consumer, Delivery, Error};

const PREFETCH_MAX: u64 = 256;
/// How long a blocked standard output may hold up the exit after a signal.
const GRACE: Duration = Duration::from_secs(1);
/// After this long without a delivery, the queue is taken to be empty, and held-back acks are sent.
const QUIET_TIME: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  shardmq consume --declare jobs
  shardmq consume jobs --count 1
  shardmq consume jobs --json | jq .headers

A message is acknowledged once it has been written. To take only some, use --count: what is still in a pipe
when `head` exits has been written, and is gone from the queue.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Consume {
    /// The queue to take messages from
    queue: String,

    /// Stop after this many messages, and not only at Ctrl-C
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,

    /// Write a JSON object a line, with the properties and headers, and not the bare body
    #[arg(long)]
    json: bool,

    /// Create the queue, durable, if it does not exist
    #[arg(long)]
    declare: bool,

    #[command(flatten)]
    target: Target,
}

impl Consume {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let runtime = target::runtime()?;
        let outcome = runtime.block_on(self.target.with_connection(async |connection| self.consume(connection).await));
        // This does not wait for the writer thread, which may be blocked for ever.
        runtime.shutdown_background();
        outcome
    }

    async fn consume(&self, connection: &Connection) -> anyhow::Result<()> {
        if self.declare {
            target::declare_if_missing(connection, &self.queue).await?;
        }
        let stop = stop_signal()?;
        let count = self.count.map_or(u64::MAX, NonZeroU64::get);
        let (channel, prefetch) = (connection.channel().await?, count.min(PREFETCH_MAX));
        channel.set_prefetch(prefetch as u16).await?;
        let mut consumer = channel.consume(&self.queue).await.map_err(explain)?;

        // The prefetch bounds this channel. The writer has its own thread, so that heartbeats continue while it is
        // blocked.
        let (to_writer, deliveries) = mpsc::channel();
        let as_json = self.json;
        let mut writer = task::spawn_blocking(move || write_and_ack(&deliveries, count - prefetch, as_json));
        let finishing = async {
            let forwarded = tokio::select! {
                forwarded = forward(&mut consumer, count, to_writer) => forwarded,
                failed = &mut writer => return failed?,
            };
            (&mut writer).await??;
            forwarded.map_err(explain)
        };
        tokio::select! {
            outcome = finishing => outcome?,
            () = stop => time::timeout(GRACE, writer).await.unwrap_or(Ok(Ok(())))??,
        }
        // The `close-ok` shows that the broker has the acks. Messages that were not written are requeued.
        Ok(channel.close().await?)
    }
}

async fn forward(consumer: &mut Consumer, count: u64, writer: mpsc::Sender<Delivery>) -> Result<(), Error> {
    for number in 1..=count {
        let delivery = consumer.next().await.unwrap_or(Err(Error::Closed))?;
        // The cancel must precede the last ack, which would otherwise trigger another delivery.
        if number == count {
            consumer.cancel().await?;
        }
        if writer.send(delivery).is_err() {
            break;
        }
    }
    Ok(())
}

/// Acks after the first `early_acks` are held back until the consumer is cancelled. Each would trigger a surplus
/// delivery, which would be requeued and marked as redelivered.
fn write_and_ack(deliveries: &mpsc::Receiver<Delivery>, mut early_acks: u64, as_json: bool) -> anyhow::Result<()> {
    let (mut output, mut written) = (BufWriter::new(io::stdout().lock()), VecDeque::new());
    loop {
        let first = match deliveries.recv_timeout(QUIET_TIME) {
            Ok(first) => first,
            Err(RecvTimeoutError::Timeout) => {
                ack_all(written.drain(..))?;
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return ack_all(written),
        };
        let batch: Vec<_> = iter::once(first).chain(deliveries.try_iter()).collect();
        if let Err(error) = write_lines(&mut output, &batch, as_json) {
            ack_all(written)?;
            bail!("cannot write to standard output: {error}; what was not written stays queued");
        }
        written.extend(batch);
        let count = early_acks.min(written.len() as u64);
        early_acks -= count;
        ack_all(written.drain(..count as usize))?;
    }
}

fn ack_all(deliveries: impl IntoIterator<Item = Delivery>) -> anyhow::Result<()> {
    for delivery in deliveries {
        delivery.ack()?;
    }
    Ok(())
}

fn write_lines(output: &mut impl Write, batch: &[Delivery], as_json: bool) -> io::Result<()> {
    for delivery in batch {
        if as_json {
            write!(output, "{}", json::describe(delivery))?;
        } else {
            output.write_all(delivery.body())?;
        }
        output.write_all(b"\n")?;
    }
    output.flush()
}

/// The handlers are installed at the call, not when the future is first polled.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::ChannelClosed { code: 404, .. } => {
            anyhow!("{error}\nhelp: check the queue's name; --declare creates it")
        }
        Error::Cancelled => anyhow!("{error}\nhelp: check whether the queue was deleted"),
        _ => error.into(),
    }
}
