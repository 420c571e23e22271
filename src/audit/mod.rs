//! The events of the audit trail and of the exchange `amq.rabbitmq.event`.
//!
//! The core only describes events and puts them in its outbox. `admin/audit` logs and publishes them.

mod changes;
mod event;

pub use self::{
    changes::events_of,
    event::{Actor, AuditEvent, Class},
};
