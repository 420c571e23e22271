//! The client commands, through the real binary. With `AMQP_URL` set they use that broker.

#[path = "../support/mod.rs"]
mod support;

mod consume;
mod fixture;
mod perf;
mod publish;
mod usage;
