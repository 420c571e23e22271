//! Definitions: a broker's vhosts, users, policies, queues and so on, in the JSON that RabbitMQ exports.

pub(super) mod entries;
pub(super) mod export;
mod import;

pub use import::{Definitions, Import};
