//! Messages that come from the broker.

use std::{borrow::Cow, fmt, ops::Deref, time::Duration};

use bytes::Bytes;

use super::{Channel, Confirmation, Error, Message, Result, Table, millis::check_extension, state::ExtensionGuard};
use crate::amqp::{
    Method, Outgoing, Properties, ShortStr,
    method::{BasicAck, BasicNack, BasicReject},
};

/// A message that was delivered or returned. Text that is not UTF-8 is given with replacement characters.
///
/// A small message shares the buffer that it was read into, so copy out anything that you keep for long.
#[derive(Clone)]
pub struct Received {
    /// The method's payload, then the properties and the body, at the offsets below.
    pub(super) bytes: Bytes,
    pub(super) method_end: u32,
    pub(super) properties: std::ops::Range<u32>,
    pub(super) body_start: u32,
}

/// A message from a queue. Its content is the [`Received`] that it dereferences to.
///
/// Unless its consumer is [`auto_ack`](super::Consume::auto_ack), settle it once. A delivery that is dropped unsettled
/// stays unacknowledged, and is requeued when the channel closes or at its ack time-out.
///
/// Settling gives `Ok(false)` if the connection has broken and [reconnects](super::ConnectionFactory::reconnect).
/// Nothing is sent then, and the broker delivers the message again.
pub struct Delivery {
    pub(super) data: DeliveryData,
    pub(super) channel: Channel,
}

/// A delivery without its channel handle, as the connection buffers it.
pub(super) struct DeliveryData {
    pub(super) message: Received,
    pub(super) tag: u64,
    pub(super) redelivered: bool,
    pub(super) needs_ack: bool,
    /// Identifies the socket that the delivery arrived on. Its tag is not valid after a reconnect.
    pub(super) epoch: u64,
    pub(super) _extension: Option<ExtensionGuard>,
}

macro_rules! text_properties {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Option<Cow<'_, str>> {
            self.decoded().$name.map(lossy)
        }
    )*};
}

impl Received {
    /// The bytes of its method, its properties and its body.
    #[cfg(feature = "server")]
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The body.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.bytes[self.body_start as usize..]
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.body())
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> Cow<'_, str> {
        lossy(self.route().0)
    }

    /// The routing key that it was published with.
    pub fn routing_key(&self) -> Cow<'_, str> {
        lossy(self.route().1)
    }

    /// The headers, decoded anew at each call.
    pub fn headers(&self) -> Table {
        Table::decode(self.decoded().headers.unwrap_or_default())
    }

    /// Whether it was published as persistent.
    pub fn is_persistent(&self) -> bool {
        self.decoded().is_persistent()
    }

    /// The priority.
    pub fn priority(&self) -> Option<u8> {
        self.decoded().priority
    }

    /// The time to live that it was published with.
    pub fn expiration(&self) -> Option<Duration> {
        self.decoded().time_to_live().map(Duration::from_millis)
    }

    /// The timestamp, in seconds since the Unix epoch.
    pub fn timestamp(&self) -> Option<u64> {
        self.decoded().timestamp
    }

    text_properties! {
        /// The body's media type.
        content_type,
        /// The body's encoding.
        content_encoding,
        /// The id that ties a reply to its request.
        correlation_id,
        /// The queue that a reply should go to.
        reply_to,
        /// The application's id for the message.
        message_id,
        /// The property that AMQP calls `type`.
        kind,
        /// The publishing user.
        user_id,
        /// The publishing application.
        app_id,
    }

    pub(super) fn encoded_properties(&self) -> &[u8] {
        &self.bytes[self.properties.start as usize..self.properties.end as usize]
    }

    pub(super) fn identity(&self) -> [&[u8]; 3] {
        let (exchange, routing_key) = self.route();
        [exchange.as_bytes(), routing_key.as_bytes(), self.body()]
    }

    /// Malformed properties read as empty, so that a publisher cannot take this connection down.
    fn decoded(&self) -> Properties<'_> {
        Properties::decode(self.encoded_properties()).unwrap_or_default()
    }

    fn route(&self) -> (ShortStr<'_>, ShortStr<'_>) {
        match Method::decode(&self.bytes[..self.method_end as usize]) {
            Ok(Method::BasicDeliver(method)) => (method.exchange, method.routing_key),
            Ok(Method::BasicGetOk(method)) => (method.exchange, method.routing_key),
            Ok(Method::BasicReturn(method)) => (method.exchange, method.routing_key),
            _ => Default::default(),
        }
    }
}

