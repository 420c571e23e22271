//! Definitions: a broker's vhosts, users, policies, queues and so on, in the JSON that RabbitMQ exports.

pub(super) mod entries;
pub(super) mod export;
mod file;
mod import;
mod unread;

pub use self::{entries::is_checked_by_rabbitmq, file::Definitions, import::Import, unread::repeated_keys};
