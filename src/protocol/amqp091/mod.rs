//! One connection and its channels: the protocol's state machine.
//!
//! Bytes go in through [`Connection::receive`], mail through [`Connection::handle_event`] and time through
//! [`Connection::tick`]. After any of them the driver writes the [`Output`], calls [`Connection::wrote`], and does
//! what [`Connection::interest`] says.

mod affinity;
mod channel;
mod channels;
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
mod report;
mod state;
mod throttle;
mod traffic;
mod unauthenticated;
mod usage;

pub use self::{
    connection::Connection,
    context::{Context, Settings},
    identity::{COMPATIBILITY_LEVEL, Identity},
    lifecycle::Interest,
    limits::{BODY_SIZE_MAX, HANDSHAKE_TIME_LIMIT, MISSED_HANDSHAKE, PROPERTIES_SIZE_MAX},
    output::Output,
    pool::{Pool, Pools, Reservation},
    report::{ChannelReport, ConnectionReport, ConsumerReport, SocketAddresses},
    traffic::{Churn, Publishes, Traffic},
    unauthenticated::{LoginBudget, Unauthenticated},
    usage::ASSEMBLY_ALLOWANCE,
};
use self::{errors::Fault, state::ConnectionState};
