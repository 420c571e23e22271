//! Names an object in an error, in the words that RabbitMQ's clients know.

use std::fmt;

use crate::{
    amqp::{ShortStr, Table, Value},
    model::{Error, ErrorKind, Name},
};

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    kind: &'static str,
    pub(super) vhost: &'a Name,
    pub(super) name: ShortStr<'a>,
}

impl<'a> Resource<'a> {
    pub fn queue(vhost: &'a Name, name: ShortStr<'a>) -> Self {
        Self { kind: "queue", vhost, name }
    }

    pub fn exchange(vhost: &'a Name, name: ShortStr<'a>) -> Self {
        Self { kind: "exchange", vhost, name }
    }

    pub fn policy(vhost: &'a Name, name: ShortStr<'a>) -> Self {
        Self { kind: "policy", vhost, name }
    }

    pub fn not_found(self) -> Error {
        ErrorKind::NotFound.because(format_args!("no {self}"))
    }

    /// Permissions know the default exchange as `amq.default`.
    #[inline]
    pub(super) fn for_permissions(self) -> Self {
        if self.name.is_empty() { Self { name: ShortStr::truncated("amq.default"), ..self } } else { self }
    }

    pub fn is_reserved(self) -> bool {
        self.name.as_bytes().starts_with(b"amq.")
    }

    /// Refuses the default exchange.
    pub fn check_not_default(self) -> Result<(), Error> {
        if self.name.is_empty() {
            return Err(ErrorKind::AccessRefused.because("operation not permitted on the default exchange"));
        }
        Ok(())
    }

    /// Refuses a name that a client may not give to something new.
    pub fn check_new_name(self) -> Result<(), Error> {
        let Self { kind, name, .. } = self;
        if self.is_reserved() {
            Err(ErrorKind::AccessRefused.because(format_args!("{kind} name '{name}' contains reserved prefix 'amq.*'")))
        } else if name.is_empty() {
            Err(ErrorKind::AccessRefused.because(format_args!("the {kind} has no name")))
        } else if str::from_utf8(name.as_bytes()).is_err() {
            Err(ErrorKind::Malformed.because(format_args!("{kind} name '{name}' is not valid UTF-8")))
        } else {
            Ok(())
        }
    }

    /// Refuses a redeclaration in which a setting differs.
    pub(super) fn check_same<Setting: PartialEq + fmt::Display>(
        self,
        name: &str,
        received: Setting,
        current: Setting,
    ) -> Result<(), Error> {
        if received == current { Ok(()) } else { Err(self.inequivalent(name, Some(received), Some(current))) }
    }

    /// Refuses a redeclaration in which one of the arguments `names` differs.
    pub(super) fn check_same_arguments(
        self,
        names: &[&str],
        received: Table<'_>,
        current: Table<'_>,
    ) -> Result<(), Error> {
        names.iter().try_for_each(|name| match (received.get(name), current.get(name)) {
            (None, None) => Ok(()),
            (Some(received), Some(current)) if Value::is_equivalent(received, current) => Ok(()),
            (received, current) => Err(self.inequivalent(name, received, current)),
        })
    }

    fn inequivalent<Setting: fmt::Display>(
        self,
        name: &str,
        received: Option<Setting>,
        current: Option<Setting>,
    ) -> Error {
        let [received, current] = [received, current].map(|value| value.map_or("none".into(), |it| format!("'{it}'")));
        ErrorKind::PreconditionFailed
            .because(format_args!("inequivalent arg '{name}' for {self}: received {received} but current is {current}"))
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} '{}' in vhost '{}'", self.kind, self.name, self.vhost)
    }
}
