//! The client commands, through the real binary. With `AMQP_URL` set they use that broker.

mod consume;
mod fixture;
mod perf;
mod publish;
mod usage;
