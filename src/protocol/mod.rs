//! The protocols that clients speak. Each turns bytes into calls on queues, and events back into bytes.

pub mod amqp091;
