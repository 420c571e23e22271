//! A message to publish.

use std::time::{Duration, SystemTime};

use super::{Error, Result, Table, delay::Delay, error::short_str};
use crate::amqp::{
    ContentHeader, FRAME_OVERHEAD, Frame, FrameKind, Outgoing, Properties, ShortStr, TableBuf, method::BasicPublish,
    write_frame,
};

/// A message to publish, and its destination. It only borrows, so creating one does not allocate.
///
/// ```
/// # use shardmq::client::Message;
/// let message = Message::new("orders", "eu.paid", r#"{"id": 7}"#).content_type("application/json").persistent();
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Message<'a> {
    exchange: &'a str,
    routing_key: &'a str,
    body: &'a [u8],
    pub(super) is_mandatory: bool,
    properties: Properties<'a>,
    headers: Option<&'a Table>,
    time_to_live: Option<Duration>,
    delay: Option<Delay>,
    /// The first property that was too long. Publishing reports it.
    too_long: Option<(&'static str, &'a str)>,
}

macro_rules! text_properties {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, text: &'a str) -> Self {
            self.properties.$name = ShortStr::new(text.as_bytes());
            if self.too_long.is_none() && self.properties.$name.is_none() {
                self.too_long = Some((stringify!($name), text));
            }
            self
        }
    )*};
}

impl<'a> Message<'a> {
    /// A transient message to an exchange.
    #[inline]
    pub fn new(exchange: &'a str, routing_key: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let (body, properties) = (body.as_ref(), Properties::default());
        Self {
            exchange,
            routing_key,
            body,
            is_mandatory: false,
            properties,
            headers: None,
            time_to_live: None,
            delay: None,
            too_long: None,
        }
    }

    /// A transient message straight to a queue, through the default exchange.
    #[inline]
    pub fn to_queue(queue: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::new("", queue, body)
    }

    /// A durable queue keeps the message over a restart of the broker.
    #[inline]
    pub fn persistent(mut self) -> Self {
        self.properties.delivery_mode = Some(Properties::PERSISTENT);
        self
    }

    /// If the message reaches no queue it is [returned](super::Channel::returns), and its confirmation is
    /// [`Error::Unroutable`]. Without this flag it would be dropped, and confirmed.
    pub fn mandatory(self) -> Self {
        Self { is_mandatory: true, ..self }
    }

    /// Sets the headers.
    pub fn headers(self, headers: &'a Table) -> Self {
        Self { headers: Some(headers), ..self }
    }

    /// Sets headers that many messages share, so that they are not encoded again for each.
    #[cfg(feature = "server")]
    pub(crate) fn encoded_headers(mut self, headers: &'a TableBuf) -> Self {
        self.properties.headers = Some(headers.as_table());
        self
    }

    /// Sets the priority. A queue with `x-max-priority` delivers higher priorities first.
    pub fn priority(mut self, priority: u8) -> Self {
        self.properties.priority = Some(priority);
        self
    }

    /// The message expires once it has waited this long in a queue.
    pub fn expiration(self, time_to_live: Duration) -> Self {
        Self { time_to_live: Some(time_to_live), ..self }
    }

    /// Each queue holds the message until `time`, which is at most ten years away. A time in the past means now.
    ///
    /// A message has one delay, so this replaces any other, also in its [`headers`](Self::headers). RabbitMQ delivers
    /// the message at once.
    pub fn deliver_at(self, time: SystemTime) -> Self {
        Self { delay: Some(Delay::At(time)), ..self }
    }

    /// Like [`deliver_at`](Self::deliver_at), but counted from when the broker takes the message.
    pub fn deliver_after(self, delay: Duration) -> Self {
        Self { delay: Some(Delay::After(delay)), ..self }
    }

    /// A [delayed exchange](super::Exchange::delayed) holds the message this long, and then routes it. Other
    /// exchanges ignore this. It replaces any other delay.
    pub fn route_after(self, delay: Duration) -> Self {
        Self { delay: Some(Delay::InExchange(delay)), ..self }
    }

    /// Sets the timestamp, in seconds since the Unix epoch.
    pub fn timestamp(mut self, seconds: u64) -> Self {
        self.properties.timestamp = Some(seconds);
        self
    }

    text_properties! {
        /// Sets the body's media type.
        content_type,
        /// Sets the body's encoding, such as `gzip`.
        content_encoding,
        /// Sets the id that ties a reply to its request.
        correlation_id,
        /// Sets the queue that a reply should go to.
        reply_to,
        /// Sets the application's id for the message, by which a queue [finds duplicates](super::Queue::dedup_window).
        message_id,
        /// Sets the property that AMQP calls `type`.
        kind,
        /// Sets the publishing user, which the broker checks.
        user_id,
        /// Sets the publishing application.
        app_id,
    }

    /// Appends the message's frames, or nothing on failure. Returns the range of the properties in `out`.
    #[inline]
    pub(super) fn encode(&self, channel: u16, frame_max: usize, out: &mut Vec<u8>) -> Result<std::ops::Range<usize>> {
        let (exchange, routing_key) =
            (short_str("exchange name", self.exchange)?, short_str("routing key", self.routing_key)?);
        if let Some((name, text)) = self.too_long {
            short_str(name, text)?;
        }
        let mut headers = self.headers.map(Table::encode).transpose()?;
        if let Some(delay) = self.delay {
            let others = headers.as_ref().map(TableBuf::as_table).or(self.properties.headers);
            headers = Some(delay.add_to(others.unwrap_or_default())?);
        }
        let expiration = self.time_to_live.map(|ttl| ttl.as_millis().to_string());

        let (start, mut properties) = (out.len(), 0..0);
        BasicPublish { exchange, routing_key, mandatory: self.is_mandatory, immediate: false }.encode(channel, out);
        write_frame(out, FrameKind::Header, channel, |out| {
            out.extend_from_slice(&ContentHeader::fixed_part(ContentHeader::BASIC, self.body.len() as u64));
            properties.start = out.len();
            match (&headers, &expiration) {
                (None, None) => self.properties.encode(out),
                _ => {
                    let headers = headers.as_ref().map(TableBuf::as_table).or(self.properties.headers);
                    let expiration = expiration.as_deref().map(ShortStr::truncated);
                    Properties { headers, expiration, ..self.properties }.encode(out);
                }
            }
            properties.end = out.len();
        });
        if properties.len() + ContentHeader::FIXED_SIZE + FRAME_OVERHEAD > frame_max {
            out.truncate(start);
            return Err(Error::oversized_properties(frame_max));
        }
        for payload in self.body.chunks(frame_max - FRAME_OVERHEAD) {
            Frame { kind: FrameKind::Body, channel, payload }.encode(out);
        }
        Ok(properties)
    }

    pub(super) fn has_id(&self) -> bool {
        self.properties.message_id.is_some_and(|id| !id.is_empty())
    }

    /// Returns the fields, other than the properties, by which a `basic.return` is matched to this message.
    pub(super) fn identity(&self) -> [&[u8]; 3] {
        [self.exchange.as_bytes(), self.routing_key.as_bytes(), self.body]
    }
}
