//! How an operator changes a broker from outside AMQP.

mod definitions;

pub use definitions::Definitions;
