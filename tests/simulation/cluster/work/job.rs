//! What a message asks of its queue, in its headers.

use std::time::Duration;

use shardmq::internals::{
    amqp::{TableBuf, Value},
    model::Timestamp,
};

use super::flaws::WorkFlaw;
use crate::{cluster::ledger::Ledger, message::Number};

pub const GROUP_HEADER: &str = "group";
pub const KEY_HEADER: &str = "key";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Job {
    pub due: Option<Due>,
    pub group: Option<u8>,
    /// This is the number of the first message that had the key.
    pub key: Option<Number>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Due {
    At(Timestamp),
    After(Duration),
    /// The message goes to the delayed exchange.
    InExchange(Duration),
}

impl Job {
    /// `number` is the message's.
    pub fn headers(self, number: Number, ledger: &Ledger) -> Option<TableBuf> {
        let (flaw, mut headers) = (ledger.features.flaw, TableBuf::default());
        match self.due {
            Some(Due::At(Timestamp(time))) => {
                let time = match flaw {
                    Some(WorkFlaw::EarlyRelease) => time - 100,
                    Some(WorkFlaw::UnstableSort) => time + number as u64 % 2,
                    _ => time,
                };
                headers = headers.with("x-deliver-at", Value::I64(time as i64));
            }
            Some(Due::After(delay)) => headers = headers.with("x-deliver-after", milliseconds(delay)),
            Some(Due::InExchange(delay)) => {
                let delay = if flaw == Some(WorkFlaw::ShortDelay) { delay / 2 } else { delay };
                headers = headers.with("x-delay", milliseconds(delay));
            }
            None => {}
        }
        if let Some(group) = self.group {
            let half = if flaw == Some(WorkFlaw::SplitGroup) { number % 2 } else { 0 };
            headers = headers.with(GROUP_HEADER, Value::text(&format!("{group}.{half}")));
        }
        if let Some(key) = self.key {
            let key = match flaw {
                Some(WorkFlaw::ForgottenKeys) => format!("{key}.{}", ledger.stability.leaders_lost()),
                Some(WorkFlaw::CollidingKeys) => (key / 2).to_string(),
                _ => key.to_string(),
            };
            headers = headers.with(KEY_HEADER, Value::text(&key));
        }
        (self != Self::default()).then_some(headers)
    }

    pub fn is_for_exchange(self) -> bool {
        matches!(self.due, Some(Due::InExchange(_)))
    }

    /// Gives the first time at which a message that was sent at `sent_at` is due.
    pub fn due_time(self, sent_at: Timestamp) -> Timestamp {
        match self.due {
            Some(Due::At(time)) => time,
            Some(Due::After(delay) | Due::InExchange(delay)) => sent_at + delay,
            None => sent_at,
        }
    }

    /// Whether this may reach the queue's end before a message that its publisher has sent `earlier`.
    pub fn may_overtake(self, earlier: Self, skew_max: Duration) -> bool {
        match (earlier.due, self.due) {
            (None, _) => false,
            (Some(Due::At(first)), Some(Due::At(second))) => second < first,
            (Some(Due::After(first)), Some(Due::After(second))) => second < first + skew_max,
            (Some(_), _) => true,
        }
    }
}

pub fn milliseconds(duration: Duration) -> Value<'static> {
    Value::I64(duration.as_millis() as i64)
}