impl Delivery {
    /// Whether the message may have been delivered before.
    pub fn is_redelivered(&self) -> bool {
        self.data.redelivered
    }

    /// Tells the broker that the message is dealt with.
    #[inline]
    pub fn ack(self) -> Result<bool> {
        self.settle(&BasicAck { delivery_tag: self.data.tag, multiple: false })
    }

    /// Acknowledges this and every earlier unsettled delivery of the channel. Do not settle those again.
    pub fn ack_multiple(self) -> Result<bool> {
        self.settle(&BasicAck { delivery_tag: self.data.tag, multiple: true })
    }

    /// Puts the message back in its queue, to be delivered again. This is `basic.nack`, which a queue's
    /// [`Retry`](super::Retry) counts as returned.
    pub fn requeue(self) -> Result<bool> {
        self.settle(&BasicNack { delivery_tag: self.data.tag, multiple: false, requeue: true })
    }

    /// Puts the message back in its queue after a failed attempt. This is `basic.reject`, which a queue's
    /// [`Retry`](super::Retry) counts as failed. Without one, the message is ready again at once.
    pub fn retry(self) -> Result<bool> {
        self.settle(&BasicReject { delivery_tag: self.data.tag, requeue: true })
    }

    /// Rejects the message. It goes to its queue's dead-letter exchange, or else is dropped.
    pub fn reject(self) -> Result<bool> {
        self.settle(&BasicReject { delivery_tag: self.data.tag, requeue: false })
    }

    /// Requeues or rejects this and every earlier unsettled delivery of the channel. Do not settle those again.
    pub fn nack_multiple(self, requeue: bool) -> Result<bool> {
        self.settle(&BasicNack { delivery_tag: self.data.tag, multiple: true, requeue })
    }

    /// Moves the delivery's ack time-out and consumer time-out to `timeout` from now. Returns false if it is too late,
    /// because the message has gone back to its queue.
    ///
    /// The answer is a confirm, so this turns confirms on, and fails on a channel with transactions. Nothing is sent to a
    /// broker that cannot extend, such as RabbitMQ, and the result is then true while the channel is open.
    pub async fn extend(&self, timeout: Duration) -> Result<bool> {
        check_extension(timeout)?;
        if !self.data.needs_ack {
            return Ok(true);
        }
        self.channel.extend(&self.data, timeout).await
    }

    /// Answers a request: publishes `body` to its `reply_to`, with its `correlation_id`.
    pub async fn reply(&self, body: &(impl AsRef<[u8]> + ?Sized)) -> Result<Confirmation> {
        let queue = self.reply_to().ok_or_else(|| Error::Invalid("the message has no reply_to".into()))?;
        let (id, reply) = (self.correlation_id(), Message::to_queue(&queue, body));
        self.channel.publish(id.as_deref().map_or(reply, |id| reply.correlation_id(id))).await
    }

    #[inline]
    fn settle(&self, method: &impl Outgoing) -> Result<bool> {
        if !self.data.needs_ack {
            return Ok(true);
        }
        self.channel.shared().with_state(|state| state.settle(self.channel.number(), self.data.epoch, method))
    }
}

impl Deref for Delivery {
    type Target = Received;

    #[inline]
    fn deref(&self) -> &Received {
        &self.data.message
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Received");
        fields.field("exchange", &self.exchange()).field("routing_key", &self.routing_key());
        fields.field("body_size", &self.body().len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Delivery").field(&self.data.message).finish()
    }
}

fn lossy(text: ShortStr<'_>) -> Cow<'_, str> {
    String::from_utf8_lossy(text.as_bytes())
}
