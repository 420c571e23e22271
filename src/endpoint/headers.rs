//! The headers that the broker acts on in a publish: extra routing keys and delays.

use std::time::Duration;

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{
    amqp::{DecodeError, Properties, Table, Value},
    catalog::{Catalog, ClusterHealth},
    model::{DELAY_MAX, Delay, Error, FeatureLevel, Timestamp, milliseconds_of},
    routing::{Copies, EXCHANGE_DELAY, exchange_delay},
};

const DELIVER_AT: &[u8] = b"x-deliver-at";
const DELIVER_AFTER: &[u8] = b"x-deliver-after";

#[derive(Default)]
pub struct BrokerHeaders<'a> {
    pub copies: Copies<'a>,
    pub delays: DelayHeaders,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct DelayHeaders {
    /// This is what `x-deliver-at` or `x-deliver-after` asks of a queue.
    pub in_queue: Option<Delay>,
    /// A delayed exchange would hold the message. Its queue reads the `x-delay` itself, because the message may also go
    /// to queues that must not hold it.
    pub is_held_by_exchange: bool,
}

impl<'a> BrokerHeaders<'a> {
    /// Decodes properties, and gives their headers too if the broker acts on any of them.
    ///
    /// Decoding passes over the headers anyway, so a message without such a header needs no search.
    #[inline(always)]
    pub fn find(encoded_properties: &'a [u8]) -> Result<(Properties<'a>, Option<Table<'a>>), DecodeError> {
        let mut is_found = false;
        let properties = Properties::decode_visiting(
            encoded_properties,
            #[inline(always)]
            |name| {
                if matches!(name, b"CC" | b"BCC" | DELIVER_AT | DELIVER_AFTER | EXCHANGE_DELAY) {
                    is_found = true;
                }
            },
        )?;
        Ok((properties, properties.headers.filter(|_| is_found)))
    }

    /// Fails if a `CC` or `BCC` header is malformed.
    #[inline(always)]
    pub fn of(headers: Option<Table<'a>>) -> Result<Self, Error> {
        match headers {
            Some(headers) => Self::read(headers),
            None => Ok(Self::default()),
        }
    }

    #[inline(never)]
    fn read(headers: Table<'a>) -> Result<Self, Error> {
        let (mut found, mut has_exchange_delay) = (Self::default(), false);
        for (name, value) in headers.iter() {
            let delays = &mut found.delays;
            match name.as_bytes() {
                DELIVER_AT => delays.in_queue = Some(time_of(value).map_or(Delay::Invalid, Delay::Until)),
                DELIVER_AFTER if delays.in_queue.is_none() => {
                    delays.in_queue = Some(duration_of(value).map_or(Delay::Invalid, Delay::For));
                }
                EXCHANGE_DELAY => has_exchange_delay = true,
                _ => found.copies.add(name, value)?,
            }
        }
        // This searches the headers, which may repeat the name thousands of times, so it is not in the loop.
        found.delays.is_held_by_exchange = has_exchange_delay && exchange_delay(headers).is_some();
        Ok(found)
    }
}

impl DelayHeaders {
    /// A node of the first release would deliver the message at once. While there may be one, this refuses a due time
    /// that is still to come, and ignores any other.
    #[inline(always)]
    pub fn fit_to_level(&mut self, catalog: &Catalog, health: &ClusterHealth, now: Timestamp) -> Result<(), Error> {
        if let Some(delay) = self.in_queue
            && let Some(cluster) = catalog.cluster.as_ref().filter(|it| it.feature_level < FeatureLevel::SAFE_DEFAULTS)
        {
            let wait = match delay {
                Delay::Until(time) => time.since(now),
                Delay::For(wait) => wait,
                Delay::Invalid => Duration::ZERO,
            };
            if !wait.is_zero() && wait <= DELAY_MAX {
                cluster.check_feature_level(FeatureLevel::SAFE_DEFAULTS, |node| health.supported_level(node))?;
            }
            self.in_queue = None;
        }
        Ok(())
    }
}

fn time_of(value: Value<'_>) -> Option<Timestamp> {
    let milliseconds = match value {
        Value::Timestamp(seconds) => Some(seconds.saturating_mul(1000)),
        _ => milliseconds_of(value).or_else(|| parse_rfc_3339(value.as_text()?)),
    };
    milliseconds.map(Timestamp)
}

fn duration_of(value: Value<'_>) -> Option<Duration> {
    milliseconds_of(value).map(Duration::from_millis)
}

/// Rounds up, because a message must never be early.
fn parse_rfc_3339(text: &[u8]) -> Option<u64> {
    let time = OffsetDateTime::parse(str::from_utf8(text).ok()?, &Rfc3339).ok()?;
    let nanoseconds = u128::try_from(time.unix_timestamp_nanos()).unwrap_or(0);
    nanoseconds.div_ceil(1_000_000).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::{ShortStr, TableBuf};

    fn delays_of(headers: &[(&str, Value<'_>)]) -> Option<DelayHeaders> {
        let headers: TableBuf = headers.iter().map(|&(name, value)| (ShortStr::truncated(name), value)).collect();
        let encoded = Properties { headers: Some(headers.as_table()), ..Properties::default() }.to_bytes();
        let (_, found) = BrokerHeaders::find(&encoded).unwrap();
        found.map(|found| BrokerHeaders::read(found).unwrap().delays)
    }

    #[test]
    fn due_time_is_read_in_each_of_its_forms() {
        let until = |milliseconds| Delay::Until(Timestamp(milliseconds));
        for (value, expected) in [
            (Value::I64(1_800_000_000_123), until(1_800_000_000_123)),
            (Value::text("1800000000123"), until(1_800_000_000_123)),
            (Value::Timestamp(1_800_000_000), until(1_800_000_000_000)),
            (Value::text("2027-01-15T08:00:00Z"), until(1_800_000_000_000)),
            (Value::text("2027-01-15T13:30:00.1221+05:30"), until(1_800_000_000_123)),
            (Value::text("1960-01-01T00:00:00Z"), until(0)),
            (Value::I8(-1), until(0)),
            (Value::text("99999999999999999999999"), until(u64::MAX)),
            (Value::text("2027-01-15T08:00:00"), Delay::Invalid),
            (Value::text(""), Delay::Invalid),
            (Value::Bool(true), Delay::Invalid),
        ] {
            assert_eq!(delays_of(&[("x-deliver-at", value)]).unwrap().in_queue, Some(expected), "{value}");
        }
    }

    #[test]
    fn due_time_counts_before_a_delay_in_either_order() {
        let (at, after) = (("x-deliver-at", Value::I32(7)), ("x-deliver-after", Value::text("5")));
        assert_eq!(delays_of(&[after]).unwrap().in_queue, Some(Delay::For(Duration::from_millis(5))));
        for headers in [[at, after], [after, at]] {
            assert_eq!(delays_of(&headers).unwrap().in_queue, Some(Delay::Until(Timestamp(7))));
        }
    }

    #[test]
    fn similar_names_and_nested_headers_are_not_acted_on() {
        let nested = TableBuf::default().with("x-delay", Value::I32(1));
        let headers = [
            ("x-death", Value::Table(nested.as_table())),
            ("x-request-id", Value::text("CC x-deliver-at")),
            ("x-delivery-count", Value::I32(1)),
        ];
        assert!(delays_of(&headers).is_none());
    }
}
