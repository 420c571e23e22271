//! What clients publish. A message carries its number, from which all else about it can be checked.

use std::{sync::LazyLock, time::Duration};

use rand::{RngExt, SeedableRng};
use shardmq::internals::{
    amqp::{
        ArrayBuf, ContentHeader, FRAME_OVERHEAD, Frame, FrameKind, Outgoing, Properties, TableBuf, Value,
        method::BasicPublish,
    },
    model::Timestamp,
};

use crate::{
    Random,
    model::ChannelId,
    topology::{Exchange, Slot, short},
};

pub const REPLY_QUEUE: &str = "amq.rabbitmq.reply-to";
pub const FRAME_MAX: usize = 16 << 10;
pub const BODY_SIZE_MAX: usize = 600 << 10;
const BODY_OFFSETS: usize = 4096;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; BODY_OFFSETS + BODY_SIZE_MAX];
    Random::seed_from_u64(0).fill(&mut noise[..]);
    noise
});

/// Messages are numbered in the order in which they are sent, so a number is also a point in time.
pub type Number = usize;
/// This is the value of the header `order`.
pub type Group = u8;
/// This is the `message_id`.
pub type Key = usize;

#[derive(Debug, Clone, Copy)]
pub struct Message {
    pub number: Number,
    pub route: Route,
    pub size: usize,
    pub is_persistent: bool,
    pub is_mandatory: bool,
    pub wants_reply: bool,
    pub priority: Option<u8>,
    pub expiration: Option<&'static str>,
    pub delay: Option<Delay>,
    pub group: Option<Group>,
    pub key: Option<Key>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delay {
    At(Timestamp),
    After(Duration),
    /// This goes with a route through [`Exchange::Delayed`].
    InExchange(Duration),
}

#[derive(Debug, Clone, Copy)]
pub enum Route {
    To(Slot),
    /// The header is `CC` or `BCC`.
    Copied {
        to: Slot,
        header: &'static str,
        copy: Slot,
    },
    Through(Exchange, &'static str),
    ReplyTo(ChannelId),
}

impl Route {
    /// Whether it leads to `slot` once that is declared and bound.
    pub fn may_reach(self, slot: Slot) -> bool {
        match self {
            Self::To(to) => to == slot,
            Self::Copied { to, copy, .. } => to == slot || copy == slot,
            Self::Through(exchange, group) => exchange.matches(group, slot),
            Self::ReplyTo(_) => false,
        }
    }
}

impl Message {
    pub fn persistent(number: Number, route: Route, size: usize) -> Self {
        let (is_mandatory, wants_reply, priority, expiration, delay, group, key) = Default::default();
        Self {
            number,
            route,
            size,
            is_persistent: true,
            is_mandatory,
            wants_reply,
            priority,
            expiration,
            delay,
            group,
            key,
        }
    }

    pub fn is_held_by_exchange(&self) -> bool {
        matches!(self.delay, Some(Delay::InExchange(_)))
    }

    pub fn encode(&self, channel: u16, reply_address: &str, out: &mut Vec<u8>) {
        let (exchange, key, headers) = match self.route {
            Route::To(slot) => ("", slot.name, None),
            Route::ReplyTo(_) => ("", reply_address, None),
            Route::Copied { to, header, copy } => {
                let keys = ArrayBuf::from_iter([Value::text(copy.name)]);
                ("", to.name, Some(TableBuf::default().with(header, Value::Array(keys.as_array()))))
            }
            Route::Through(Exchange::Relay, _) => (Exchange::Direct.name(), Exchange::Relay.name(), None),
            Route::Through(exchange, group) => {
                (exchange.name(), group, Some(TableBuf::default().with("group", Value::text(group))))
            }
        };
        self.encode_for(exchange, key, headers, channel, out);
    }

