//! `shardmq publish`

use std::{
    collections::{HashSet, VecDeque},
    fs, io,
    io::BufRead,
    path::PathBuf,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow};
use clap::Args;
use tokio::sync::mpsc;

use super::{
    due_time,
    target::{self, Target},
};
use crate::client::{Channel, Confirmation, Error, Message, Table};

/// This is enough to keep a broker busy while it syncs its disk.
const UNCONFIRMED_MAX: usize = 1_000;
const LINES_AHEAD_MAX: usize = 256;

const EXAMPLES: &str = "\
Examples:
  shardmq publish --declare jobs 'resize cat.png'
  shardmq publish jobs --file cat.png --content-type image/png
  shardmq publish --exchange amq.topic orders.eu.paid -H tenant=acme '{\"id\": 7}'
  shardmq publish jobs 'send reminder' --after 2h
  shardmq publish jobs 'close the books' --at 2030-01-31T18:00:00+01:00
  tail -f app.log | shardmq publish logs";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Publish {
    /// The queue; with --exchange, the routing key
    #[arg(value_name = "QUEUE_OR_KEY")]
    routing_key: String,

    /// The message. Without it or --file, each line of standard input is one
    body: Option<String>,

    /// Send this whole file as one message
    #[arg(long, value_name = "PATH", conflicts_with = "body")]
    file: Option<PathBuf>,

    /// Publish to this exchange, and not straight to a queue
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,

    /// Create the queue, durable, if it does not exist
    #[arg(long, conflicts_with = "exchange")]
    declare: bool,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    properties: Properties,
}

#[derive(Args)]
#[command(next_help_heading = "Message properties")]
struct Properties {
    /// Add a header, whose value is text. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,

    /// Let a restart of the broker drop the message
    #[arg(long)]
    transient: bool,

    /// The body's media type, such as application/json
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,

    /// The application's id for the message, by which a queue with x-dedup-window finds duplicates
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,

    /// The id that ties a reply to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,

    /// The queue that a reply should go to
    #[arg(long, value_name = "QUEUE")]
    reply_to: Option<String>,

    /// In a priority queue, higher goes first
    #[arg(long, value_name = "0-255")]
    priority: Option<u8>,

    /// Drop the message once it has waited this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = crate::model::parse_duration)]
    expiration: Option<Duration>,

    /// Deliver the message at this time: RFC 3339 with an offset, or Unix milliseconds
    #[arg(long, value_name = "TIME", value_parser = due_time::parse_at)]
    at: Option<SystemTime>,

    /// Deliver the message this long after the broker takes it, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = due_time::parse_after, conflicts_with = "at")]
    after: Option<Duration>,
}

type Bodies = mpsc::Receiver<io::Result<Vec<u8>>>;

/// The outcome of the messages so far. They are numbered from 1, like lines.
#[derive(Default)]
struct PublishProgress {
    sent: usize,
    confirmed: usize,
    /// The pending confirms, oldest first. They belong to the most recent messages.
    awaited: VecDeque<Confirmation>,
    first_failure: Option<(usize, anyhow::Error)>,
}

