//! One connection and its channels: the protocol's state machine.
//!
//! Bytes go in through [`Connection::receive`], mail through [`Connection::handle_event`] and time through
//! [`Connection::tick`]. After any of them the driver writes the [`Output`], calls [`Connection::wrote`], and does
//! what [`Connection::interest`] says.

mod affinity;
mod channel;
mod channels;
mod client;
mod connection;
mod context;
mod errors;
mod events;
mod handshake;
mod heartbeat;
mod identity;
mod lifecycle;
mod limits;
mod login;
mod output;
mod oversized;
mod pool;
mod publishers;
mod report;
mod route_sampler;
mod state;
mod throttle;
mod trace_message;
mod tracer;
mod traffic;
mod unauthenticated;
mod unroutable;
mod usage;

pub use self::{
    client::Client,
    connection::Connection,
    context::{Context, Settings},
    identity::{COMPATIBILITY_LEVEL, Identity},
    lifecycle::Interest,
    limits::{DEFAULT_BODY_SIZE_MAX, HANDSHAKE_TIME_LIMIT, MISSED_HANDSHAKE, PROPERTIES_SIZE_MAX},
    output::Output,
    pool::{Pool, Pools, Reservation},
    publishers::PublisherReport,
    report::{ChannelReport, ConnectionReport, ConsumerReport, SocketAddresses},
    trace_message::{Trace, TraceEvent},
    tracer::Tracer,
    traffic::{Churn, Publishes, Traffic, Unroutable},
    unauthenticated::{LoginBudget, Unauthenticated},
    unroutable::UnroutableKeys,
    usage::ASSEMBLY_ALLOWANCE,
};
use self::{errors::Fault, state::ConnectionState};
