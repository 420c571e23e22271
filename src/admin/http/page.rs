//! One page of a list of messages, as JSON.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    call::{found, off_thread},
    messages::Encoding,
};
use crate::{
    admin::{json, json_reader},
    mail::Found,
};

const COUNT_MAX: u32 = 1000;
/// A page ends with the message that passes this size. What `truncate` cuts off does not count.
const SIZE_MAX: usize = 32 << 20;

/// How a request wants the bodies of messages.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) encoding: Encoding,
    pub(super) truncate: usize,
}

pub(super) struct Page {
    /// The page begins after this many messages of the list.
    pub(super) offset: u64,
    count: u32,
    format: Format,
    rows: Vec<Json>,
    size: usize,
}

impl Page {
    pub(super) fn new(offset: u64, count: u32, format: Format) -> Self {
        Self { offset, count, format, rows: Vec::new(), size: 0 }
    }

    /// Begins the page that the request's query asks for.
    pub(super) fn of(call: &Call) -> Result<Self, ApiError> {
        let (offset, count) = (call.option("offset")?.unwrap_or(0), call.option("count")?.unwrap_or(20));
        if count > COUNT_MAX {
            return Err(ApiError::bad_request(format_args!("count is {count}, but the most is {COUNT_MAX}")));
        }
        let encoding = call.option::<String>("encoding")?.map(|name| json_reader::read(name.into()));
        let encoding = encoding.transpose().context("the parameter 'encoding' is not valid")?.unwrap_or_default();
        Ok(Self::new(offset, count, Format { encoding, truncate: call.option("truncate")?.unwrap_or(usize::MAX) }))
    }

    /// Gives how many more messages it may take.
    pub(super) fn room(&self) -> u32 {
        if self.size < SIZE_MAX { self.count - self.rows.len() as u32 } else { 0 }
    }

    /// Gives the message's row, or `None` if the page is full.
    pub(super) fn add(&mut self, message: &Found) -> Option<&mut Json> {
        if self.room() == 0 {
            return None;
        }
        let view = message.message.view();
        self.size += view.size() - (view.body_size() as usize).saturating_sub(self.format.truncate);
        self.rows.push(self.format.describe(message, 0));
        self.rows.last_mut()
    }

    /// The whole list has `total` messages.
    pub(super) async fn answer(mut self, total: u64) -> ApiResult {
        let mut behind = total.saturating_sub(self.offset);
        for row in &mut self.rows {
            behind = behind.saturating_sub(1);
            row["message_count"] = behind.into();
        }
        off_thread(move || found(self.rows.into())).await
    }
}

impl Format {
    /// `behind` is the number of messages that follow this one.
    pub(super) fn describe(self, Found { message, redelivered, .. }: &Found, behind: u64) -> Json {
        let parts = message.view().parts();
        let body = parts.body.as_bytes();
        let (payload, payload_encoding) = match str::from_utf8(body) {
            Ok(text) if self.encoding == Encoding::String => {
                (text[..text.floor_char_boundary(self.truncate)].into(), "string")
            }
            _ => (BASE64_STANDARD.encode(&body[..body.len().min(self.truncate)]), "base64"),
        };
        json!({
            "payload": payload,
            "payload_encoding": payload_encoding,
            "payload_bytes": body.len(),
            "redelivered": redelivered,
            "exchange": parts.exchange.to_string(),
            "routing_key": parts.routing_key.to_string(),
            "message_count": behind,
            "properties": json::of_properties(&message.view().properties()),
        })
    }
}
