//! `shardmq trace`: turns tracing on over HTTP, and reads the traces over AMQP from an exclusive queue.

use std::{
    collections::VecDeque,
    future,
    io::{self, Write},
    num::NonZeroU64,
    pin::pin,
    time::Duration,
};

use anyhow::{Context as _, bail};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value as Json, json};
use tokio::{sync::mpsc, task, time};
use ureq::http::StatusCode;

use super::{
    Run,
    api::{self, Api},
    context::{Context, Object},
    output::{self, items},
    terminal,
    trace_lines::{Filter, Traced},
};
use crate::{
    catalog::TRACE_EXCHANGE,
    cli::{interruption::Interruption, target},
    client::{Binding, Connection, ConnectionFactory, Consume, Consumer, Delivery, Error, Queue},
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq trace --vhost shop
  shardmq trace --exchange events --key 'order.*.paid'
  shardmq trace --queue jobs --text 48151 --count 1
  shardmq trace --json | jq .properties

Tracing goes off again when the command ends, unless it was on before or another `shardmq trace` still runs.";

/// The oldest traces are dropped beyond these limits. They hold both here and in the broker's queue.
const BACKLOG_MAX: usize = 100_000;
const BACKLOG_SIZE_MAX: usize = 64 << 20;
/// The queue takes at most one part in this many of the vhost's `max-message-bytes`, at which publishers are blocked.
const QUOTA_PARTS: u64 = 8;
/// This many traces may have left the backlog for the writer.
const WRITER_QUEUE_MAX: usize = 4;
/// This binding argument marks the commands that share the duty of turning tracing off. The last one to end does it.
const TURNS_OFF: &str = "x-shardmq-turns-tracing-off";
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const SWITCH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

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

/// The traces that wait for a slow output. They wait here, because in the broker they would use the vhost's quota.
#[derive(Default)]
struct Backlog {
    traces: VecDeque<Delivery>,
    size: usize,
    dropped: u64,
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
        let turns_off = found["tracing"] != true || (has_other_reader(context, "")? && is_administrator(context)?);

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
        let queue = Queue::temporary()
            .argument("x-max-length", BACKLOG_MAX as i64)
            .argument("x-max-length-bytes", queue_size_max(context)? as i64);
        let queue = channel.declare_queue(queue).await?.name;
        for key in self.filter.binding_keys() {
            channel.bind(Binding::queue(&queue, TRACE_EXCHANGE, key).argument(TURNS_OFF, turns_off)).await?;
        }
        let mut consumer = channel.consume(Consume::queue(&queue).auto_ack()).await?;

        let vhost = context.global("vhost", "vhosts", context.vhost());
        let interruption = Interruption::watch()?;
        if turns_off {
            vhost
                .request
                .join(["tracing"])
                .put(&json!({}))
                .with_context(|| format!("cannot turn tracing on in {vhost}"))?;
        }
        let note = if turns_off { "" } else { ", where tracing was on already" };
        terminal::say(&format!("tracing {vhost}{note}; Ctrl-C stops"));
        let mut backlog = Backlog::default();
        let outcome = self.tail(&mut consumer, &mut backlog, &interruption, context).await;

        let shown = context.in_vhost("queue", "queues", &queue).request.get();
        let lost = backlog.dropped + shown.ok().and_then(|queue| queue["messages_dropped"].as_u64()).unwrap_or(0);
        if lost > 0 {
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

    async fn tail(
        self,
        consumer: &mut Consumer,
        backlog: &mut Backlog,
        interruption: &Interruption,
        context: &Context,
    ) -> anyhow::Result<()> {
        // The writer has its own thread, so that heartbeats and signals are still handled while it is blocked.
        let (to_writer, deliveries) = mpsc::channel(WRITER_QUEUE_MAX);
        let as_json = context.wants_json;
        let mut writer = task::spawn_blocking(move || self.write_lines(deliveries, as_json));
        let mut turned_off = pin!(wait_until_turned_off(&context.api, context.vhost()));
        let mut checks = time::interval(STOP_CHECK_INTERVAL);
        loop {
            tokio::select! {
                written = &mut writer => return written?,
                delivery = consumer.next() => backlog.push(delivery.unwrap_or(Err(Error::Closed))?),
                Ok(room) = to_writer.reserve(), if !backlog.traces.is_empty() => {
                    room.send(backlog.pop().expect("the backlog is not empty"));
                }
                () = &mut turned_off => bail!("someone else has turned tracing off in vhost {:?}", context.vhost()),
                _ = checks.tick() => if interruption.check().is_err() || has_reader_gone() {
                    return Ok(());
                },
            }
        }
    }

    fn write_lines(self, mut deliveries: mpsc::Receiver<Delivery>, as_json: bool) -> anyhow::Result<()> {
        let mut lines_left = self.count.map_or(u64::MAX, NonZeroU64::get);
        let accepts = self.filter.into_predicate();
        while let Some(delivery) = deliveries.blocking_recv() {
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
        }
        Ok(())
    }
}

impl Backlog {
    fn push(&mut self, trace: Delivery) {
        while (self.traces.len() >= BACKLOG_MAX || self.size + trace.size() > BACKLOG_SIZE_MAX) && self.pop().is_some()
        {
            self.dropped += 1;
        }
        self.size += trace.size();
        self.traces.push_back(trace);
    }

    fn pop(&mut self) -> Option<Delivery> {
        let trace = self.traces.pop_front()?;
        self.size -= trace.size();
        Some(trace)
    }
}

fn queue_size_max(context: &Context) -> anyhow::Result<u64> {
    let limits = context.api.at("vhost-limits").join([context.vhost()]).get()?;
    let quota = limits[0]["value"]["max-message-bytes"].as_u64().unwrap_or(u64::MAX);
    Ok((quota / QUOTA_PARTS).min(BACKLOG_SIZE_MAX as u64))
}

fn is_administrator(context: &Context) -> anyhow::Result<bool> {
    Ok(items(&context.api.at("whoami").get()?["tags"]).iter().any(|tag| tag == "administrator"))
}

/// Without this, the command would pass for one that watches a quiet vhost.
async fn wait_until_turned_off(api: &Api, vhost: &str) {
    loop {
        time::sleep(SWITCH_CHECK_INTERVAL).await;
        let (api, vhost) = (api.clone(), vhost.to_owned());
        let read = move || api.at("vhosts").join([vhost.as_str(), "tracing"]).get();
        match task::spawn_blocking(move || api::none_on_status(&[StatusCode::UNAUTHORIZED], read())).await {
            Ok(Ok(Some(switch))) if switch["tracing"] == false => return,
            // The password has changed, and each further try would be logged as a failed login.
            Ok(Ok(None)) => future::pending().await,
            // Traces may still come while the API is out of reach.
            _ => {}
        }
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
