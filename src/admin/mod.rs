//! How an operator sees and changes a broker from outside AMQP. None of it runs on a shard.

mod audit;
mod backup;
mod definitions;
mod exact_json;
mod history;
mod http;
mod json;
mod json_reader;
mod node;
mod operator;

pub use audit::{AuditTrail, LOG_TARGET as AUDIT_LOG_TARGET};
pub use definitions::{Definitions, Import, Outline, is_checked_by_rabbitmq, repeated_keys};
pub use exact_json::check_field;
pub use http::{OnLogin, Peer, service};
pub use json::decode_text;
pub use node::{Node, Port, SyncTimes, Usage};
pub use operator::{Handles, Operator, ShardTask};
