//! Filters trace messages, and formats each as a line.

use std::time::SystemTime;

use clap::Args;
use memchr::memmem;
use serde_json::{Value as Json, json};

use super::output::{self, items, text};
use crate::{amqp::ShortStr, cli::json, client::Delivery, routing::TopicTrie};

/// A line shows this many characters of a body.
const BODY_SHOWN_MAX: usize = 200;

#[derive(Args)]
pub(super) struct Filter {
    /// Show only messages that were published to this exchange; amq.default is the default one
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,

    /// Show only publishes that reach this queue, and its deliveries
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,

    /// Show only messages with this routing key, in which * is one word and # any number
    #[arg(long, value_name = "PATTERN", value_parser = parse_key)]
    key: Option<String>,

    /// Show only messages that have this text in their body, properties or headers
    #[arg(long, value_name = "TEXT")]
    text: Option<String>,
}

/// A publish or a delivery, as its trace message describes it.
pub(super) struct Traced<'a> {
    trace: &'a Delivery,
    /// The trace's headers, with the fields `event`, `queues`, `body` and `body_encoding`.
    fields: Json,
}

impl Filter {
    /// The broker then makes no trace that the names alone rule out.
    pub(super) fn binding_keys(&self) -> [String; 2] {
        [("publish", self.exchange_name()), ("deliver", self.queue.as_deref())]
            .map(|(event, name)| ShortStr::truncated(&format!("{event}.{}", name.unwrap_or("#"))).to_string())
    }

    pub(super) fn into_predicate(self) -> impl Fn(&Traced<'_>) -> bool {
        let mut keys = TopicTrie::default();
        keys.bind(ShortStr::truncated(self.key.as_deref().unwrap_or("#")), &());
        move |Traced { trace, fields }| {
            let mut has_key = false;
            for key in items(&fields["routing_keys"]) {
                keys.route(ShortStr::truncated(key.as_str().unwrap_or_default()), &mut |it| has_key |= !it.is_empty());
            }
            // The broker narrows deliveries by their queue, but takes a word such as `*` in its name as a wildcard.
            let has_queue = |queue: &str| match trace.routing_key().strip_prefix("deliver.") {
                Some(_) => ShortStr::truncated(&format!("deliver.{queue}")) == &*trace.routing_key(),
                None => items(&fields["queues"]).iter().any(|name| name == queue),
            };
            let has_text = |text: &str| {
                memmem::find(trace.body(), text.as_bytes()).is_some() || contains(&fields["properties"], text)
            };
            has_key
                && self.exchange_name().is_none_or(|name| fields["exchange_name"] == name)
                && self.queue.as_deref().is_none_or(has_queue)
                && self.text.as_deref().is_none_or(has_text)
        }
    }

    fn exchange_name(&self) -> Option<&str> {
        self.exchange.as_deref().map(|name| if name == "amq.default" { "" } else { name })
    }
}

impl<'a> Traced<'a> {
    pub(super) fn of(trace: &'a Delivery) -> Self {
        let (mut described, key) = (json::describe(trace), trace.routing_key());
        let (event, name) = key.split_once('.').unwrap_or_default();
        let mut fields = described["headers"].take();
        let routed = fields.as_object_mut().and_then(|fields| fields.remove("routed_queues"));
        fields["queues"] = routed.unwrap_or_else(|| json!([name]));
        fields["event"] = json!(event);
        fields["time"] = json!(humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        for name in ["body", "body_encoding"] {
            fields[name] = described[name].take();
        }
        Self { trace, fields }
    }

    pub(super) fn json_line(&self) -> String {
        output::json(&self.fields).lines().map(str::trim_start).collect()
    }

    pub(super) fn line(&self) -> String {
        let field = |name: &str| text(&self.fields[name]);
        let event = if self.fields["redelivered"] == 1 { "redeliver".into() } else { field("event") };
        let exchange = if self.fields["exchange_name"] == "" { "amq.default".into() } else { field("exchange_name") };
        let queues = if items(&self.fields["queues"]).is_empty() { "(no queue)".into() } else { field("queues") };
        let (time, keys, user, connection) = (field("time"), field("routing_keys"), field("user"), field("connection"));
        format!("{time}  {event:9}  {exchange} [{keys}] -> {queues}  {user} ({connection})  {}", self.body())
    }

    fn body(&self) -> String {
        let size = output::count(self.trace.body().len() as u64, "byte");
        let Ok(body) = str::from_utf8(self.trace.body()) else { return format!("({size}, not text)") };
        match body.char_indices().nth(BODY_SHOWN_MAX) {
            Some((end, _)) => format!("{}... ({size})", output::escape(&body[..end])),
            None => output::escape(body),
        }
    }
}

fn contains(value: &Json, text: &str) -> bool {
    match value {
        Json::String(value) => value.contains(text),
        Json::Array(values) => values.iter().any(|value| contains(value, text)),
        Json::Object(fields) => fields.values().any(|value| contains(value, text)),
        other => other.to_string().contains(text),
    }
}

fn parse_key(text: &str) -> Result<String, &'static str> {
    ShortStr::new(text.as_bytes()).map(|_| text.into()).ok_or("a routing key has at most 255 bytes")
}
