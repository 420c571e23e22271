//! Definitions: a broker's vhosts, users, policies, queues and so on, in the JSON that RabbitMQ exports.

pub(super) mod entries;
pub(super) mod export;
mod file;
mod ignored;
mod import;
mod outline;
mod preview;

pub use self::{
    entries::is_checked_by_rabbitmq, file::Definitions, ignored::repeated_keys, import::Import, outline::Outline,
};
