//! `shardmq trace`: turns tracing on over HTTP, and reads the traces over AMQP from an exclusive queue.

use std::{
    io::{self, Write},
    num::NonZeroU64,
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context as _, bail};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value as Json, json};
use tokio::{task, time};

use super::{
    Run,
    context::{Context, Object},
    output::{self, items},
    terminal,
    trace_lines::{Filter, Traced},
};
use crate::{
    catalog::TRACE_EXCHANGE,
    cli::{interruption::Interruption, target},
    client::{Binding, Connection, ConnectionFactory, Consumer, Delivery, Error, Queue},
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq trace --vhost shop
  shardmq trace --exchange events --key 'order.*.paid'
  shardmq trace --queue jobs --text 48151 --count 1
  shardmq trace --json | jq .properties

Tracing goes off again when the command ends, unless it was on before or another `shardmq trace` still runs.";

const PREFETCH: u16 = 256;
/// The queue drops its oldest traces beyond these limits, so a slow reader costs the broker little.
const BACKLOG_MAX: i64 = 100_000;
const BACKLOG_SIZE_MAX: i64 = 64 << 20;
/// This binding argument marks the commands that share the duty of turning tracing off. The last one to end does it.
const TURNS_OFF: &str = "x-shardmq-turns-tracing-off";
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(in crate::cli) struct Trace {
    #[command(flatten)]
    filter: Filter,

    /// Stop after this many lines, and not only at Ctrl-C
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,

    /// Where to read the traces: amqp://user:password@host:port, or amqps:// [default: the API's host and login]
    #[arg(long, value_name = "URL")]
    amqp_url: Option<String>,
}

impl Run for Trace {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        context.api.require_shardmq("this command")?;
        let factory = match &self.amqp_url {
            Some(url) => ConnectionFactory::from_url(url).context("check --amqp-url")?,
            None => context.api.amqp_listener()?,
        };
        let vhosts = context.api.at("vhosts").query("columns", "name,tracing").list()?;
        let Some(found) = vhosts.iter().find(|vhost| vhost["name"] == context.vhost()) else {
            bail!("there is no vhost {:?} for this user\nhelp: `shardmq vhosts` lists what there is", context.vhost());
        };
        let turns_off = found["tracing"] != true || has_other_reader(context, "")?;

        let runtime = target::runtime()?;
        let outcome = runtime.block_on(async {
            let connection = factory.vhost(context.vhost()).name("shardmq trace").connect().await;
            let connection = connection.context("cannot connect over AMQP; --amqp-url sets another address")?;
            let outcome = self.trace(&connection, turns_off, context).await;
            let _ = time::timeout(target::CLOSING_TIME_MAX, connection.close()).await;
            outcome
        });
        // This does not wait for the writer thread, which may be blocked for ever.
        runtime.shutdown_background();
        outcome
    }
}

impl Trace {
    async fn trace(self, connection: &Connection, turns_off: bool, context: &Context) -> anyhow::Result<()> {
        let channel = connection.channel().await?;
        let queue =
            Queue::temporary().argument("x-max-length", BACKLOG_MAX).argument("x-max-length-bytes", BACKLOG_SIZE_MAX);
        let queue = channel.declare_queue(queue).await?.name;
        for key in self.filter.binding_keys() {
            channel.bind(Binding::queue(&queue, TRACE_EXCHANGE, key).argument(TURNS_OFF, turns_off)).await?;
        }
        channel.set_prefetch(PREFETCH).await?;
        let mut consumer = channel.consume(&queue).await?;

        let vhost = context.global("vhost", "vhosts", context.vhost());
        let interruption = Interruption::watch()?;
        if turns_off {
            vhost
                .request
                .join(["tracing"])
                .put(&json!({}))
                .with_context(|| format!("cannot turn tracing on in {vhost}"))?;
        }
        terminal::say(&format!("tracing {vhost}; Ctrl-C stops"));
        let outcome = self.tail(&mut consumer, &interruption, context.wants_json).await;

        let shown = context.in_vhost("queue", "queues", &queue).request.get();
        if let Some(lost @ 1..) = shown.ok().and_then(|queue| queue["messages_dropped"].as_u64()) {
            terminal::say(&format!("warning: the output was too slow for {}", output::count(lost, "trace")));
        }
        if turns_off {
            // Of two commands that end together, at least one must find that the other has gone.
            let _ = time::timeout(target::CLOSING_TIME_MAX, channel.delete_queue(&queue)).await;
            if let Err(error) = turn_off(context, &vhost, &queue) {
                terminal::say(&format!("error: {error:#}"));
                outcome?;
                bail!("tracing may still be on in {vhost}\nhelp: `shardmq vhosts tracing NAME off` turns it off");
            }
        }
        outcome
    }

    async fn tail(self, consumer: &mut Consumer, interruption: &Interruption, as_json: bool) -> anyhow::Result<()> {
        // The prefetch bounds this channel. The writer has its own thread, so that heartbeats and signals are still
        // handled while it is blocked.
        let (to_writer, deliveries) = mpsc::channel();
        let mut writer = task::spawn_blocking(move || self.write_lines(deliveries, as_json));
        let mut checks = time::interval(STOP_CHECK_INTERVAL);
        loop {
            tokio::select! {
                written = &mut writer => return written?,
                delivery = consumer.next() => drop(to_writer.send(delivery.unwrap_or(Err(Error::Closed))?)),
                _ = checks.tick() => if interruption.check().is_err() || has_reader_gone() {
                    return Ok(());
                },
            }
        }
    }

    fn write_lines(self, deliveries: mpsc::Receiver<Delivery>, as_json: bool) -> anyhow::Result<()> {
        let mut lines_left = self.count.map_or(u64::MAX, NonZeroU64::get);
        let accepts = self.filter.into_predicate();
        for delivery in deliveries {
            let traced = Traced::of(&delivery);
            if accepts(&traced) {
                let line = if as_json { traced.json_line() } else { traced.line() };
                match writeln!(io::stdout(), "{line}") {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                    written => written.context("cannot write to standard output")?,
                }
                lines_left -= 1;
                if lines_left == 0 {
                    break;
                }
            }
            delivery.ack()?;
        }
        Ok(())
    }
}

fn turn_off(context: &Context, vhost: &Object<'_>, own_queue: &str) -> anyhow::Result<()> {
    if vhost.find()?.is_none() || has_other_reader(context, own_queue)? {
        return Ok(());
    }
    vhost.request.join(["tracing"]).delete()
}

/// Whether another command that will turn tracing off is running.
fn has_other_reader(context: &Context, own_queue: &str) -> anyhow::Result<bool> {
    let bindings =
        context.in_vhost("exchange", "exchanges", TRACE_EXCHANGE).request.join(["bindings", "source"]).get()?;
    let is_other = |binding: &Json| binding["arguments"][TURNS_OFF] == true && binding["destination"] != own_queue;
    Ok(items(&bindings).iter().any(is_other))
}

/// A write would find a closed pipe too, but the next line may never come.
fn has_reader_gone() -> bool {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok()
        && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}
