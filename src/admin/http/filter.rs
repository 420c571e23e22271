//! Decides which messages a search finds.

use memchr::memmem::Finder;

use super::{ApiError, Call, dead_letters::Death};
use crate::{
    admin::json,
    amqp::{Table, Value},
    mail::MessageId,
    model::MessageView,
};

/// A message must meet every condition that the request has.
pub(super) struct Filter {
    text: Option<Text>,
    /// The text has the form of an id.
    id: Option<MessageId>,
    death_queue: Option<String>,
    death_reason: Option<String>,
}

/// Finds its text in bytes of any encoding, and ignores the case of ASCII letters.
struct Text(Finder<'static>);

impl Filter {
    /// `None` means that the request has no condition.
    pub(super) fn of(call: &Call) -> Result<Option<Self>, ApiError> {
        let text = call.option::<String>("search")?;
        let id = text.as_ref().and_then(|text| text.trim().parse().ok());
        let text = text.map(|text| Text(Finder::new(&text.to_ascii_lowercase()).into_owned()));
        let (death_queue, death_reason) = (call.option("death_queue")?, call.option("death_reason")?);
        let has_any = text.is_some() || death_queue.is_some() || death_reason.is_some();
        Ok(has_any.then_some(Self { text, id, death_queue, death_reason }))
    }

    pub(super) fn matches(&self, message: MessageView<'_>, id: impl Fn() -> MessageId) -> bool {
        let has_text = || self.text.as_ref().is_none_or(|text| text.is_in_message(message));
        self.matches_death(message) && (self.id.is_some_and(|wanted| wanted == id()) || has_text())
    }

    fn matches_death(&self, message: MessageView<'_>) -> bool {
        if self.death_queue.is_none() && self.death_reason.is_none() {
            return true;
        }
        Death::last_of(message).is_some_and(|death| {
            self.death_queue.as_ref().is_none_or(|queue| *queue == death.queue)
                && self.death_reason.as_ref().is_none_or(|reason| *reason == death.reason)
        })
    }
}

impl Text {
    fn is_in_message(&self, message: MessageView<'_>) -> bool {
        let properties = message.properties();
        [properties.message_id, properties.correlation_id].into_iter().flatten().any(|id| self.is_in(id.as_bytes()))
            || properties.headers.is_some_and(|headers| self.is_in_table(headers))
            || self.is_in(message.parts().body.as_bytes())
    }

    fn is_in_table(&self, table: Table<'_>) -> bool {
        table.iter().any(|(name, value)| self.is_in(name.as_bytes()) || self.is_in_value(value))
    }

    fn is_in_value(&self, value: Value<'_>) -> bool {
        match value {
            Value::Text(bytes) | Value::Bytes(bytes) => self.is_in(bytes),
            Value::Array(values) => values.iter().any(|value| self.is_in_value(value)),
            Value::Table(table) => self.is_in_table(table),
            Value::Void => false,
            // A number is found as the API shows it.
            number => self.is_in(json::of_value(number).to_string().as_bytes()),
        }
    }

    fn is_in(&self, bytes: &[u8]) -> bool {
        self.0.find(&bytes.to_ascii_lowercase()).is_some()
    }
}
