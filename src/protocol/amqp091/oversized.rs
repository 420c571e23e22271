//! Fits a message into a consumer's `frame_max` after the broker has added headers to it.
//!
//! Headers cannot be split over frames, and clients fail on a frame that is too large. So that consumer gets fewer of
//! the broker's own headers. The queue keeps them all, and the publisher's are never touched.

use crate::{
    amqp::{ArrayBuf, Properties, TableBuf, Value},
    model::{Flags, MessageParts},
};

/// Encodes the properties in at most `size_max` bytes. `None` means that the publisher's own are larger than that.
#[cold]
pub(super) fn fit_properties(message: &MessageParts<'_>, size_max: usize) -> Option<Vec<u8>> {
    let properties = Properties::decode(message.properties).ok()?;
    let encode = |headers: &TableBuf| Properties { headers: Some(headers.as_table()), ..properties }.to_bytes();
    let fitting = |headers: &TableBuf| Some(encode(headers)).filter(|bytes| bytes.len() <= size_max);
    let mut headers = properties.headers?.without(|_| false);
    if message.flags.contains(Flags::DEAD_LETTERED) {
        // These only repeat what `x-death` says.
        headers = headers
            .as_table()
            .without(|name| name.starts_with(b"x-first-death-") || name.starts_with(b"x-last-death-"));
        if let Some(Value::Array(deaths)) = headers.as_table().get("x-death") {
            let others = headers.as_table().without(|name| name == b"x-death");
            let with_latest = |count| {
                let latest: ArrayBuf = deaths.iter().take(count).collect();
                others.clone().with("x-death", Value::Array(latest.as_array()))
            };
            let counts: Vec<_> = (1..=deaths.iter().count()).collect();
            headers = match counts.partition_point(|count| fitting(&with_latest(*count)).is_some()) {
                0 => others,
                count => with_latest(count),
            };
        }
    }
    fitting(&headers).or_else(|| fitting(&headers.as_table().without(|name| name == b"x-delivery-count")))
}
