//! Tests of `shardmq::client`.
//!
//! Those that use a [`scene::Scene`] run against an embedded broker, or against the one at `AMQP_URL`. The others
//! bring a mock, or start the real binary.

mod blocking;
mod cancelling;
mod confirms;
mod consuming;
mod content;
mod declaring;
mod extending;
mod failures;
mod garbage;
mod handles;
mod liveness;
mod mock;
mod reconnecting;
mod republishing;
mod restarts;
mod rpc;
mod scene;
mod settling;
mod tls;
mod transactions;
mod urls;
mod work_queues;
mod workers;
