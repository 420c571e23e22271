//! What routing looks at in a message.

use smallvec::SmallVec;

use crate::amqp::{Exception, Properties, ReplyCode, ShortStr, Value};

pub struct Routing<'a> {
    /// The routing key, then those in the `CC` and `BCC` headers.
    pub keys: SmallVec<[ShortStr<'a>; 1]>,
    pub has_blind_copies: bool,
    pub properties: &'a Properties<'a>,
    /// Differs from message to message, for exchanges that pick at random.
    pub serial: u64,
}

impl<'a> Routing<'a> {
    #[inline]
    pub fn new(key: ShortStr<'a>, properties: &'a Properties<'a>, serial: u64) -> Result<Self, Exception> {
        let mut routing = Self { keys: SmallVec::from_buf([key]), has_blind_copies: false, properties, serial };
        for (name, value) in properties.headers.iter().flat_map(|headers| headers.iter()) {
            if name == "CC" || name == "BCC" {
                routing.add_copies(name, value)?;
            }
        }
        Ok(routing)
    }

    fn add_copies(&mut self, header: ShortStr<'_>, value: Value<'a>) -> Result<(), Exception> {
        let Value::Array(keys) = value else {
            return Err(ReplyCode::PreconditionFailed
                .because(format_args!("invalid message: the {header} header must be an array of routing keys")));
        };
        self.has_blind_copies |= header == "BCC";
        self.keys.extend(keys.iter().filter_map(|key| ShortStr::new(key.as_text()?)));
        Ok(())
    }
}