impl Publish {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let mut names = HashSet::new();
        for (name, _) in &self.properties.headers {
            anyhow::ensure!(names.insert(name), "the header {name:?} is given twice");
        }
        let bodies = self.bodies()?;
        target::runtime()?.block_on(self.target.with_connection(async |connection| {
            if self.declare {
                target::declare_if_missing(connection, &self.routing_key).await?;
            }
            let channel = connection.channel().await?;
            channel.enable_confirms().await?;
            self.report(self.publish_all(&channel, bodies).await)
        }))
    }

    fn bodies(&self) -> anyhow::Result<Bodies> {
        let (sender, bodies) = mpsc::channel(LINES_AHEAD_MAX);
        if let Some(body) = &self.body {
            sender.try_send(Ok(body.clone().into()))?;
        } else if let Some(path) = &self.file {
            sender.try_send(Ok(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?))?;
        } else {
            // A thread reads the input, so that an idle pipe delays neither the earlier lines nor the heartbeats.
            thread::spawn(move || lines(io::stdin().lock()).try_for_each(|line| sender.blocking_send(line)));
        }
        Ok(bodies)
    }

    /// Stops sending at the first failure, but still counts the confirms of the messages in flight.
    async fn publish_all(&self, channel: &Channel, mut bodies: Bodies) -> PublishProgress {
        let exchange = self.exchange.as_deref().unwrap_or_default();
        let headers = self.properties.headers.iter().fold(Table::new(), |all, (name, text)| all.with(name, &**text));
        let (mut progress, mut has_input) = (PublishProgress::default(), true);
        loop {
            let may_send = has_input && progress.first_failure.is_none() && progress.awaited.len() < UNCONFIRMED_MAX;
            let is_waiting = !progress.awaited.is_empty();
            tokio::select! {
                biased;
                () = progress.settle_oldest(), if is_waiting => {}
                body = bodies.recv(), if may_send => match body {
                    Some(Ok(body)) => {
                        let message = Message::new(exchange, &self.routing_key, &body).mandatory();
                        let published = channel.publish(self.properties.apply(message, &headers)).await;
                        progress.add(published.map_err(Into::into));
                    }
                    Some(Err(error)) => progress.add(Err(anyhow!("cannot read standard input: {error}"))),
                    None => has_input = false,
                },
                else => return progress,
            }
        }
    }

    fn report(&self, PublishProgress { sent, confirmed, first_failure, .. }: PublishProgress) -> anyhow::Result<()> {
        let Some((number, error)) = first_failure else { return Ok(()) };
        let help = error.downcast_ref().and_then(|error| self.help(error)).map(|help| format!("\nhelp: {help}"));
        Err(anyhow!(
            "message {number}: {error} ({confirmed} of {sent} sent were confirmed){}",
            help.unwrap_or_default()
        ))
    }

    fn help(&self, error: &Error) -> Option<String> {
        let key = &self.routing_key;
        Some(match (error, &self.exchange) {
            (Error::Unroutable, None) => format!("there is no queue '{key}'; --declare creates it"),
            (Error::Unroutable, Some(name)) => {
                format!("bind a queue to '{name}' that matches, or check the key '{key}'")
            }
            (Error::Nacked, _) => "its queue may be full; take some messages from it, or raise its limit".into(),
            (Error::Timeout(_), _) => "the broker may be short of memory or disk space; see its log".into(),
            (Error::ChannelClosed { code: 404, .. }, _) => "check --exchange, and the vhost in the URL".into(),
            _ => return None,
        })
    }
}

impl Properties {
    fn apply<'a>(&'a self, mut message: Message<'a>, headers: &'a Table) -> Message<'a> {
        if !self.transient {
            message = message.persistent();
        }
        if !headers.is_empty() {
            message = message.headers(headers);
        }
        if let Some(text) = &self.content_type {
            message = message.content_type(text);
        }
        if let Some(id) = &self.message_id {
            message = message.message_id(id);
        }
        if let Some(id) = &self.correlation_id {
            message = message.correlation_id(id);
        }
        if let Some(queue) = &self.reply_to {
            message = message.reply_to(queue);
        }
        if let Some(priority) = self.priority {
            message = message.priority(priority);
        }
        if let Some(time_to_live) = self.expiration {
            message = message.expiration(time_to_live);
        }
        if let Some(time) = self.at {
            message = message.deliver_at(time);
        }
        if let Some(delay) = self.after {
            message = message.deliver_after(delay);
        }
        message
    }
}

impl PublishProgress {
    fn add(&mut self, published: anyhow::Result<Confirmation>) {
        match published {
            Ok(confirmation) => {
                self.sent += 1;
                self.awaited.push_back(confirmation);
            }
            Err(error) => self.fail(self.sent + 1, error),
        }
    }

    /// This is cancel-safe.
    async fn settle_oldest(&mut self) {
        let number = self.sent + 1 - self.awaited.len();
        let Some(oldest) = self.awaited.front_mut() else { return };
        let answer = oldest.await;
        self.awaited.pop_front();
        // After one timeout the rest are abandoned, because each would wait just as long again.
        if matches!(answer, Err(Error::Timeout(_))) {
            self.awaited.clear();
        }
        match answer {
            Ok(()) => self.confirmed += 1,
            Err(error) => self.fail(number, error.into()),
        }
    }

    fn fail(&mut self, number: usize, error: anyhow::Error) {
        if self.first_failure.as_ref().is_none_or(|&(first, _)| number < first) {
            self.first_failure = Some((number, error));
        }
    }
}

/// Unlike with [`BufRead::lines`], the lines need not be UTF-8.
fn lines(input: impl BufRead) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    input.split(b'\n').map(|line| {
        let mut line = line?;
        line.pop_if(|last| *last == b'\r');
        Ok(line)
    })
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