    pub fn encode_for(&self, exchange: &str, key: &str, headers: Option<TableBuf>, channel: u16, out: &mut Vec<u8>) {
        let (exchange, routing_key) = (short(exchange), short(key));
        BasicPublish { exchange, routing_key, mandatory: self.is_mandatory, immediate: false }.encode(channel, out);
        let (headers, id) = (self.with_own_headers(headers), self.id());
        let properties = &Properties {
            message_id: id.as_deref().map(short),
            headers: headers.as_ref().map(TableBuf::as_table),
            expiration: self.expiration.map(short),
            reply_to: self.wants_reply.then(|| short(REPLY_QUEUE)),
            ..self.lasting_properties()
        }
        .to_bytes();
        ContentHeader { class: ContentHeader::BASIC, body_size: self.size as u64, properties }.encode(channel, out);
        for payload in self.body().chunks(FRAME_MAX - FRAME_OVERHEAD) {
            Frame { kind: FrameKind::Body, channel, payload }.encode(out);
        }
    }

    /// A delayed exchange negates `x-delay`.
    pub fn is_same_as(&self, content: &Content<'_>) -> bool {
        let (own, id) = (self.with_own_headers(None).unwrap_or_default(), self.id());
        let headers = content.properties.headers.unwrap_or_default();
        Properties { headers: None, expiration: None, reply_to: None, ..content.properties }
            == Properties { message_id: id.as_deref().map(short), ..self.lasting_properties() }
            && own
                .as_table()
                .iter()
                .all(|(name, value)| name == "x-delay" || headers.get(name.as_bytes()) == Some(value))
            && content.body == self.body()
    }

    fn with_own_headers(&self, others: Option<TableBuf>) -> Option<TableBuf> {
        let delay = self.delay.map(|delay| match delay {
            Delay::At(time) => ("x-deliver-at", Value::I64(time.0 as i64)),
            Delay::After(time) => ("x-deliver-after", Value::I64(time.as_millis() as i64)),
            Delay::InExchange(time) => ("x-delay", Value::I64(time.as_millis() as i64)),
        });
        let own = delay.into_iter().chain(self.group.map(|group| ("order", Value::I32(group.into()))));
        own.fold(others, |headers, (name, value)| Some(headers.unwrap_or_default().with(name, value)))
    }

    fn id(&self) -> Option<String> {
        self.key.map(|key| key.to_string())
    }

    /// Those that the broker never rewrites.
    fn lasting_properties(&self) -> Properties<'static> {
        Properties {
            timestamp: Some(self.number as u64),
            delivery_mode: self.is_persistent.then_some(Properties::PERSISTENT),
            priority: self.priority,
            ..Properties::default()
        }
    }

    fn body(&self) -> &'static [u8] {
        &NOISE[self.number % BODY_OFFSETS..][..self.size]
    }
}

/// A message as a client receives it.
pub struct Content<'a> {
    pub properties: Properties<'a>,
    pub body: Vec<u8>,
}

impl<'a> Content<'a> {
    /// Takes the frames that follow a method with content.
    pub fn take(input: &mut &'a [u8]) -> Self {
        let mut next = |kind| match Frame::take(input, FRAME_MAX - FRAME_OVERHEAD) {
            Ok(Some(frame)) if frame.kind == kind => frame.payload,
            other => broken!(Protocol, "{other:?} in place of a {kind:?} frame"),
        };
        let header = ContentHeader::decode(next(FrameKind::Header)).unwrap();
        let mut body = Vec::new();
        while (body.len() as u64) < header.body_size {
            body.extend_from_slice(next(FrameKind::Body));
        }
        Self { properties: Properties::decode(header.properties).unwrap(), body }
    }

    pub fn number(&self) -> Number {
        self.properties.timestamp.map_or(Number::MAX, |number| number as Number)
    }

    pub fn delivery_count(&self) -> u32 {
        let count = self.properties.headers.and_then(|headers| headers.get("x-delivery-count")?.as_integer());
        count.unwrap_or(0) as u32
    }

    pub fn has_expired(&self) -> bool {
        self.properties.headers.and_then(|headers| headers.get("x-first-death-reason")) == Some(Value::text("expired"))
    }

    /// Where it was dead-lettered.
    pub fn died_in(&self) -> Option<Slot> {
        Slot::named(self.properties.headers?.get("x-first-death-queue")?.as_text()?)
    }
}
